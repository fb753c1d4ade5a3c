"""Every preset, on a tiny model and with drafters that were really trained for it."""

import itertools
from dataclasses import replace
from functools import cache

import pytest
import torch

from conf.registry import POLICIES
from pipeline.bench.methods.replay import Recording, replaying
from pipeline.cli.config import GROUPS, load_config
from pipeline.traffic.corpus import as_corpus
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from serving.models.loader.loading import open_checkpoint
from serving.spec_decode.cost_model import CostModel
from tests.support.engines import CheckedLLM, ask
from tests.support.models import ONE_VOCABULARY, save_tiny
from tests.support.training import distil, replay_of
from training.recipes.base import build_recipe

PRESETS = [name for name in GROUPS["method"] if name != "plain"]
ASKED = [([5, 9, 2], 0), ([7, 7, 1, 3], 0), ([4, 8], 0.02)]


def requests(**options):
    return [ask(prompt, 28, temperature=heat, seed=3, **options) for prompt, heat in ASKED]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its layers matter a little, so it repeats itself, and can spare some of them."""
    folder = tmp_path_factory.mktemp("shallow")
    return open_checkpoint(str(save_tiny(folder, num_hidden_layers=5, initializer_range=0.02)))


@pytest.fixture(scope="module")
def lessons(model):
    (llm := CheckedLLM(model, backend="cuda" if torch.cuda.is_available() else "portable")).run(
        *(ask([n, n // 2], 24, learn=True) for n in range(100))
    )
    return llm


@pytest.fixture(scope="module")
def build(model, lessons):
    replay = replay_of(lessons, 0)[0]
    corpora = [as_corpus(trace.tokens for trace, _, _ in lessons.traces)]

    @cache
    def head(kind):
        train = replace(load_config([]).train, learning_rate=1e-2, vocabulary=101, unroll=2)
        recipe = build_recipe(drafter_spec := DrafterSpec(model, head=kind), train)
        return DrafterWeights.of(distil(recipe, replay, 25), drafter_spec.fingerprint)

    def llm(name, *settings, tune=False):
        draft = load_config([f"method={name}", "methods=all", "draft.model=small", *settings]).draft
        small = (model, ONE_VOCABULARY) if draft.models else ()
        drafter_spec, costs = (
            DrafterSpec(model, *small, head=draft.head),
            CostModel([1, 999], [1, 2]),
        )
        parts = {
            "drafter_spec": drafter_spec,
            "corpora": corpora,
            "costs": costs,
            "cache_tokens": 4096,
        }
        found = CheckedLLM(
            model, draft=replace(draft, tune=tune), on=lessons.engine.target, **parts
        )
        if "head" in draft.sources:
            found.swap(head(draft.head))
        return found

    return llm


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_drafts_is_accepted_and_changes_no_text(build, lessons, name):
    llm, plain = build(name), [lessons.plain(request) for request in requests()]
    speculator = llm.engine.speculator
    llm.run(requests(learn=True)[0])
    replies, counts = llm.counted(*requests(learn=True))
    same = len(plain) if speculator.config.verifier == "match" else 2  # those that are greedy
    assert replies[:same] == plain[:same]
    assert counts["accepted"] > 0
    assert counts["drafted"] <= counts["passes"] * (speculator.config.max_rows - 1)
    assert llm.engine.stats.drafted_by_source.keys() & {
        source.name for source in speculator.proposers
    }
    llm.core.restore(llm.core.state())
    llm.core.erase("default")


@pytest.mark.parametrize("policy", POLICIES)
def test_any_policy_takes_any_sources_with_the_tuner_on(build, lessons, policy):
    sources = ["head,lookup,table", "table,head", "model_tree,nearest"][len(policy) % 3]
    llm = build("auto", f"draft.policy={policy}", f"draft.sources={sources}", tune=True)
    turns = itertools.count()
    llm.engine.speculator.tuner.choose = lambda arms, *_: arms[next(turns) % len(arms)]
    llm.engine.speculator.tuner.observe = lambda *_: None
    replies, counts = llm.counted(*requests(learn=True))
    assert replies == [lessons.plain(request) for request in requests()] and counts["drafted"]


@pytest.mark.parametrize("name", ["eagle2", "dflash", "dresd", "osd", "rest"])
def test_a_replay_accepts_just_what_a_real_run_does(build, name):
    real, replayed, asked = build(name), build(name), requests(learn=True)
    expected = [real.counted(request) for request in asked]
    known = {
        request.id: Recording(trace.tokens, features, [{}] * 28)
        for request, (trace, _, features) in zip(asked, real.traces, strict=True)
    }
    with replaying(replayed.engine, known):
        assert [replayed.counted(request) for request in asked] == expected
    assert torch.equal(replayed.traces[-1][2], real.traces[-1][2])


@pytest.mark.parametrize("kind", ["medusa", "hydra", "mlp-speculator", "redrafter", "dflash"])
def test_a_light_head_trains_as_it_serves_and_sees_only_what_its_paper_lets_it(build, kind):
    llm, served = build(kind), {}
    source, request = llm.core.trained, requests(learn=True)[0]
    weights = {name: tensor.float() for name, tensor in source._head._tensors.items()}
    text, proposal = request.prompt + llm.plain(request).tokens, source._top_tokens.of
    siblings = {}

    def spy(node, logits, *rest):
        if [*node.branch] == text[len(node.seq.tokens) : node.next_position]:
            served[len(node.seq.tokens) - 2, node.depth] = torch.tensor(logits)
        siblings.setdefault((len(node.seq.tokens), node.depth), set()).add(logits.tobytes())
        return proposal(node, logits, *rest)

    source._top_tokens.of = spy
    llm.run(request)
    (example,) = replay_of(llm, 1)[0].held_out_examples()
    unrolled = list(
        build_recipe(llm.drafter_spec, load_config([]).train).unroll(weights, [example], 4)
    )
    assert {depth for _, depth in served} >= {0, 1}
    for (row, depth), logits in served.items():
        assert (unrolled[depth][row - example.first] - logits).norm() < 0.05 * logits.norm()
    assert (max(map(len, siblings.values())) == 1) == (kind in ("medusa", "dflash"))
