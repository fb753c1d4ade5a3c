"""Each policy's own mechanism, on a source whose chances are set by hand."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch

from conf.schema import DraftConfig
from serving.core.tree import Tree
from serving.spec_decode.baselines.policies.static_trees import best_shape
from serving.spec_decode.cost_model import CostModel
from serving.spec_decode.factory import build_policy
from serving.spec_decode.proposer import Proposal, Proposer
from tests.support.engines import ask, sequence_of


class Scripted(Proposer):
    def __init__(self, probs, name="scripted"):
        """`chances` is one set for every node, or a function of the node."""
        self.probs, self.name, self.passes = probs, name, []

    def propose(self, nodes):
        self.passes.append([node.branch for node in nodes])
        found = (self.probs(n) if callable(self.probs) else self.probs for n in nodes)
        states = (torch.arange(8.0).cos() * (-1) ** node.seq.tokens[-1] for node in nodes)
        return [probs and Proposal(probs, 0, s) for probs, s in zip(found, states, strict=True)]


def make(name, **settings):
    def vectors(tokens):
        return torch.stack([torch.arange(8.0).cos() * (-1) ** token for token in tokens])

    ctx = SimpleNamespace(
        config=DraftConfig(policy=name, tune=False, **settings),
        costs=CostModel([1, 99], [1, 1]),
        target=SimpleNamespace(
            embed=vectors, spec=SimpleNamespace(last_hidden_state=lambda rows: rows)
        ),
        cache=SimpleNamespace(features=lambda *spans: vectors([0] * len(spans))),
    )
    return build_policy(name, ctx)


def draft(policy, *sources, last=0):
    tree = Tree(sequence_of(ask([9, last], 99)))
    tree.keep(policy.grow([tree], sources, policy.config.max_rows, 0)[tree])
    return tree


def branches(policy, *sources, last=0):
    return {"".join(map(str, node.branch)) for node in draft(policy, *sources, last=last).rows[1:]}


def depth(policy, source, last=0):
    return max(map(len, branches(policy, source, last=last)))


SKEWED = {1: 0.7, 2: 0.2, 3: 0.06}
EVERY = [path for n in range(1, 7) for path in itertools.product(SKEWED, repeat=n)]
BEST = ["".join(map(str, p)) for p in sorted(EVERY, key=lambda p: -math.prod(map(SKEWED.get, p)))]


def test_eagle2_expands_the_heaviest_of_each_level_and_reranks_them_all():
    source = Scripted(SKEWED)
    assert branches(make("levels", width=2, depth=3, max_rows=5), source) == {"1", "11", "111", "2"}
    assert [len(nodes) for nodes in source.passes] == [1, 2, 2]


def test_a_beam_keeps_only_the_sequences_that_survive():
    source = Scripted(lambda node: {1: 0.5, 2: 0.4} if not node.depth else {3: 0.5, 4: 0.45})
    assert branches(make("beam", width=2, depth=2), source) == {"1", "13", "14"}


def test_opt_tree_stops_when_a_level_gains_too_little():
    def passes(threshold):
        draft(make("gainful", width=1, depth=9, threshold=threshold), source := Scripted({1: 0.5}))
        return len(source.passes)

    assert (passes(0.2), passes(0.05)) == (3, 5)


def test_specexec_finds_the_likeliest_nodes_at_any_depth_in_batches():
    source = Scripted(SKEWED)
    assert branches(make("best_first", width=3, depth=6, max_rows=9), source) == set(BEST[:8])
    assert max(map(len, source.passes)) == 3


def test_dyspec_chooses_a_place_before_it_knows_its_token():
    """The sibling's place is worth 0.6, though its token turns out to be worth little."""
    assert branches(make("slots", max_rows=3), Scripted({1: 0.4, 2: 0.01})) == {"1", "2"}
    assert branches(make("slots", max_rows=3), Scripted({1: 0.6, 2: 0.39})) == {"1", "11"}


def test_rollouts_explore_a_second_choice_that_leads_far():
    source = Scripted(lambda n: {1: 0.5, 2: 0.4} if not n.depth else n.branch[0] == 2 and {3: 0.99})
    assert branches(make("rollouts", depth=4, max_rows=5), source) == {"2", "23", "233", "2333"}
    assert source.passes[1] == [(1,)]


