"""Distillation losses, against only the target's top tokens.

A distribution here is a row of *buckets*: one for each top token, and one more for all other
tokens. Renormalising the drafter on the top tokens instead would leave its other probabilities
unconstrained.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from conf.schema import LossName

MIN_PROB = 1e-6
ABSENT_LOGPROB = -50  # on both sides, of a top token that the drafter's vocabulary lacks


def _forward_kl(p: Tensor, q: Tensor) -> Tensor:
    return (p.exp() * (p - q)).sum(1)


def _reverse_kl(p: Tensor, q: Tensor) -> Tensor:
    return _forward_kl(q, p)


def _jsd(p: Tensor, q: Tensor) -> Tensor:
    mixture = torch.logaddexp(p, q) - torch.tensor(2.0).log()
    return (_forward_kl(p, mixture) + _forward_kl(q, mixture)) / 2


def _tvd_plus_plus(p: Tensor, q: Tensor) -> Tensor:
    """The total variation's policy gradient, with its reward standardised over the batch."""
    reward = (p > q).float()
    return -(q.exp() * (reward - reward.mean()) / (reward.std() + 0.01)).sum(1)


def _acceptance(p: Tensor, q: Tensor) -> Tensor:
    """The negative log of the probability that speculative sampling accepts the draft."""
    return -torch.minimum(p, q).logsumexp(1)


# Each takes the log-probabilities of the target's buckets (p) and of the drafter's (q).
LOSSES: dict[LossName, Callable[[Tensor, Tensor], Tensor]] = {
    "forward_kl": _forward_kl,
    "reverse_kl": _reverse_kl,
    "jsd": _jsd,
    "tvd++": _tvd_plus_plus,
    "acceptance": _acceptance,
}


def sharpen(probs: Tensor, power: float) -> Tensor:
    """Turn the target's top probabilities into buckets, at temperature 1 / power.

    The other tokens are taken to be as likely as the last top token, which is exact at power 1.
    """
    gains = (probs / probs[:, :1]) ** (power - 1)
    rest = (1 - probs.sum(1, keepdim=True)).clamp_min(0)
    buckets = torch.cat([probs * gains, rest * gains[:, -1:]], 1)
    return buckets / buckets.sum(1, keepdim=True)


def divergence(name: LossName, logits: Tensor, draft_ids: Tensor, buckets: Tensor) -> Tensor:
    """Return the loss at each position, of the drafter's logits against the target's buckets.

    `draft_ids` are the target's top tokens in the drafter's vocabulary. One that it lacks is -1
    and drops out, as there is nothing to learn from it.
    """
    absent = draft_ids < 0
    logprobs = logits.float().log_softmax(1)
    top = logprobs.gather(1, draft_ids.clamp_min(0)).masked_fill(absent, ABSENT_LOGPROB)
    rest = (1 - top.exp().sum(1, keepdim=True)).clamp_min(MIN_PROB).log()
    target = buckets.clamp_min(MIN_PROB).log()
    target[:, :-1].masked_fill_(absent, ABSENT_LOGPROB)
    return LOSSES[name](target, torch.cat([top, rest], 1))
