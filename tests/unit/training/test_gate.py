"""The gate's choice by speed, on scripted drafters."""

import random

import numpy as np
import pytest
import torch

from conf.schema import DraftConfig, GateConfig
from datastore.records import Trace
from serving.spec_decode.cost_model import CostModel
from training.data.example import Example, no_features
from training.data.index_hits import IndexReplay
from training.evaluation import chain_ranks, no_drafter
from training.release.gate import Contender, run_gate
from training.release.speed_model import StepCosts

SIZE = 200
INDEX_HITS = np.random.default_rng(0).random(SIZE) < 0.4


def contender(hits, cost, staged=False):
    costs = StepCosts(CostModel([1, 8, 48], [1, 1.2, 5]), cost, staged)
    if hits is None:
        return Contender(no_drafter, costs)
    return Contender(
        lambda example, depth: chain_ranks([int(not hit) for hit in hits], depth), costs
    )


def gate(candidate, parent, champion=None, index_hits=INDEX_HITS):
    traces = [Trace(str(i), "default", i, [0] * (SIZE + 2), 1, 0, 0) for i in range(8)]
    hits = torch.from_numpy(index_hits)
    examples = [
        Example(t, torch.tensor(t.tokens), no_features(t), 0, index_hits=hits) for t in traces
    ]
    return run_gate(candidate, parent, examples, GateConfig(), champion)


def random_hits(rate):
    return np.random.default_rng(1).random(SIZE) < rate


@pytest.mark.parametrize(("cost", "promoted"), [(0.1, True), (0.6, False)])
def test_a_kind_that_is_accepted_more_wins_only_if_it_is_faster(cost, promoted):
    result = gate(
        contender(random_hits(0.8), cost), contender(None, cost), contender(random_hits(0.4), 0.02)
    )
    assert result.acceptance.passed
    assert result.promotes == promoted


def test_hits_count_only_where_the_indexes_miss():
    copies, complements = (
        contender(INDEX_HITS, 0.05),
        contender(~INDEX_HITS & random_hits(0.4), 0.05),
    )
    result = gate(complements, copies)
    assert result.acceptance.candidate < result.acceptance.other
    assert result.promotes
    assert not gate(copies, complements).promotes


def test_a_drafter_that_costs_more_than_it_gains_scores_as_the_indexes_alone():
    speed = gate(contender(random_hits(0.5), 2), contender(None, 2)).speed
    assert speed.candidate == speed.other > 1


def test_a_costly_drafter_is_charged_only_where_the_indexes_are_unsure():
    long_copies = np.arange(SIZE) % 50 < 40
    always_right = contender(np.ones(SIZE, bool), 0.5)
    speed = gate(always_right, contender(None, 0.5), index_hits=long_copies).speed
    assert speed.candidate > 1.05 * speed.other


def test_a_staged_drafter_is_not_charged_again_along_the_indexes_hits():
    hits, index_hits = random_hits(0.85), np.arange(SIZE) % 3 > 0
    staged, by_depth = contender(hits, 0.2, staged=True), contender(hits, 0.2)
    speed = gate(staged, by_depth, index_hits=index_hits).speed
    assert speed.candidate > 1.1 * speed.other


def test_a_reply_is_looked_up_only_in_its_tenants_earlier_replies():
    indexes = IndexReplay(DraftConfig(), retention=1e9)
    tokens = random.Random(0).sample(range(999), 60)
    trace, other = (Trace("a", tenant, 0, tokens, 20, 0, 0, finished=5.0) for tenant in "ab")
    assert indexes.hits(trace).tolist() == [False] * 39
    indexes.add(trace)
    assert indexes.hits(trace).all()
    assert not indexes.hits(other).any()
    indexes.expire(6.0)
    assert not indexes.hits(trace).any()
