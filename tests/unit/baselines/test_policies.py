"""Each policy's own mechanism, on proposers whose probabilities are scripted."""

import itertools
import math

import pytest

from serving.core.tree import Tree
from serving.spec_decode.baselines.policies.static_trees import best_shape
from serving.spec_decode.cost_model import CostModel
from tests.support.engines import ask, sequence_of
from tests.unit.baselines.scripted import ScriptedProposer, make_policy

SKEWED = {1: 0.7, 2: 0.2, 3: 0.06}


def draft(policy, *proposers, last_token=0):
    tree = Tree(sequence_of(ask([9, last_token], 99)))
    tree.keep(policy.grow([tree], proposers, policy.config.max_rows, 0)[tree])
    return tree


def spell(branch):
    return "".join(map(str, branch))


def branches(policy, *proposers):
    return {spell(node.branch) for node in draft(policy, *proposers).rows[1:]}


def depth(policy, proposer, last_token=0):
    return max(node.depth for node in draft(policy, proposer, last_token=last_token).rows)


def likeliest_branches(count):
    """Find the likeliest branches under SKEWED, by trying all of up to six tokens."""
    every = [branch for n in range(1, 7) for branch in itertools.product(SKEWED, repeat=n)]
    every.sort(key=lambda branch: -math.prod(SKEWED[token] for token in branch))
    return [spell(branch) for branch in every[:count]]


def test_eagle2_expands_the_likeliest_of_each_level_and_reranks_them_all():
    policy = make_policy("levels", width=2, depth=3, max_rows=5)
    proposer = ScriptedProposer(SKEWED)
    assert branches(policy, proposer) == {"1", "11", "111", "2"}
    assert [len(nodes) for nodes in proposer.passes] == [1, 2, 2]


def test_beam_search_keeps_only_the_sequences_that_survive():
    by_depth = [{1: 0.5, 2: 0.4}, {3: 0.5, 4: 0.45}]
    proposer = ScriptedProposer(lambda node: by_depth[node.depth])
    assert branches(make_policy("beam", width=2, depth=2), proposer) == {"1", "13", "14"}


@pytest.mark.parametrize(("threshold", "passes"), [(0.2, 3), (0.05, 5)])
def test_opt_tree_stops_when_a_level_gains_too_little(threshold, passes):
    proposer = ScriptedProposer({1: 0.5})
    draft(make_policy("gainful", width=1, depth=9, threshold=threshold), proposer)
    assert len(proposer.passes) == passes


def test_specexec_finds_the_likeliest_nodes_at_any_depth_in_batches():
    policy = make_policy("best_first", width=3, depth=6, max_rows=9)
    proposer = ScriptedProposer(SKEWED)
    assert branches(policy, proposer) == set(likeliest_branches(8))
    assert max(map(len, proposer.passes)) == 3


def test_dyspec_chooses_a_place_before_it_knows_its_token():
    """The first sibling's place is worth 0.6, though its token turns out to be worth little."""
    policy = make_policy("slots", max_rows=3)
    assert branches(policy, ScriptedProposer({1: 0.4, 2: 0.01})) == {"1", "2"}
    assert branches(policy, ScriptedProposer({1: 0.6, 2: 0.39})) == {"1", "11"}


def test_aded_explores_a_second_choice_that_leads_far():
    def probs(node):
        if node.depth == 0:
            return {1: 0.5, 2: 0.4}
        return {3: 0.99} if node.branch[0] == 2 else None

    policy = make_policy("rollouts", depth=4, max_rows=5)
    proposer = ScriptedProposer(probs)
    assert branches(policy, proposer) == {"2", "23", "233", "2333"}
    assert proposer.passes[1] == [(1,)]


def test_a_static_tree_ignores_the_probabilities():
    policy = make_policy("fixed", width=3, depth=3, max_rows=7)
    nearly_even = ScriptedProposer({1: 0.3, 2: 0.29, 3: 0.28})
    assert branches(policy, ScriptedProposer(SKEWED)) == branches(policy, nearly_even)


def test_the_best_shape_is_the_likeliest_places():
    shape = best_shape(list(SKEWED.values()), size=4, depth=6)
    assert [spell(rank + 1 for rank in path) for path in shape] == likeliest_branches(4)


