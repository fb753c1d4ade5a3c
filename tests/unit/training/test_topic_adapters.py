import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from serving.models.draft.topic_router import ADAPTERS, TopicRouter
from tests.support.engines import CheckedLLM, ask, drafter_of
from tests.support.training import HEAD_ONLY, distil, eagle3_recipe, replay_of
from training.recipes.base import in_float32
from training.recipes.eagle3_unroll import unroll

KINDS = [range(10 * kind, 10 * kind + 4) for kind in range(3)]


def prompts(kind, count, seed, **options):
    rng = random.Random(seed)
    return [ask(rng.choices(KINDS[kind], k=8), 16, **options) for _ in range(count)]


@pytest.fixture(scope="module")
def mixed(tiny):
    llm = CheckedLLM(tiny, draft=HEAD_ONLY)
    llm.run(
        *(
            r
            for pair in zip(*(prompts(k, 120, k, learn=True) for k in (0, 1)), strict=True)
            for r in pair
        )
    )
    replay, recipe = replay_of(llm, 0.25)[0], eagle3_recipe(tiny, adapters=3)
    return llm, replay, recipe, distil(recipe, replay, 150)


def passes(llm, weights, requests):
    llm.swap(drafter_of(llm.checkpoint, weights))
    replies, counts = llm.counted(*requests)
    assert replies == [llm.plain(request) for request in requests]
    return counts["passes"]


def test_each_topic_gets_its_own_adapter_and_other_traffic_gets_none(mixed):
    router = TopicRouter(mixed[3])
    found = [[router.adapter("default", r.prompt) for r in prompts(k, 20, 9)] for k in range(3)]
    first, second, new = (max(each, key=each.count) for each in found)
    assert new == 0 and len({first, second, new}) == 3
    assert second not in found[0] and first not in found[1]
    assert not any(router.adapter("other", r.prompt) for r in prompts(0, 20, 9))


def test_tenants_with_equal_prompts_get_their_own_adapters(tiny):
    llm = CheckedLLM(tiny)
    llm.run(*(r for name in "ab" for r in prompts(0, 20, 0, learn=True, tenant=name)))
    router = TopicRouter(
        distil(eagle3_recipe(tiny, adapters=3, route="tenant"), replay_of(llm, 0)[0], 0)
    )
    assert len({router.adapter(name, [0, 1]) for name in "abc"}) == 3
    assert router.adapter("a", [99]) == router.adapter("a", [0, 1]) and not router.adapter("c", [0])


def test_replay_takes_a_topic_from_an_adapter_that_harms_it(mixed):
    llm, replay, recipe, head = mixed
    requests = prompts(0, 12, 7) + prompts(1, 12, 7)  # one batch, with both adapters
    own = TopicRouter(head).adapter("default", requests[0].prompt)
    down = head["adapters.down_proj.weight"].clone()
    down[:, 64 * (own - 1) : 64 * own] *= -30
    harmed = head | {"adapters.down_proj.weight": down}
    sound, slow = passes(llm, head, requests), passes(llm, harmed, requests)
    exam = list(recipe.tune(harmed, replay, lambda: None))
    assert own not in harmed[ADAPTERS][own - 1 : own] and 0 < len(exam) < len(replay.held_out)
    assert max(sound, passes(llm, harmed, requests)) < 0.95 * slow


def test_an_exported_adapter_is_a_plain_head_that_drafts_the_same(mixed, tmp_path):
    _, replay, recipe, head = mixed
    example = next(replay.held_out_examples())
    adapter = TopicRouter(head).adapter("default", example.trace.prompt)
    recipe.export(head, tmp_path, adapter)
    plain = load_file(tmp_path / "model.safetensors")
    del plain["t2d"]
    recipe.drafter_spec.check(plain)
    routed, alone = (
        torch.cat(
            list(unroll(in_float32(w), recipe.target_head, [replace(example, adapter=adapter)], 2))
        )
        for w in (head, plain)
    )
    assert adapter and len(plain["midlayer.mlp.up_proj.weight"]) == 26 + 64
    torch.testing.assert_close(routed, alone, atol=1e-3, rtol=1e-3)


def test_a_private_tenant_trains_its_own_adapter_and_nothing_else(tiny):
    llm, recipe = CheckedLLM(tiny), eagle3_recipe(tiny, adapters=2, route="tenant", vocabulary=30)
    llm.run(*prompts(0, 20, 0, learn=True))
    shared_only = replay_of(llm, 0)[0]
    llm.run(*(replace(r, shared=False) for r in prompts(2, 20, 0, learn=True, tenant="own")))
    replay = replay_of(llm, 0)[0]
    assert torch.equal(replay.vocabulary(30), shared_only.vocabulary(30))
    assert all(example.trace.shared for example in replay.sample(999))
    trained, fixed = recipe.init_tensors(None, replay)
    fixed, weights = (
        recipe.refresh_frozen(fixed, replay),
        {k: t.requires_grad_() for k, t in trained.items()},
    )
    private = [e for e in recipe.batch(fixed, replay, 400) if not e.trace.shared]
    recipe.loss(weights, fixed, private).backward()
    assert [name for name, t in weights.items() if t.grad.any()] == ["adapters.down_proj.weight"]
    touched = weights["adapters.down_proj.weight"].grad.view(64, 2, -1).any(2).any(0).tolist()
    assert touched == [TopicRouter(fixed).adapter("own", [1]) == slot for slot in (1, 2)]

    llm.run(*prompts(0, 30, 0, learn=True, tenant="new"))
    later = TopicRouter(recipe.refresh_frozen(fixed, replay_of(llm, 0)[0]))
    assert not later.adapter("new", [1]), "it was given an adapter that another tenant had trained"