def test_a_fixed_shape_ignores_the_chances():
    policy = make("fixed", width=3, depth=3, max_rows=7)
    assert branches(policy, Scripted(SKEWED)) == branches(
        policy, Scripted({1: 0.3, 2: 0.29, 3: 0.28})
    )
    assert ["".join(str(r + 1) for r in p) for p in best_shape([*SKEWED.values()], 4, 6)] == BEST[
        :4
    ]


def test_sequoia_fits_its_shape_to_acceptance_and_its_size_to_the_costs():
    def fitted(answers, costs):
        policy, source = make("fitted", width=3, depth=5, max_rows=8), Scripted(SKEWED)
        policy.ctx.costs = CostModel([1, 99], costs)
        for token in answers * (96 // len(answers)):
            policy.observe(draft(policy, source), [token])
        return branches(policy, source)

    assert "11111" in fitted([1], [1, 1])
    assert max(map(len, flat := fitted([1, 2, 3], [1, 1]))) == 2 and len(flat) == 7
    assert fitted([1, 2, 3], [1, 26]) == {"1", "2", "3"}


def test_swift_widens_where_it_is_unsure_and_stops_where_it_doubts():
    steps = [{1: 0.97, 2: 0.02}, {1: 0.6, 2: 0.3}, {1: 0.2, 2: 0.1}, {1: 0.99}]
    found = branches(make("confident", depth=4, threshold=0.3), Scripted(lambda n: steps[n.depth]))
    assert found == {"1", "11", "12", "111", "112"}


def test_ddd_looks_at_the_beam_only_at_its_set_depths():
    policy = make("beam_mass", width=1, depth=11, threshold=0.74)
    assert [depth(policy, Scripted({1: prob})) for prob in (0.5, 0.95, 0.99)] == [5, 7, 11]


@pytest.mark.parametrize("name", ["predicted_risk", "predicted_length"])
def test_a_length_is_learned_from_states_where_the_chances_say_nothing(name):
    policy, source = make(name, depth=8, threshold=0.7), Scripted({1: 0.6})
    assert depth(policy, source, 0) == depth(policy, source, 1) == 3
    for last in [0, 1] * 300:
        tree = draft(policy, source, last=last)
        policy.observe(tree, [1] * len(tree.rows) if last else [2])
    assert depth(policy, source, 0) == 1 and depth(policy, source, 1) == 8
    policy.erase()
    assert depth(policy, source, 1) == 3


def test_the_first_source_that_is_sure_drafts_alone():
    policy, last = make("first", width=1, depth=2, threshold=0.5), Scripted({2: 0.1})
    assert branches(policy, Scripted({1: 0.6}), last) == {"1", "11"} and not last.passes
    assert branches(policy, Scripted({1: 0.4}), last) == {"2", "22"}


def test_a_hierarchy_asks_no_further_once_its_set_is_full():
    stores = Scripted({1: 0.1}), Scripted({1: 0.9, 2: 0.05, 3: 0.01}), Scripted({4: 0.9})
    assert branches(make("hierarchy", width=2, depth=2), *stores) == {"1", "11", "2", "21"}
    assert not stores[2].passes


def test_rasd_keeps_only_retrieved_branches_that_the_drafter_would_start():
    texts = {(): {1: 0.5, 7: 0.5}, (1,): {8: 1.0}, (7,): {8: 1.0}, (1, 8): {9: 1.0}}
    found = branches(
        make("fused", depth=2), Scripted({1: 0.6}), Scripted(lambda n: texts.get(n.branch))
    )
    assert found == {"1", "11", "18", "189"}


def test_staging_gives_the_same_chain_in_fewer_passes_of_the_drafter():
    def passes(guess):
        drafter = Scripted({1: 0.9, 2: 0.1})
        found = branches(make("staged", width=2, depth=6), drafter, Scripted({guess: 0.9}))
        assert found == {"1" * n + last for n in range(6) for last in "12"}
        return len(drafter.passes)

    assert (passes(1), passes(2)) == (2, 6)


def test_ouroboros_lengthens_the_chain_with_several_phrases():
    found = branches(
        make("extended", width=2, depth=2), Scripted({1: 0.9}), Scripted({5: 0.5, 6: 0.4})
    )
    assert {text for text in found if len(text) == 6} == {"115555", "116555"}
