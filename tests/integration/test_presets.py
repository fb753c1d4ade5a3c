"""Every preset, on a tiny model and with drafters that were really trained for it."""

import itertools
import json
from collections import defaultdict
from dataclasses import replace
from functools import cache

import pytest
import torch

from conf.registry import POLICIES
from conf.schema import TrainConfig
from pipeline.bench.methods.replay import Recording, learns_online, replaying
from pipeline.cli.config import GROUPS, load_config
from pipeline.traffic.corpus import as_corpus
from serving.core.tree import Tree
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from serving.models.loader.loading import open_checkpoint
from serving.spec_decode.cost_model import CostModel
from serving.spec_decode.policy import Policy
from tests.support.engines import CheckedLLM, ask
from tests.support.models import ONE_VOCABULARY, TWO_VOCABULARIES, save_tiny
from tests.support.training import distil, replay_of
from training.recipes.base import build_recipe

MAX_TOKENS = 20
# These draft large trees, or need a head of their own to be trained first.
SLOW_PRESETS = {
    *("ddd", "dyspec", "opt-tree", "rasd", "sequoia", "specexec"),
    *("dflash", "hydra", "mlp-speculator", "redrafter"),
}
PRESETS = [
    pytest.param(name, marks=[pytest.mark.long] if name in SLOW_PRESETS else [])
    for name in GROUPS["method"]
    if name != "plain"
]

# The presets whose proposers remember each tenant's text, and those proposers.
TENANT_MEMORIES = {
    "auto": {"history", "table"},
    "suffix": {"history"},
    "codeswift": {"history"},
    "hierarchy": {"history"},
    "aded": {"table"},
    "sam-decoding": {"table"},
    "token-recycling": {"table"},
    "osd": {"model"},
    "omnidraft": {"model"},
    "easyspec": {"model"},
    "pearl": {"model"},
    "duodecoding": {"model"},
    "staged": {"model", "table"},
    "ouroboros": {"model", "table"},
    "dresd": {"nearest"},
}
UNSAVED_MEMORIES = {"nearest"}
# The presets whose policies learn from all tenants: statistics that hold no text, or a network.
CALIBRATED = ["auto", "suffix", "eagle3", "osd", "omnidraft", "easyspec", "sequoia"]
LENGTH_PREDICTORS = ["specdec-plus-plus", "adaeagle"]


def requests(**options):
    """Return two greedy requests, and one that samples."""
    return [
        ask([5, 9, 2], MAX_TOKENS, **options),
        ask([7, 7, 1, 3], MAX_TOKENS, **options),
        ask([4, 8], MAX_TOKENS, temperature=0.02, seed=3, **options),
    ]


def cheap_rows():
    return CostModel([1, 999], [1, 2])


