"""Drafting in C against its oracle in Python: the same trees and the same state, bit for bit."""

import json
import random
import sys
from dataclasses import replace

import pytest

from conf.schema import DraftConfig
from pipeline.bench.drafters.step_cost import draft_in_python
from serving.core.tree import Tree
from serving.models.draft.drafter import DrafterSpec
from serving.spec_decode import calibration, factory, merged_policy
from serving.spec_decode.cost_model import CostModel
from serving.spec_decode.native import _drafting
from serving.spec_decode.native.policy import NativeMergedPolicy
from serving.spec_decode.proposer import Proposal, Proposer
from serving.spec_decode.proposers import suffix, token_table
from serving.spec_decode.proposers.suffix_index import SuffixIndex
from serving.spec_decode.proposers.token_table import TokenTable
from tests.support.engines import GRAMMARS, CheckedLLM, ask, drafter_of, random_head, sequence_of
from tests.support.models import ONE_VOCABULARY

UNTRAINED = ("request", "history", "table")
# Small enough for the history and the table to drop generations.
SMALL = {"history_tokens": 300, "table_entries": 400}
CASES = {
    "untrained": DraftConfig(UNTRAINED, tune=False, **SMALL),
    "tuned": DraftConfig(UNTRAINED, **SMALL),
    "with the head": DraftConfig(("head", *UNTRAINED), max_rows=6, tune=False, **SMALL),
    "with a sibling": DraftConfig(tune=False, **SMALL),
    "with the head and a copy": DraftConfig(("head", *UNTRAINED), tune=False, **SMALL),
    "deeper than a context": DraftConfig(("request",), max_rows=80, tune=False),
}


def record_trees(speculator):
    """Return a list that gains all that a proposer can read of each verified tree."""
    trees, observe = [], speculator.observe

    def record(step, *arguments):
        trees.extend(map(described, step.trees.values()))
        observe(step, *arguments)

    speculator.observe = record
    return trees


def described(tree):
    def nodes(some):
        return [(n.branch, n.context, n.depth, n.weight, n.source) for n in some]

    assert tree.tokens == [node.token for node in tree.rows]
    assert [tree.rows[row] for row in tree.parents[1:]] == [node.parent for node in tree.rows[1:]]
    proposals = {name: dict(probs) for name, probs in tree.root_proposals.items()}
    return nodes(tree.rows), nodes(tree.nodes), tree.parents, tree.sources, proposals


def traffic(seed):
    rng = random.Random(seed)
    stem = rng.choices(range(101), k=40)
    requests = []
    for number in range(16):
        options = {"temperature": rng.choice([0, 0, 0.4, 1.3]), "seed": rng.randrange(-2, 2)}
        options["logit_bias"] = dict.fromkeys(range(1, 4), rng.choice([0.0, 5.0]))
        if number % 8 == 5:
            options |= {"grammar": 'start: ("abc" | /[0-9]/)+ "."', "stop_tokens": frozenset([0])}
        prompt = stem[: rng.randint(1, 40)]
        tenant = rng.choice("aab")
        request = ask(prompt, rng.randint(2, 40), learn=number != 7, tenant=tenant, **options)
        prediction = tuple(rng.choices(range(4), k=rng.choice([0, 30])))
        requests.append(replace(request, prediction=prediction))
    return [*requests, ask([7] * 60, 90, learn=True, logit_bias={7: 99.0})]


STAGED = {"with a sibling": "sibling", "with the head and a copy": "self"}


def served(tiny, case, in_python):
    """Serve seeded traffic, and return every tree and what was learned."""
    draft, staged = CASES[case], STAGED.get(case)
    costs = CostModel([1, 8, 24], [1, 1.1, 2.2], per_cached=1e-4, per_pair=1e-4)
    sibling = tiny if staged == "sibling" else None
    drafter_spec = DrafterSpec(
        tiny, tokenizers=ONE_VOCABULARY, sibling=sibling, self_drafts=staged == "self"
    )
    llm = CheckedLLM(
        tiny, draft=draft, drafter_spec=drafter_spec, grammars=GRAMMARS, costs=costs, max_requests=3
    )
    if in_python:
        draft_in_python(llm)
    assert isinstance(llm.engine.speculator.policy, NativeMergedPolicy) != in_python
    if "head" in draft.sources and not sibling:
        llm.swap(drafter_of(tiny, random_head(tiny)))
    trees = record_trees(llm.engine.speculator)
    llm.run(*traffic(0))
    llm.core.erase("b")
    llm.core.restore(json.loads(json.dumps(llm.core.state())))
    llm.run(*traffic(0)[::2])
    assert llm.engine.counts["accepted"] > 50
    return trees, llm.core.state(), llm.core.status()


