"""Each source's own mechanism. tests/integration/test_presets.py runs them all in the engine."""

import copy
import random
import re
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from conf.schema import DraftConfig
from pipeline.traffic.corpus import as_corpus
from serving.drafters.catalogue import SOURCES
from serving.models.causal_lm import CausalLM
from serving.models.draft.draft_model import FineTunedWeights
from serving.models.draft.drafter import DrafterSpec
from serving.models.loader.loading import open_checkpoint
from serving.spec_decode.baselines.retrieval.suffix_array import SuffixArray
from serving.spec_decode.baselines.retrieval.suffix_automaton import SuffixAutomaton
from serving.spec_decode.factory import build_proposer
from tests.support import engines
from tests.support.engines import ask, sequence_of, spell
from tests.support.models import ONE_VOCABULARY, save_tiny
from tests.support.ranks import sharded, threaded_ranks

Bench = partial(
    engines.CheckedLLM, backend="portable"
)  # so that every machine writes the same text
TEXT = random.Random(0).choices(range(3), k=300)


def source(name, *corpora, decode=spell):
    corpora = [as_corpus(texts) for texts in corpora]
    return build_proposer(
        name, SimpleNamespace(config=DraftConfig(depth=3), corpora=corpora, decode=decode)
    )


def after(found, tokens):
    return [(list(text), weight) for text, weight in found.continuations(sequence_of(ask(tokens)))]


def chain(*names, **settings):
    return DraftConfig(names, **{"policy": "levels", "width": 1, "tune": False, **settings})


def test_the_automaton_and_the_suffix_array_find_what_a_scan_would():
    def longest(text, context, most):
        places = {
            n: [i for i in range(n, len(text)) if text[i - n : i] == context[-n:]]
            for n in range(1, min(most, len(context)) + 1)
        }
        return max(((n, found) for n, found in places.items() if found), default=(0, []))

    automaton, array = SuffixAutomaton(), SuffixArray(as_corpus([TEXT[:150]]))
    for end, token in enumerate(TEXT, 1):
        automaton.append(token)
        length, places = longest(TEXT[:end], TEXT[:end], 20)
        assert automaton.match() == (length, min(places, default=0))
        length, places = longest(TEXT[:150], TEXT[:end], 16)
        found, following = array.match(TEXT[:end], 999, 1)
        assert (found, sorted(following)) == (length, sorted([TEXT[i]] for i in places))


def test_prompt_lookup_takes_the_earliest_and_anpd_the_commonest():
    tokens = [1, 2, 5, 5, 5, 1, 2, 6, 7, 1, 2, 6, 8, 9, 1, 2]
    assert after(source("lookup"), tokens) == [([5, 5, 5], 1)]
    assert after(source("ngram"), tokens) == [([6, 7, 1], 1)]


def test_sam_needs_a_long_match_and_a_longer_one_from_a_corpus():
    sam = source("automaton", [[*range(20, 40)]])
    assert after(sam, [*range(9), *range(5)]) == [([5, 6, 7], 1)]
    assert after(sam, [*range(9), *range(4)]) == after(sam, range(20, 29)) == []
    assert after(sam, range(20, 30)) == [([30, 31, 32], 1)]


def test_rest_counts_the_longest_match_and_codeswift_gives_a_project_its_say():
    general, project = [[1, 2, 3]] * 9, [[2, 4]]
    assert {text[0] for text, _ in after(source("corpus", general, project), [1, 2])} == {3}
    found = after(source("code", general, project), [1, 2])
    assert [sum(w for text, w in found if text[0] == t) for t in (3, 4)] == pytest.approx([1, 1])


def test_codeswift_skips_searches_at_a_lines_start_and_those_that_have_failed():
    code = source("code", [[1, 2, 3]], decode=lambda tokens: "x\n  " if tokens[-1] == 1 else "x")
    assert 30 < sum(bool(after(code, [1])) for _ in range(100)) < 70
    assert all(after(code, [2]) for _ in range(20))
    assert not code.continuations(seq := sequence_of(ask([9])))
    code._corpora = None
    assert not code.continuations(seq)


def test_dresd_tells_equal_tokens_apart_by_state_and_keeps_tenants_apart(tiny):
    llm = Bench(tiny, draft=chain("nearest"))
    few = {"temperature": 3, "logit_bias": dict.fromkeys([1, 2, 3], 60.0)}
    llm.run(*(ask([n], 30, seed=n, learn=True, **few) for n in range(8)))
    counts = llm.counted(ask([5], 30, seed=5, **few))[1]
    assert counts["accepted"] > 0.8 * counts["drafted"] > 0  # by the token alone, about a tenth
    assert not llm.counted(ask([5], 30, tenant="other", **few))[1]["drafted"]
    llm.core.expire(float("inf"))
    assert not llm.counted(ask([5], 30, **few))[1]["drafted"]