@cache
def draft_config(preset):
    return load_config([f"method={preset}", "methods=all", "draft.model=small"]).draft


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model whose layers matter only a little, so it repeats itself and can skip some."""
    folder = tmp_path_factory.mktemp("shallow")
    return open_checkpoint(str(save_tiny(folder, num_hidden_layers=5, initializer_range=0.02)))


@pytest.fixture(scope="module")
def plain_llm(model):
    """An engine that does not draft. Its traces are the heads' training set and the corpus."""
    backend = "cuda" if torch.cuda.is_available() else "portable"
    llm = CheckedLLM(model, draft=draft_config("plain"), backend=backend, costs=cheap_rows())
    llm.run(*(ask([n, n // 2], 24, learn=True) for n in range(100)))
    return llm


@pytest.fixture(scope="module")
def plain_replies(plain_llm):
    return plain_llm.run(*requests())


@pytest.fixture(scope="module")
def build(model, plain_llm):
    """A function that builds a preset's engine. `settings` replace keys of its `draft` config."""
    replay, _ = replay_of(plain_llm, 0)
    corpora = [as_corpus(trace.tokens for trace, _, _ in plain_llm.traces)]

    @cache
    def trained_head(kind):
        drafter_spec = DrafterSpec(model, head=kind)
        config = TrainConfig(learning_rate=1e-2, vocabulary=101, unroll=2)
        tensors = distil(build_recipe(drafter_spec, config), replay, 25)
        return DrafterWeights.of(tensors, drafter_spec.fingerprint)

    def build_llm(preset, tokenizers=ONE_VOCABULARY, **settings):
        draft = replace(draft_config(preset), **{"tune": False} | settings)
        if draft.models:
            drafter_spec = DrafterSpec(model, model, tokenizers)
        else:
            drafter_spec = DrafterSpec(model, head=draft.head)
        llm = CheckedLLM(
            model,
            draft=draft,
            on=plain_llm.engine.target,
            drafter_spec=drafter_spec,
            corpora=corpora,
            costs=cheap_rows(),
            cache_tokens=4096,
        )
        if "head" in draft.sources:
            llm.swap(trained_head(draft.head))
        return llm

    return build_llm


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_drafts_is_accepted_and_changes_no_text(build, plain_replies, preset):
    llm = build(preset)
    speculator = llm.engine.speculator
    llm.run(requests(learn=True)[0])
    replies, counts = llm.counted(*requests(learn=True))
    assert replies[:2] == plain_replies[:2]
    if speculator.config.verifier == "match":  # the others keep only the distribution
        assert replies[2] == plain_replies[2]
    assert counts["accepted"] > 0
    assert counts["drafted"] <= counts["passes"] * (speculator.config.max_rows - 1)
    names = {proposer.name for proposer in speculator.proposers}
    assert names & llm.engine.stats.drafted_by_source.keys()

    # So that the tests of restoring and erasing miss no preset.
    remembering = {each.name for each in speculator.proposers if learns_online(each)}
    assert remembering == TENANT_MEMORIES.get(preset, set())
    policy_learns = type(speculator.policy).observe is not Policy.observe
    assert policy_learns == (preset in CALIBRATED + LENGTH_PREDICTORS)
    restored = build(preset)
    restored.core.restore(saved_state(llm))
    assert saved_state(restored) == saved_state(llm)
    llm.core.erase("default")
    assert '"default"' not in json.dumps(llm.core.state())


def saved_state(llm):
    """Return an engine's state as the next process would read it."""
    return json.loads(json.dumps(llm.core.state()))


def memories(llm, tenant, prompt):
    """Return what each proposer that remembers anything of a tenant shows of it.

    For an index, that is its proposal after the prompt. For a draft model it is the n-gram cache,
    since the model proposes something whether or not it remembers.
    """
    proposers = [each for each in llm.engine.speculator.proposers if learns_online(each)]
    steps = llm.steps(ask(prompt, 2, tenant=tenant))
    next(steps)  # the prompt's pass
    (seq,) = llm.engine.seqs.values()
    shown = {}
    for proposer in proposers:
        if proposer.name == "model":
            memory = sorted(proposer.state().get(tenant, []))
        else:
            (memory,) = proposer.propose([Tree(seq).root])
        if memory:
            shown[proposer.name] = memory
    list(steps)
    return shown


@pytest.mark.parametrize("preset", TENANT_MEMORIES)
def test_a_tenants_memory_is_restored_and_is_erased_without_anothers(build, preset):
    prompts = {"alice": [70, 9, 2], "bob": [80, 1, 3]}  # a token from 60 on is two draft pieces

    def by_tenant(llm):
        return {tenant: memories(llm, tenant, prompt) for tenant, prompt in prompts.items()}

    original, restored = build(preset, TWO_VOCABULARIES), build(preset, TWO_VOCABULARIES)
    assert by_tenant(original) == {"alice": {}, "bob": {}}
    original.run(*(ask(prompts[tenant], 8, learn=True, tenant=tenant) for tenant in prompts))
    learned = by_tenant(original)
    assert learned["alice"].keys() == learned["bob"].keys() == TENANT_MEMORIES[preset]

    restored.core.restore(saved_state(original))
    saved = {
        tenant: {name: memory for name, memory in own.items() if name not in UNSAVED_MEMORIES}
        for tenant, own in learned.items()
    }
    assert by_tenant(restored) == saved

    for llm, before in ((original, learned), (restored, saved)):
        llm.core.erase("alice")
        assert by_tenant(llm) == {"alice": {}, "bob": before["bob"]}
        assert "alice" not in json.dumps(llm.core.state())


@pytest.mark.parametrize("preset", CALIBRATED)
def test_a_policys_statistics_are_restored_and_outlive_an_erasure(build, preset):
    original, restored = build(preset), build(preset)
    policy = restored.engine.speculator.policy
    original.run(ask([5, 9, 2], MAX_TOKENS, learn=True))
    learned = original.engine.speculator.policy.state()
    assert policy.state() != learned
    restored.core.restore(saved_state(original))
    assert policy.state() == learned
    restored.core.erase("default")
    assert policy.state() == learned


@pytest.mark.parametrize("preset", LENGTH_PREDICTORS)
def test_a_length_predictor_is_never_saved_and_any_erasure_resets_it(build, preset):
    """One network serves all tenants, and its weights could tell of any one's text."""

    def has_learned(llm):
        """An untrained network corrects nothing, so its every output is zero."""
        policy = llm.engine.speculator.policy
        outputs = []

        def record(node, inputs):
            outputs.append(type(policy)._predict(policy, node, inputs))
            return outputs[-1]

        policy._predict = record
        llm.run(ask([5, 9, 2], 4))
        assert outputs
        return any(outputs)

    original, restored = build(preset), build(preset)
    assert not has_learned(original)
    original.run(ask([5, 9, 2], 8, learn=True, tenant="alice"))
    assert has_learned(original)
    restored.core.restore(saved_state(original))
    assert not has_learned(restored)
    original.core.erase("alice")
    assert not has_learned(original)


MIXES = [("head", "lookup", "table"), ("table", "head"), ("model_tree", "nearest")]


@pytest.mark.long
@pytest.mark.parametrize("policy", POLICIES)
def test_any_policy_takes_any_proposers_with_the_tuner_on(build, plain_replies, policy):
    llm = build("auto", policy=policy, sources=MIXES[len(policy) % len(MIXES)], tune=True)
    tuner = llm.engine.speculator.tuner
    turns = itertools.count()
    tuner.choose = lambda arms, *_, **__: arms[next(turns) % len(arms)]
    tuner.observe = lambda *_: None
    replies, counts = llm.counted(*requests(learn=True))
    assert replies == plain_replies
    assert counts["drafted"] > 0


@pytest.mark.long
@pytest.mark.parametrize("preset", ["eagle2", "dflash", "dresd", "osd", "rest"])
def test_a_replay_accepts_just_what_a_real_run_does(build, preset):
    real, replayed = build(preset), build(preset)
    asked = requests(learn=True)
    expected = [real.counted(request) for request in asked]
    recordings = {
        request.id: Recording(trace.tokens, features, [{}] * MAX_TOKENS)
        for request, (trace, _, features) in zip(asked, real.traces, strict=True)
    }
    with replaying(replayed.engine, recordings):
        assert [replayed.counted(request) for request in asked] == expected
    *_, real_features = real.traces[-1]
    *_, replayed_features = replayed.traces[-1]
    assert torch.equal(replayed_features, real_features)


@pytest.mark.long
@pytest.mark.parametrize("preset", ["medusa", "hydra", "mlp-speculator", "redrafter", "dflash"])
def test_a_light_head_trains_as_it_serves_and_sees_only_what_its_paper_lets_it(
    build, plain_replies, preset
):
    llm = build(preset)
    proposer = llm.core.trained
    request = requests(learn=True)[0]
    text = request.prompt + plain_replies[0].tokens
    make_proposal = proposer._top_tokens.of
    served = {}  # the logits along the true text, by the position of the target's state and depth
    distinct_logits = defaultdict(set)  # among the nodes of one depth of one tree

    def record(node, logits, *rest):
        length = len(node.seq.tokens)
        if list(node.branch) == text[length : node.next_position]:
            served[length - 2, node.depth] = torch.tensor(logits)
        distinct_logits[length, node.depth].add(logits.tobytes())
        return make_proposal(node, logits, *rest)

    proposer._top_tokens.of = record
    llm.run(request)
    replay, _ = replay_of(llm, 1)
    (example,) = replay.held_out_examples()
    weights = {name: tensor.float() for name, tensor in proposer._head._tensors.items()}
    unrolled = list(build_recipe(llm.drafter_spec, TrainConfig()).unroll(weights, [example], 4))
    assert {depth for _, depth in served} >= {0, 1}
    for (position, depth), logits in served.items():
        assert (unrolled[depth][position - example.first] - logits).norm() < 0.05 * logits.norm()
    ignores_draft_tokens = all(len(each) == 1 for each in distinct_logits.values())
    assert ignores_draft_tokens == (preset in ("medusa", "dflash"))
