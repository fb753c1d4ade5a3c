"""Each proposer's own mechanism. tests/integration/test_presets.py runs them all as presets."""

import copy
import random
import re
import sys
import threading
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from conf.registry import PROPOSERS
from conf.schema import DraftConfig
from pipeline.traffic.corpus import as_corpus
from serving.models.causal_lm import CausalLM
from serving.models.draft.draft_model import FineTunedWeights
from serving.models.draft.drafter import DrafterSpec
from serving.models.loader.loading import open_checkpoint
from serving.spec_decode.baselines.retrieval.suffix_array import MAX_MATCH, SuffixArray
from serving.spec_decode.baselines.retrieval.suffix_automaton import SuffixAutomaton
from serving.spec_decode.factory import build_proposer
from tests.support.engines import CheckedLLM, ask, sequence_of, spell
from tests.support.models import ONE_VOCABULARY, save_tiny
from tests.support.ranks import sharded, threaded_ranks

TEXT = random.Random(0).choices(range(3), k=300)


def make_retriever(name, *corpora, decode=spell):
    corpora = [as_corpus(texts) for texts in corpora]
    ctx = SimpleNamespace(config=DraftConfig(depth=3), corpora=corpora, decode=decode)
    return build_proposer(name, ctx)


def continuations(retriever, prompt):
    found = retriever.continuations(sequence_of(ask(prompt)))
    return [(list(tokens), weight) for tokens, weight in found]


def chain_config(name, **settings):
    return DraftConfig((name,), **{"policy": "levels", "width": 1, "tune": False} | settings)


def make_llm(checkpoint, draft, **options):
    """Build an engine on the portable kernels, so that every machine writes the same text."""
    return CheckedLLM(checkpoint, draft=draft, backend="portable", **options)


def scan(text, context, max_length):
    """Return the length of the context's longest suffix in a text, and the index after each."""
    for length in range(min(max_length, len(context)), 0, -1):
        suffix = context[-length:]
        ends = [end for end in range(length, len(text)) if text[end - length : end] == suffix]
        if ends:
            return length, ends
    return 0, []


@pytest.mark.parametrize("max_length", [1, 3, None])
def test_the_suffix_automaton_finds_what_a_scan_would(max_length):
    automaton = SuffixAutomaton()
    for size, token in enumerate(TEXT, 1):
        automaton.extend([token])
        length, ends = scan(TEXT[:size], TEXT[:size], max_length or 20)
        assert automaton.match(max_length) == (length, min(ends, default=0))


def test_the_suffix_array_finds_what_a_scan_would():
    corpus = TEXT[:150]
    array = SuffixArray(as_corpus([corpus]))
    for size in range(1, len(TEXT) + 1):
        length, ends = scan(corpus, TEXT[:size], MAX_MATCH)
        match = array.match(TEXT[:size], max_count=999, size=1)
        assert match.length == length
        assert sorted(match.continuations) == sorted([corpus[end]] for end in ends)


def test_prompt_lookup_takes_the_earliest_and_anpd_the_commonest():
    prompt = [1, 2, 5, 5, 5, 1, 2, 6, 7, 1, 2, 6, 8, 9, 1, 2]
    assert continuations(make_retriever("lookup"), prompt) == [([5, 5, 5], 1)]
    assert continuations(make_retriever("ngram"), prompt) == [([6, 7, 1], 1)]


def test_prompt_lookup_matches_at_most_three_tokens():
    prompt = [1, 2, 3, 5, 5, 5, 0, 1, 2, 3, 6, 0, 1, 2, 3]
    assert continuations(make_retriever("lookup"), prompt) == [([5, 5, 5], 1)]
    assert continuations(make_retriever("lookup"), [1, 2, 3]) == []


def test_sam_decoding_needs_a_long_match_and_a_longer_one_from_a_corpus():
    sam = make_retriever("automaton", [list(range(20, 40))])
    assert continuations(sam, [*range(9), *range(5)]) == [([5, 6, 7], 1)]
    assert continuations(sam, [*range(9), *range(4)]) == []
    assert continuations(sam, range(20, 30)) == [([30, 31, 32], 1)]
    assert continuations(sam, range(20, 29)) == []


def test_rest_takes_the_longest_match_and_codeswift_weighs_every_corpus_equally():
    general, project = [[1, 2, 3]] * 9, [[2, 4]]

    def weight_of(first_token, name):
        found = continuations(make_retriever(name, general, project), [1, 2])
        return sum(weight for tokens, weight in found if tokens[0] == first_token)

    assert [weight_of(3, "corpus"), weight_of(4, "corpus")] == [9, 0]
    assert [weight_of(3, "code"), weight_of(4, "code")] == pytest.approx([1, 1])


def test_codeswift_skips_searches_at_a_lines_start_and_those_that_have_failed():
    def decode(tokens):
        return "x\n  " if tokens[-1] == 1 else "x"

    codeswift = make_retriever("code", [[1, 2, 3]], decode=decode)
    assert 30 < sum(bool(continuations(codeswift, [1])) for _ in range(100)) < 70
    assert all(continuations(codeswift, [2]) for _ in range(20))
    unmatched = sequence_of(ask([9]))
    assert not codeswift.continuations(unmatched)
    codeswift._corpora = None  # so that another search would fail
    assert not codeswift.continuations(unmatched)


def test_dresd_tells_equal_tokens_apart_by_state_and_keeps_tenants_apart(tiny):
    llm = make_llm(tiny, chain_config("nearest"))
    three_tokens = {"temperature": 3, "logit_bias": dict.fromkeys([1, 2, 3], 60.0)}

    def counts_for(**options):
        _, counts = llm.counted(ask([5], 30, seed=5, **three_tokens, **options))
        return counts

    llm.run(*(ask([n], 30, seed=n, learn=True, **three_tokens) for n in range(8)))
    counts = counts_for()
    assert counts["accepted"] > 0.8 * counts["drafted"] > 0  # by the token alone, about a tenth
    assert counts_for(tenant="other")["drafted"] == 0
    llm.core.expire(float("inf"))
    assert counts_for()["drafted"] == 0


