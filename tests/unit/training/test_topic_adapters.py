import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from serving.models.draft.topic_router import ADAPTERS, Router
from tests.support.engines import Bench, ask, drafter_of
from tests.support.training import HEAD_ONLY, distil, head_course, replay_of
from training.recipes.base import in_float32
from training.recipes.eagle3_unroll import unroll

KINDS = [range(10 * kind, 10 * kind + 4) for kind in range(3)]


def prompts(kind, count, seed, **options):
    chance = random.Random(seed)
    return [ask(chance.choices(KINDS[kind], k=8), 16, **options) for _ in range(count)]


@pytest.fixture(scope="module")
def mixed(tiny):
    bench = Bench(tiny, draft=HEAD_ONLY)
    bench.run(
        *(
            r
            for pair in zip(*(prompts(k, 120, k, learn=True) for k in (0, 1)), strict=True)
            for r in pair
        )
    )
    replay, course = replay_of(bench, 0.25)[0], head_course(tiny, adapters=3)
    return bench, replay, course, distil(course, replay, 150)


def passes(bench, weights, requests):
    bench.swap(drafter_of(bench.checkpoint, weights))
    replies, counts = bench.counted(*requests)
    assert replies == [bench.plain(request) for request in requests]
    return counts["passes"]


def test_each_topic_gets_its_own_adapter_and_other_traffic_gets_none(mixed):
    router = Router(mixed[3])
    found = [[router.adapter("default", r.prompt) for r in prompts(k, 20, 9)] for k in range(3)]
    first, second, new = (max(each, key=each.count) for each in found)
    assert new == 0 and len({first, second, new}) == 3
    assert second not in found[0] and first not in found[1]
    assert not any(router.adapter("other", r.prompt) for r in prompts(0, 20, 9))


def test_tenants_with_equal_prompts_get_their_own_adapters(tiny):
    bench = Bench(tiny)
    bench.run(*(r for name in "ab" for r in prompts(0, 20, 0, learn=True, tenant=name)))
    router = Router(
        distil(head_course(tiny, adapters=3, route="tenant"), replay_of(bench, 0)[0], 0)
    )
    assert len({router.adapter(name, [0, 1]) for name in "abc"}) == 3
    assert router.adapter("a", [99]) == router.adapter("a", [0, 1]) and not router.adapter("c", [0])


def test_replay_takes_a_topic_from_an_adapter_that_harms_it(mixed):
    bench, replay, course, head = mixed
    requests = prompts(0, 12, 7) + prompts(1, 12, 7)  # one batch, with both adapters
    own = Router(head).adapter("default", requests[0].prompt)
    down = head["adapters.down_proj.weight"].clone()
    down[:, 64 * (own - 1) : 64 * own] *= -30
    harmed = head | {"adapters.down_proj.weight": down}
    sound, slow = passes(bench, head, requests), passes(bench, harmed, requests)
    exam = list(course.tune(harmed, replay, lambda: None))
    assert own not in harmed[ADAPTERS][own - 1 : own] and 0 < len(exam) < len(replay.held_out)
    assert max(sound, passes(bench, harmed, requests)) < 0.95 * slow


def test_an_exported_adapter_is_a_plain_head_that_drafts_the_same(mixed, tmp_path):
    _, replay, course, head = mixed
    example = next(replay.held_out_examples())
    adapter = Router(head).adapter("default", example.trace.prompt)
    course.export(head, tmp_path, adapter)
    plain = load_file(tmp_path / "model.safetensors")
    del plain["t2d"]
    course.blueprint.check(plain)
    routed, alone = (
        torch.cat(
            list(unroll(in_float32(w), course.teacher, [replace(example, adapter=adapter)], 2))
        )
        for w in (head, plain)
    )
    assert adapter and len(plain["midlayer.mlp.up_proj.weight"]) == 26 + 64
    torch.testing.assert_close(routed, alone, atol=1e-3, rtol=1e-3)


def test_a_private_tenant_trains_its_own_adapter_and_nothing_else(tiny):
    bench, course = Bench(tiny), head_course(tiny, adapters=2, route="tenant", vocabulary=30)
    bench.run(*prompts(0, 20, 0, learn=True))
    shared_only = replay_of(bench, 0)[0]
    bench.run(*(replace(r, shared=False) for r in prompts(2, 20, 0, learn=True, tenant="own")))
    replay = replay_of(bench, 0)[0]
    assert torch.equal(replay.vocabulary(30), shared_only.vocabulary(30))
    assert all(example.trace.shared for example in replay.sample(999))
    trained, fixed = course.begin(None, replay)
    fixed, weights = (
        course.revise(fixed, replay),
        {k: t.requires_grad_() for k, t in trained.items()},
    )
    private = [e for e in course.batch(fixed, replay, 400) if not e.trace.shared]
    course.loss(weights, fixed, private).backward()
    assert [name for name, t in weights.items() if t.grad.any()] == ["adapters.down_proj.weight"]
    touched = weights["adapters.down_proj.weight"].grad.view(64, 2, -1).any(2).any(0).tolist()
    assert touched == [Router(fixed).adapter("own", [1]) == slot for slot in (1, 2)]

    bench.run(*prompts(0, 30, 0, learn=True, tenant="new"))
    later = Router(course.revise(fixed, replay_of(bench, 0)[0]))
    assert not later.adapter("new", [1]), "it was given an adapter that another tenant had trained"
