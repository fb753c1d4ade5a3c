"""The verifiers that keep the distribution and not the seeded text."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

from conf.errors import UserError
from conf.schema import DraftConfig
from serving.spec_decode.baselines.rejection_sampling import SCHEMES
from tests.support.engines import CheckedLLM, ask
from tests.unit.baselines.test_policies import Scripted, make

P, Q, TRIALS = np.array([0.1, 0.2, 0.3, 0.4]), np.array([0.4, 0.3, 0.2, 0.1]), 4000


def trials(verifier, count, draw=None):
    policy, random = make("sampled", verifier=verifier), np.random.default_rng(1)
    policy._random, tokens, hits = random, Counter(), 0
    for _ in range(TRIALS):
        drawn = draw or policy.draw(dict(enumerate(Q)), 1, count).tokens
        tokens[token := SCHEMES[verifier](P, Q, drawn, random)] += 1
        hits += token in drawn
    return [tokens[token] for token in range(4)], hits


@pytest.mark.parametrize(
    ("verifier", "count", "accepted"),
    [
        ("rejection", 1, 3 / 5),
        ("rejection", 2, 18 / 25),
        ("distinct", 2, 107 / 140),
        ("kseq", 2, 3 / 4),
    ],
)
def test_a_scheme_gives_the_targets_distribution_and_its_known_acceptance(
    verifier, count, accepted
):
    tokens, hits = trials(verifier, count)
    assert stats.chisquare(tokens, P * TRIALS).pvalue > 0.001
    assert hits / TRIALS == pytest.approx(accepted, abs=0.02)


def test_a_token_that_was_not_drawn_from_its_distribution_is_caught():
    tokens, _ = trials("rejection", 1, draw=[0])
    assert np.array(tokens) / TRIALS == pytest.approx([1 / 4, 0, 3 / 16, 9 / 16], abs=0.03)


@pytest.mark.parametrize("verifier", SCHEMES)
def test_the_engine_keeps_the_joint_distribution(tiny, verifier):
    draft = DraftConfig(policy="sampled", verifier=verifier, tune=False, width=2, depth=2)
    llm, bias = CheckedLLM(tiny, draft=draft), dict.fromkeys([1, 2, 3], 30.0)
    llm.use(Scripted({1: 0.7, 2: 0.2, 3: 0.05}))
    asked = [ask([5], 4, temperature=1.5, seed=seed, logit_bias=bias) for seed in range(500)]
    found, counts = llm.counted(*asked)
    llm.use()
    samples = [Counter(tuple(r.tokens[1:3]) for r in side) for side in (found, llm.run(*asked))]
    table = [[sample[pair] for pair in samples[0] | samples[1]] for sample in samples]
    assert counts["accepted"] > 200 and stats.chi2_contingency(table).pvalue > 1e-4


def test_draws_may_not_be_cut():
    with pytest.raises(UserError, match="nothing cuts"):
        DraftConfig(policy="sampled", verifier="kseq")