def test_lookahead_fills_its_pool_with_the_targets_own_guesses(tiny):
    llm = make_llm(tiny, chain_config("lookahead", width=16, depth=7, max_rows=31))
    (proposer,) = llm.engine.speculator.proposers
    follow = proposer.follow
    steps = []

    def record(tree, sampled):
        window = proposer._windows[tree.seq]
        trajectories = window.trajectories()
        follow(tree, sampled)
        steps.append((tree.root.context, trajectories, copy.deepcopy(window)))

    proposer.follow = record
    llm.run(ask([3, 1, 4, 1, 5], 16))
    context, trajectories, window = steps[1]
    for trajectory, token in zip(trajectories, window.levels[-1], strict=True):
        assert llm.plain(ask([*context, *trajectory], 1)).tokens == [token]
        assert (*trajectory[-2:], token) in window.pool[trajectory[-3]]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return open_checkpoint(str(save_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=7)))


def with_idle_layers(checkpoint, layers):
    """Load a target in which these layers add nothing to the residual stream."""
    shapes = checkpoint.spec.tensor_shapes()
    outputs = ("self_attn.o_proj", "mlp.down_proj")
    names = [f"model.layers.{layer}.{output}.weight" for layer in layers for output in outputs]
    weights = FineTunedWeights(checkpoint, {name: torch.zeros(shapes[name]) for name in names})
    return CausalLM(weights, make_llm(checkpoint, DraftConfig(())).engine.target.backend)


@pytest.mark.parametrize(
    ("name", "idle_layers"),
    [
        ("planned_skips", [2, 4, 5]),
        ("early_exit", [2, 3, 4, 5, 6]),
        ("searched_skips", [1, 2, 3, 4]),
    ],
)
def test_the_target_finds_the_layers_that_it_can_skip(deep, name, idle_layers):
    llm = make_llm(deep, chain_config(name), on=with_idle_layers(deep, idle_layers))
    (proposer,) = llm.engine.speculator.proposers
    initial = proposer.skipped
    llm.run(ask(TEXT[:20], 120))
    assert proposer.skipped == initial, "it learned from a request that did not allow it"

    request = ask(TEXT[:20], 120, learn=True)
    plain = llm.plain(request)
    assert llm.run(request) == [plain]
    assert proposer.skipped != initial
    assert proposer.skipped <= {2 * layer + part for layer in idle_layers for part in (0, 1)}
    _, counts = llm.counted(request)
    assert counts["accepted"] == counts["drafted"] > 0


@pytest.mark.parametrize("name", ["planned_skips", "early_exit", "quantised"])
def test_the_target_drafts_for_itself_on_two_ranks(tiny, name):
    with threaded_ranks(2) as (first, _):
        llm = make_llm(tiny, chain_config(name), on=sharded(tiny, first))
        request = ask(TEXT[:20], 12, learn=True)
        plain = llm.plain(request)
        replies, counts = llm.counted(request)
        assert replies == [plain]
        assert counts["drafted"] > 0
        (proposer,) = llm.engine.speculator.proposers
        has_own_copy = proposer.model is not llm.engine.target
        assert has_own_copy == (name == "quantised")


@pytest.mark.parametrize("width", [1, 3])
def test_the_parallel_drafter_works_during_the_targets_pass(tiny, width):
    draft = chain_config("model_ahead", width=width, depth=6)
    llm = make_llm(tiny, draft, drafter_spec=DrafterSpec(tiny, tiny, ONE_VOCABULARY))
    request = ask(TEXT[:9], 40)
    plain = llm.plain(request)
    proposer, target = llm.core.trained, llm.engine.target
    draft_ahead, forward = proposer._draft_ahead, target.forward
    in_pass = threading.Event()
    pass_sizes = []
    chain_counts = set()

    def draft_only_during_a_pass(drafts):
        assert in_pass.wait(10)
        draft_ahead(drafts)
        chain_counts.update(len(each.chains) for each in drafts)

    def forward_after_drafting(batch, cache):
        in_pass.set()
        if proposer._drafting:
            proposer._drafting.result()
        in_pass.clear()
        pass_sizes.append(len(batch.tokens))
        return forward(batch, cache)

    proposer._draft_ahead = draft_only_during_a_pass
    target.forward = forward_after_drafting
    assert llm.run(request) == [plain]
    assert pass_sizes[1] == 1, "pre-verify: nothing has been drafted yet"
    assert max(pass_sizes[2:]) == 6, "post-verify: the rest of a chain that started right"
    assert (max(chain_counts) > 1) == (width > 1)


def test_the_manuals_example_works(tiny, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "extending.md").read_text()
    example, registration = re.findall(r"(?s)```python\n(.*?)```", page)
    assert len(example.splitlines()) <= 45
    name, path = re.fullmatch(r'"(\w+)": "(.*)",\n', registration).groups()
    module = ModuleType(path.partition(":")[0])
    exec(example, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(PROPOSERS, name, path)

    llm = make_llm(tiny, DraftConfig((name,), tune=False))
    request = ask([3, 1, 4], 24, learn=True)
    plain = llm.plain(request)
    assert llm.run(request) == [plain]
    replies, counts = llm.counted(request)
    assert replies == [plain]
    assert counts["accepted"] > 10
    llm.core.erase(request.tenant)
    _, counts = llm.counted(request)
    assert counts["drafted"] == 0