@pytest.fixture(autouse=True)
def small_steps_and_a_stopped_calendar(monkeypatch):
    monkeypatch.setattr(suffix, "MAX_INDEXED_TOKENS", 25)
    monkeypatch.setattr(suffix, "time", type("Stopped", (), {"time": lambda: 1000.0}))


@pytest.mark.parametrize("case", CASES)
def test_c_and_python_grow_the_same_trees_and_learn_the_same(tiny, case, monkeypatch):
    if case in STAGED:  # Python would index more of a prompt each time it grows a tree
        monkeypatch.setattr(suffix, "MAX_INDEXED_TOKENS", 4096)
    trees, state, status = served(tiny, case, in_python=False)
    expected_trees, expected_state, expected_status = served(tiny, case, in_python=True)
    for tree, expected in zip(trees, expected_trees, strict=True):
        assert tree == expected
    assert (state, status) == (expected_state, expected_status)
    names = {"sibling", *UNTRAINED} if case == "with a sibling" else {*CASES[case].sources}
    names |= {"self"} if STAGED.get(case) == "self" else set()
    assert {"grammar", *names} == set(status["speculation"]["drafted_by_source"])
    if CASES[case].max_rows > 32:
        assert max(status["speculation"]["by_position"]) > 32


def test_that_comparison_sees_a_small_change(tiny, monkeypatch):
    trees, *_ = served(tiny, "untrained", in_python=False)
    for module, constant, value in [
        (merged_policy, "EXPANSION_MARGIN", 1.2),
        (calibration, "GRADIENT_DECAY", 0.9994),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(module, constant, value)
            assert served(tiny, "untrained", in_python=True)[0] != trees


@pytest.mark.parametrize("vocabulary", [1, 3, 40])
def test_the_indexes_match_alike(vocabulary):
    rng = random.Random(vocabulary)
    native, python, text = _drafting.SuffixIndex(), SuffixIndex(), []
    for _ in range(150):
        start = rng.randrange(len(text) + 1)
        piece = text[start : start + rng.randrange(50)] + rng.choices(range(vocabulary), k=9)
        counted = rng.random() < 0.8
        for index in (native, python):
            index.extend(piece, counted=counted)
        text += piece
        for end in (rng.randint(1, len(text)), rng.randint(1, 9), len(text)):
            context = tuple(text[:end][-rng.choice([2, 5, 32]) :])
            found = [(length, [*counts.items()]) for length, counts in native.matches(context)]
            assert found == [(n, [*counts.items()]) for n, counts in python.matches(context)]
    assert native.tokens(0, len(native) + 5) == text
    assert sys.getsizeof(native) > 4 * len(text)


@pytest.mark.parametrize("max_entries", [2, 7, 500])
def test_the_tables_round_and_evict_alike(max_entries):
    rng = random.Random(max_entries)
    native, python = _drafting.TokenTable(max_entries), TokenTable(max_entries)
    for _ in range(600):
        context = tuple(rng.choices([0, 1, 2, 5, 2**20], k=rng.randint(1, 4)))
        # Among them: ties, halves of float16's step, its subnormal numbers, and what rounds to 0.
        sizes = [0, 1, 0.125, 0.25 + 2**-13, 0.25 + 3 * 2**-13, 2**-25, 1e-6, rng.random()]
        probs = {token: rng.choice(sizes) for token in rng.sample(range(20), rng.randint(0, 8))}
        for table in (native, python):
            table.add_tree(context, [context[-1], 3, 4], [-1, 0, 1], [probs, {}, {9: 0.5}])
        assert native.lookup(context) == python.lookup(context)
        assert (len(native), native.dump()) == (len(python), python.dump())


def test_a_long_prompt_is_indexed_over_several_steps(tiny):
    ctx = CheckedLLM(tiny).engine.speculator.policy.ctx
    prompt = list(range(2 * suffix.MAX_INDEXED_TOKENS + 10))
    for proposer in (suffix.RequestSuffixProposer(ctx), factory.build_proposer("request", ctx)):
        root = Tree(sequence_of(ask([*prompt, prompt[-2]]))).root
        early, earlier = root.child(5, 1, ""), root.child(suffix.MAX_INDEXED_TOKENS + 5, 1, "")
        steps = [proposer.propose([root, early, earlier]) for _ in range(3)]
        assert [[bool(each) for each in step] for step in steps] == [
            [False, True, False],
            [False, True, True],
            [True, True, True],
        ]


def test_without_the_extension_python_drafts_with_a_warning(tiny, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, _drafting.__name__, None)
    monkeypatch.setattr(factory, "has_native_drafting", factory.has_native_drafting.__wrapped__)
    llm = CheckedLLM(tiny)
    assert type(llm.engine.speculator.policy) is merged_policy.MergedPolicy
    assert type(llm.core.table) is token_table.TokenTableProposer
    assert "C compiler" in caplog.text
    assert llm.counted(ask([7] * 9, logit_bias={7: 99.0}))[1]["accepted"]


@pytest.mark.parametrize(
    ("probs", "message"),
    [({-1: 0.5}, "-1 is not a token"), ({1: float("nan")}, "nan is not a prob"), ({1: 2}, "2 is")],
)
def test_a_python_proposers_bad_proposal_is_named(tiny, probs, message):
    class Bad(Proposer):
        name = "bad"

        def propose(self, nodes):
            return [Proposal(probs)] * len(nodes)

    llm = CheckedLLM(tiny)
    llm.use(Bad())
    with pytest.raises(ValueError, match=message):
        llm.run(ask([1, 2]))


def new_forest(sources=((),), context=(1,), rows=4):
    root = (context, 1, 9, 0, 0.0, 0, sources)
    return _drafting.Forest(_drafting.Calibrator(), ("one", "grammar"), (root,), rows, 0.02, 3)


MISUSES = [
    lambda: new_forest(context=()),
    lambda: new_forest(sources=()),
    lambda: new_forest(sources=((SuffixIndex(),),)),
    lambda: new_forest(sources=((_drafting.SuffixIndex(),) * 3,)),
    lambda: new_forest(rows=0),
    lambda: new_forest().offer(1, 0, {}, 0),
    lambda: new_forest().offer(0, 2, {}, 0),
    lambda: new_forest().remember(1, (), 0, {}, 0, 1),
    lambda: new_forest().remember(0, (-1,), 0, {}, 0, 1),
    lambda: new_forest().remember(0, (), 0, {}, 0, 0),
    lambda: new_forest().open_nodes(2),
    lambda: new_forest().remember_offers(2),
    lambda: (forest := new_forest()).lay_out() and forest.restart(),
    lambda: new_forest().describe(-1),
    lambda: new_forest().rows(1),
    lambda: new_forest().observe(1, [1]),
    lambda: new_forest().cut(1, ((1, 2), (1.0,), 1, 0.0, 0.0)),
    lambda: _drafting.SuffixIndex().extend([1, 2**40]),
    lambda: _drafting.SuffixIndex().extend(None),
    lambda: _drafting.TokenTable(1),
    lambda: _drafting.TokenTable(9).load(bytes(8), bytes(49)),
    lambda: _drafting.TokenTable(9).add_tree((1,), [1, 2], [-1, 1], [{}, {}]),
    lambda: _drafting.TokenTable(9).add_tree((1,), [1], [-1], [{}, {}]),
    lambda: _drafting.TokenTable(9).add_tree((1,), [1], [-1], [dict.fromkeys(range(9), 0.1)]),
]


@pytest.mark.parametrize("misuse", MISUSES)
def test_the_extension_refuses_what_would_overrun_memory(misuse):
    with pytest.raises((ValueError, TypeError, IndexError)):
        misuse()


def test_a_table_of_random_bytes_grows_a_well_formed_tree():
    rng, table = random.Random(0), _drafting.TokenTable(100)
    for _ in range(50):
        table.load((2).to_bytes(8, "little"), rng.randbytes(50))  # the key of the context (1,)
        table.add_tree((1,), [1], [-1], [{1: 1.0}])
        forest = new_forest(sources=(table,))
        forest.finish()
        ((tokens, parents, _),) = forest.lay_out()
        assert len(tokens) <= 4
        assert all(parent < row for row, parent in enumerate(parents))