def test_sequoia_fits_its_shape_to_acceptance_and_its_size_to_the_costs():
    def fitted(emitted, seconds):
        costs = CostModel([1, 99], seconds)
        policy = make_policy("fitted", costs, width=3, depth=5, max_rows=8)
        proposer = ScriptedProposer(SKEWED)
        for token in itertools.islice(itertools.cycle(emitted), 96):
            policy.observe(draft(policy, proposer), [token])
        return branches(policy, proposer)

    assert "11111" in fitted([1], seconds=[1, 1])
    shallow = fitted([1, 2, 3], seconds=[1, 1])
    assert max(map(len, shallow)) == 2
    assert len(shallow) == 7
    assert fitted([1, 2, 3], seconds=[1, 26]) == {"1", "2", "3"}


def test_swift_widens_as_its_confidence_falls_and_then_stops():
    by_depth = [{1: 0.97, 2: 0.02}, {1: 0.6, 2: 0.3}, {1: 0.2, 2: 0.1}, {1: 0.99}]
    policy = make_policy("confident", depth=4, threshold=0.3)
    proposer = ScriptedProposer(lambda node: by_depth[node.depth])
    assert branches(policy, proposer) == {"1", "11", "12", "111", "112"}


def test_ddd_looks_at_the_beam_only_at_its_set_depths():
    policy = make_policy("beam_mass", width=1, depth=11, threshold=0.74)
    assert [depth(policy, ScriptedProposer({1: prob})) for prob in (0.5, 0.95, 0.99)] == [5, 7, 11]


@pytest.mark.parametrize("name", ["predicted_risk", "predicted_length"])
def test_a_length_is_learned_from_states_where_the_probabilities_say_nothing(name):
    policy = make_policy(name, depth=8, threshold=0.7)
    proposer = ScriptedProposer({1: 0.6})

    def depths():
        return [depth(policy, proposer, last_token) for last_token in (0, 1)]

    assert depths() == [3, 3]
    for _ in range(300):
        rejected = draft(policy, proposer, last_token=0)
        policy.observe(rejected, [2])
        accepted = draft(policy, proposer, last_token=1)
        policy.observe(accepted, [1] * len(accepted.rows))
    assert depths() == [1, 8]
    policy.erase()
    assert depths() == [3, 3]


def test_the_first_confident_proposer_drafts_alone():
    policy = make_policy("first", width=1, depth=2, threshold=0.5)
    fallback = ScriptedProposer({2: 0.1})
    assert branches(policy, ScriptedProposer({1: 0.6}), fallback) == {"1", "11"}
    assert not fallback.passes
    assert branches(policy, ScriptedProposer({1: 0.4}), fallback) == {"2", "22"}


def test_hierarchy_drafting_asks_no_further_once_its_set_is_full():
    first = ScriptedProposer({1: 0.1})
    second = ScriptedProposer({1: 0.9, 2: 0.05, 3: 0.01})
    third = ScriptedProposer({4: 0.9})
    policy = make_policy("hierarchy", width=2, depth=2)
    assert branches(policy, first, second, third) == {"1", "11", "2", "21"}
    assert not third.passes


def test_rasd_keeps_only_retrieved_branches_that_the_drafter_would_start():
    retrieved = {(): {1: 0.5, 7: 0.5}, (1,): {8: 1.0}, (7,): {8: 1.0}, (1, 8): {9: 1.0}}
    drafter = ScriptedProposer({1: 0.6})
    retriever = ScriptedProposer(lambda node: retrieved.get(node.branch))
    assert branches(make_policy("fused", depth=2), drafter, retriever) == {"1", "11", "18", "189"}


@pytest.mark.parametrize(("guess", "passes"), [(1, 2), (2, 6)])
def test_staging_gives_the_same_chain_in_fewer_passes_if_it_guesses_right(guess, passes):
    policy = make_policy("staged", width=2, depth=6)
    drafter = ScriptedProposer({1: 0.9, 2: 0.1})
    drafted = branches(policy, drafter, ScriptedProposer({guess: 0.9}))
    assert drafted == {"1" * length + last for length in range(6) for last in "12"}
    assert len(drafter.passes) == passes


def test_ouroboros_extends_the_chain_with_several_phrases():
    policy = make_policy("extended", width=2, depth=2)
    drafted = branches(policy, ScriptedProposer({1: 0.9}), ScriptedProposer({5: 0.5, 6: 0.4}))
    assert {branch for branch in drafted if len(branch) == 6} == {"115555", "116555"}
