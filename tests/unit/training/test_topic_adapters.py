import random
import statistics
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

from serving.models.draft.eagle3 import TOPIC_ADAPTER_SIZE
from serving.models.draft.topic_router import ADAPTERS, TopicRouter
from tests.support.engines import CheckedLLM, ask, drafter_of
from tests.support.training import HEAD_ONLY, NO_DRAFTS, distil, eagle3_recipe, numbered, replay_of
from training.data.replay_buffer import ReplayBuffer
from training.recipes.base import Recipe, cast_floats
from training.recipes.eagle3_unroll import unroll

TOPIC_TOKENS = [range(10 * topic, 10 * topic + 4) for topic in range(3)]
DOWN = "adapters.down_proj.weight"


def prompts(topic, count, seed, **options):
    rng = random.Random(seed)
    return [ask(rng.choices(TOPIC_TOKENS[topic], k=8), 16, **options) for _ in range(count)]


class TwoTopics(NamedTuple):
    replay: ReplayBuffer
    recipe: Recipe
    head: dict


@pytest.fixture(scope="module")
def two_topics(tiny):
    """A head with three topic adapters, trained on a mix of topics 0 and 1."""
    llm = CheckedLLM(tiny, draft=NO_DRAFTS)
    requests = numbered(prompts(0, 120, 0, learn=True) + prompts(1, 120, 1, learn=True))
    pairs = zip(requests[:120], requests[120:], strict=True)
    llm.run(*chain.from_iterable(pairs))
    replay, _ = replay_of(llm, 0.25)
    recipe = eagle3_recipe(tiny, adapters=3)
    return TwoTopics(replay, recipe, distil(recipe, replay, 100))


@pytest.mark.long
def test_each_topic_gets_its_own_topic_adapter_and_other_traffic_gets_none(two_topics):
    router = TopicRouter(two_topics.head)
    routed = [
        [router.adapter("default", request.prompt) for request in prompts(topic, 20, 9)]
        for topic in range(3)
    ]
    first, second, unseen = map(statistics.mode, routed)
    assert unseen == 0
    assert len({first, second, unseen}) == 3
    assert second not in routed[0]
    assert first not in routed[1]
    assert not any(router.adapter("other", request.prompt) for request in prompts(0, 20, 9))


def test_tenants_with_equal_prompts_get_their_own_topic_adapters(tiny):
    llm = CheckedLLM(tiny, draft=NO_DRAFTS)
    for tenant in "ab":
        llm.run(*prompts(0, 20, 0, learn=True, tenant=tenant))
    recipe = eagle3_recipe(tiny, adapters=3, route="tenant")
    router = TopicRouter(distil(recipe, replay_of(llm, 0)[0], 0))
    assert len({router.adapter(tenant, [0, 1]) for tenant in "abc"}) == 3
    assert router.adapter("a", [99]) == router.adapter("a", [0, 1])
    assert not router.adapter("c", [0])


@pytest.mark.long
def test_selection_takes_a_topic_from_a_topic_adapter_that_harms_it(tiny, two_topics):
    replay, recipe, head = two_topics
    llm = CheckedLLM(tiny, draft=HEAD_ONLY)
    requests = prompts(0, 12, 7) + prompts(1, 12, 7)  # one batch, with both topic adapters
    expected = [llm.plain(request) for request in requests]

    def passes(weights):
        llm.swap(drafter_of(tiny, weights))
        replies, counts = llm.counted(*requests)
        assert replies == expected
        return counts["passes"]

    own = TopicRouter(head).adapter("default", requests[0].prompt)
    harmed = head | {DOWN: head[DOWN].clone()}
    harmed[DOWN][:, TOPIC_ADAPTER_SIZE * (own - 1) : TOPIC_ADAPTER_SIZE * own] *= -30
    sound_passes = passes(head)
    harmed_passes = passes(harmed)

    eval_set = list(recipe.tune(harmed, replay, lambda: None))
    assert harmed[ADAPTERS][own - 1] != own
    assert 0 < len(eval_set) < len(replay.held_out)
    assert max(sound_passes, passes(harmed)) < 0.95 * harmed_passes


@pytest.mark.long
def test_an_exported_topic_adapter_is_a_plain_head_that_drafts_the_same(two_topics, tmp_path):
    replay, recipe, head = two_topics
    example = next(replay.held_out_examples())
    topic_adapter = TopicRouter(head).adapter("default", example.trace.prompt)
    assert topic_adapter
    recipe.export(head, tmp_path, topic_adapter)
    plain = load_file(tmp_path / "model.safetensors")
    del plain["t2d"]
    recipe.drafter_spec.check(plain)
    assert len(plain["midlayer.mlp.up_proj.weight"]) == 26 + TOPIC_ADAPTER_SIZE

    def logits(weights):
        examples = [replace(example, topic_adapter=topic_adapter)]
        tensors = cast_floats(weights, torch.float32)
        return torch.cat(list(unroll(tensors, recipe.target_head, examples, 2)))

    torch.testing.assert_close(logits(head), logits(plain), atol=1e-3, rtol=1e-3)


def test_a_private_tenant_trains_its_own_topic_adapter_and_nothing_else(tiny):
    llm = CheckedLLM(tiny, draft=NO_DRAFTS)
    llm.run(*prompts(0, 20, 0, learn=True))
    shared_only, _ = replay_of(llm, 0)
    llm.run(*(replace(r, shared=False) for r in prompts(2, 20, 0, learn=True, tenant="own")))
    replay, _ = replay_of(llm, 0)
    assert torch.equal(replay.vocabulary(30), shared_only.vocabulary(30))
    assert all(example.trace.shared for example in replay.sample(999))

    recipe = eagle3_recipe(tiny, adapters=2, route="tenant", vocabulary=30)
    trainable, frozen = recipe.init_tensors(None, replay)
    frozen = recipe.refresh_frozen(frozen, replay)
    for tensor in trainable.values():
        tensor.requires_grad_()
    private = [example for example in recipe.batch(frozen, replay, 400) if not example.trace.shared]
    recipe.loss(trainable, frozen, private).backward()
    assert [name for name, tensor in trainable.items() if tensor.grad.any()] == [DOWN]
    touched = [bool(grad.any()) for grad in trainable[DOWN].grad.split(TOPIC_ADAPTER_SIZE, 1)]
    assert touched == [TopicRouter(frozen).adapter("own", [1]) == slot for slot in (1, 2)]

    llm.run(*prompts(0, 30, 0, learn=True, tenant="new"))
    later = TopicRouter(recipe.refresh_frozen(frozen, replay_of(llm, 0)[0]))
    assert not later.adapter("new", [1]), "it has a topic adapter that another tenant trained"
