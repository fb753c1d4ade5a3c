"""The verifiers that keep the text's distribution, but not a seed's text."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

from conf.errors import UserError
from conf.schema import DraftConfig
from serving.spec_decode.baselines.rejection_sampling import SCHEMES
from tests.support.engines import CheckedLLM, ask
from tests.unit.baselines.scripted import ScriptedProposer, make_policy

P = np.array([0.1, 0.2, 0.3, 0.4])
Q = np.array([0.4, 0.3, 0.2, 0.1])
TRIALS = 4000


def run_trials(verifier, count, forced_draws=None):
    """Return how often each token came out, and the share of trials that accepted a draw."""
    policy = make_policy("sampled", verifier=verifier)
    rng = policy._rng = np.random.default_rng(1)
    histogram = np.zeros(len(P))
    accepted = 0
    for _ in range(TRIALS):
        drawn = forced_draws or policy.draw(dict(enumerate(Q)), 1, count).tokens
        token = SCHEMES[verifier](P, Q, drawn, rng)
        histogram[token] += 1
        if token in drawn:
            accepted += 1
    return histogram, accepted / TRIALS


@pytest.mark.parametrize(
    ("verifier", "count", "expected_acceptance"),
    [
        ("rejection", 1, 3 / 5),
        ("rejection", 2, 18 / 25),
        ("distinct", 2, 107 / 140),
        ("kseq", 2, 3 / 4),
    ],
)
def test_a_scheme_gives_the_targets_distribution_and_its_known_acceptance(
    verifier, count, expected_acceptance
):
    histogram, acceptance = run_trials(verifier, count)
    assert stats.chisquare(histogram, P * TRIALS).pvalue > 0.001
    assert acceptance == pytest.approx(expected_acceptance, abs=0.02)


def test_a_token_that_was_not_drawn_from_its_distribution_is_caught():
    histogram, _ = run_trials("rejection", 1, forced_draws=[0])
    assert histogram / TRIALS == pytest.approx([1 / 4, 0, 3 / 16, 9 / 16], abs=0.03)


def sampled_requests():
    bias = dict.fromkeys([1, 2, 3], 30.0)
    return [ask([5], 4, temperature=1.5, seed=seed, logit_bias=bias) for seed in range(500)]


def count_pairs(replies):
    """Count each pair of second and third tokens, which are the ones that get drafted."""
    return Counter(tuple(reply.tokens[1:3]) for reply in replies)


@pytest.fixture(scope="module")
def plain_pairs(tiny):
    llm = CheckedLLM(tiny, draft=DraftConfig(sources=()))
    return count_pairs(llm.run(*sampled_requests()))


@pytest.mark.long
@pytest.mark.parametrize("verifier", SCHEMES)
def test_the_engine_keeps_the_joint_distribution(tiny, plain_pairs, verifier):
    draft = DraftConfig(policy="sampled", verifier=verifier, tune=False, width=2, depth=2)
    llm = CheckedLLM(tiny, draft=draft)
    llm.use(ScriptedProposer({1: 0.7, 2: 0.2, 3: 0.05}))
    replies, counts = llm.counted(*sampled_requests())
    pairs = count_pairs(replies)
    table = [[pairs[pair], plain_pairs[pair]] for pair in pairs | plain_pairs]
    assert counts["accepted"] > 200
    assert stats.chi2_contingency(table).pvalue > 1e-4


def test_the_tuner_may_not_prune_sampled_trees():
    with pytest.raises(UserError, match=r"needs draws.*draft\.tune=false"):
        DraftConfig(policy="sampled", verifier="kseq")