def test_lookahead_fills_its_pool_with_the_targets_own_guesses(tiny):
    llm = Bench(tiny, draft=chain("lookahead", width=16, depth=7, max_rows=31))
    (found,), checked = llm.engine.speculator.proposers, []
    follow = found.follow

    def spy(tree, sampled):
        guesses = found._guesses[tree.seq]
        texts = guesses.trails()
        follow(tree, sampled)
        checked.append((tree.root.context, texts, guesses.levels[-1], copy.deepcopy(guesses.pool)))

    found.follow = spy
    llm.run(ask([3, 1, 4, 1, 5], 16))
    context, trails, newest, pool = checked[1]
    for trail, token in zip(trails, newest, strict=True):
        assert llm.plain(ask([*context, *trail], 1)).tokens == [token]
        assert (*trail[-2:], token) in pool[trail[-3]]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return open_checkpoint(str(save_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=7)))


def hollow(deep, idle, name):
    """A bench on a target in which some layers do nothing."""
    shapes = deep.spec.tensor_shapes()
    names = [f"model.layers.{i}.{p}_proj.weight" for i in idle for p in ("self_attn.o", "mlp.down")]
    weights = FineTunedWeights(deep, {name: torch.zeros(shapes[name]) for name in names})
    backend = Bench(deep).engine.target.backend
    llm = Bench(deep, draft=chain(name), on=CausalLM(weights, backend))
    return llm, llm.engine.speculator.proposers[0]


@pytest.mark.parametrize(
    ("name", "idle"),
    [
        ("planned_skips", [2, 4, 5]),
        ("early_exit", [2, 3, 4, 5, 6]),
        ("searched_skips", [1, 2, 3, 4]),
    ],
)
def test_the_target_finds_the_layers_that_it_can_spare(deep, name, idle):
    llm, found = hollow(deep, idle, name)
    spare = {2 * layer + part for layer in idle for part in (0, 1)}
    first = found.skipped
    llm.run(ask(TEXT[:20], 120))
    assert found.skipped == first, "it learns only where it may"
    plain = llm.plain(request := ask(TEXT[:20], 120, learn=True))
    assert llm.run(request) == [plain]
    assert first != found.skipped <= spare
    counts = llm.counted(request)[1]
    assert counts["accepted"] == counts["drafted"] > 0


@pytest.mark.parametrize("name", ["planned_skips", "early_exit", "quantised"])
def test_the_target_drafts_for_itself_on_two_ranks(tiny, name):
    with threaded_ranks(2) as (first, _):
        llm = Bench(tiny, draft=chain(name), on=sharded(tiny, first))
        plain = llm.plain(request := ask(TEXT[:20], 12, learn=True))
        replies, counts = llm.counted(request)
        assert replies == [plain] and counts["drafted"]
        assert (llm.engine.speculator.proposers[0].model is llm.engine.target) != (
            name == "quantised"
        )


@pytest.mark.parametrize("width", [1, 3])
def test_the_drafter_works_during_the_targets_pass(tiny, width):
    draft = chain("model_ahead", width=width, depth=6)
    llm = Bench(tiny, draft=draft, drafter_spec=DrafterSpec(tiny, tiny, ONE_VOCABULARY))
    plain, found, target = (
        llm.plain(request := ask(TEXT[:9], 40)),
        llm.core.trained,
        llm.engine.target,
    )
    passing, sizes, sequences = threading.Event(), [], set()
    ahead, forward = found._draft_ahead, target.forward

    def only_during_a_pass(bets):
        assert passing.wait(10)
        ahead(bets)
        sequences.update(len(bet.sequences) for bet in bets.values())

    def slow_pass(batch, *rest):
        passing.set()
        found._work and found._work.result()
        passing.clear()
        sizes.append(len(batch.tokens))
        return forward(batch, *rest)

    found._draft_ahead, target.forward = only_during_a_pass, slow_pass
    assert llm.run(request) == [plain]
    assert sizes[1] == 1 and max(sizes[2:]) == 6, "first pre-verify, and post-verify after a win"
    assert (max(sequences) > 1) == (width > 1)


def test_the_manuals_own_drafter_works(tiny, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "extending.md").read_text()
    (code,) = re.findall(r"(?s)```python\n(.*?)```", page)
    exec(code, made := {})
    monkeypatch.setitem(SOURCES, "bigrams", made["Bigrams"])
    llm = Bench(tiny, draft=DraftConfig(("bigrams",), tune=False))
    plain = llm.plain(request := ask([3, 1, 4], 24, learn=True))
    assert llm.run(request) == [plain] and len(code.splitlines()) <= 45
    replies, counts = llm.counted(request)
    assert replies == [plain] and counts["accepted"] > 10
    llm.core.erase("default")
    assert not llm.counted(request)[1]["drafted"]
