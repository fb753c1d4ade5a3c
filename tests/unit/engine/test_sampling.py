import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM

from serving.core.noise import gumbel, gumbels, noise_key
from serving.core.sampling_params import SamplingParams
from serving.sampling.host import logprobs, sample
from serving.sampling.verification import verify
from serving.spec_decode.proposer import Proposal, Proposer
from tests.support.engines import CheckedLLM, ask

PROMPT, TEMPERATURE, TOP_K, DRAWS = [5, 17, 30], 1.3, 3, 4000


class Stubborn(Proposer):
    """Always proposes the same two tokens."""

    name = "stubborn"

    def __init__(self, tokens):
        self.proposal = Proposal(dict(zip(tokens, (0.6, 0.3), strict=True)))

    def propose(self, nodes):
        return [self.proposal] * len(nodes)


@pytest.fixture(scope="module")
def truth(tiny):
    """The probability of each reply of four tokens, by transformers."""
    model = AutoModelForCausalLM.from_pretrained(tiny.folder, dtype=torch.float32)
    probs = {(): 1.0}
    for _ in range(4):
        with torch.no_grad():
            logits = model(torch.tensor([PROMPT + list(reply) for reply in probs])).logits[:, -1]
        top = (logits.double() / TEMPERATURE).topk(TOP_K)
        probs = {
            (*reply, token): prob * p
            for (reply, prob), ids, ps in zip(
                probs.items(), top.indices, top.values.softmax(1), strict=True
            )
            for token, p in zip(ids.tolist(), ps.tolist(), strict=True)
        }
    return probs


def p_value(tiny, truth):
    llm = CheckedLLM(tiny, backend="portable")  # float32, or a near tie could change the top k
    llm.use(Stubborn(max(truth, key=truth.get)[1:3]))
    requests = [ask(PROMPT, 4, temperature=TEMPERATURE, top_k=TOP_K, seed=s) for s in range(DRAWS)]
    replies, counts = llm.counted(*requests)
    assert counts["accepted"] > DRAWS / 10
    drawn = [tuple(reply.tokens) for reply in replies]
    assert set(drawn) <= set(truth)
    expected = np.array(list(truth.values())) * DRAWS
    return stats.chisquare([drawn.count(reply) for reply in truth], expected).pvalue


def test_speculative_sampling_follows_the_target(tiny, truth):
    assert p_value(tiny, truth) > 0.001


def test_that_test_fails_on_a_verifier_that_favours_drafts(tiny, truth, monkeypatch):
    def lenient(tree, sampled):
        for row, scores in enumerate(sampled.logits):
            for token in scores.argsort()[-TOP_K:]:
                scores[token] += 0.7 * (tree.child_row(row, token) is not None)
        return verify(tree, sampled)

    monkeypatch.setattr("serving.engine.engine.verify", lenient)
    assert p_value(tiny, truth) < 1e-6


@pytest.mark.parametrize(
    ("option", "weights"),
    [
        ({}, [1, 2, 3, 4]),
        ({"temperature": 0.5}, [1, 4, 9, 16]),
        ({"top_k": 3}, [0, 2, 3, 4]),
        ({"top_p": 0.65}, [0, 0, 3, 4]),
        ({"min_p": 0.4}, [0, 2, 3, 4]),
    ],
)
def test_truncation_and_temperature(option, weights):
    logits, settings = np.log([0.1, 0.2, 0.3, 0.4]), {"temperature": 1, **option}
    drawn = [
        sample(logits, SamplingParams(seed=i // 8, **settings), [0] * (i % 8), 0)
        for i in range(6000)
    ]
    counts, weights = np.bincount(drawn, minlength=4), np.array(weights)
    assert not counts[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * 6000
    assert stats.chisquare(counts[weights > 0], expected).pvalue > 0.001


@pytest.mark.parametrize("temperature", [0.3, 1, 2])
def test_skipping_hopeless_tokens_changes_no_draw(temperature):
    logits = np.full(
        20_000, -10.5 * temperature, np.float32
    )  # together, a third of the probability
    logits[7] = 0
    drawn = [
        sample(logits, SamplingParams(temperature=temperature, seed=s), [], 0) for s in range(200)
    ]
    noise = (gumbels(noise_key(seed, 0), np.arange(len(logits))) for seed in range(200))
    assert drawn == [(logits / np.float64(temperature) + row).argmax() for row in noise]
    assert 40 < len(set(drawn)) < 120


def test_ties_go_to_the_lowest_id():
    assert sample(np.array([0.0, 2.0, 2.0]), SamplingParams(), [], 0) == 1


def test_logits_that_are_not_finite_are_an_error_not_a_token():
    with pytest.raises(FloatingPointError):
        sample(np.array([0.0, np.nan]), SamplingParams(), [], 0)


def test_drafters_see_the_noise_that_the_sampler_uses():
    key = noise_key(-5, 17)
    assert gumbels(key, np.arange(500)) == pytest.approx([gumbel(key, i) for i in range(500)])


def test_logprobs():
    found = logprobs(np.log([1.0, 5.0, 4.0]), 0, 2)
    assert np.exp(found.chosen) == pytest.approx(0.1)
    assert [(i, round(np.exp(value), 6)) for i, value in found.top] == [(1, 0.5), (2, 0.4)]
