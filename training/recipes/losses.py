"""Distillation losses, against only the teacher's top tokens.

Both sides get one more bucket for all other tokens. Renormalising the drafter on the top tokens
instead would leave its chances elsewhere unconstrained.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from conf.schema import LossName

TINY = 1e-6


def _kl(a: Tensor, b: Tensor) -> Tensor:
    return (a.exp() * (a - b)).sum(1)


def _jsd(p: Tensor, q: Tensor) -> Tensor:
    middle = torch.logaddexp(p, q) - torch.tensor(2.0).log()
    return (_kl(p, middle) + _kl(q, middle)) / 2


def _tvd_plus_plus(p: Tensor, q: Tensor) -> Tensor:
    """The total variation's policy gradient, with its reward standardised over the batch."""
    reward = (p > q).float()
    return -(q.exp() * (reward - reward.mean()) / (reward.std() + 0.01)).sum(1)


# Each takes the logarithms of the teacher's buckets and of the drafter's.
LOSSES: dict[LossName, Callable[[Tensor, Tensor], Tensor]] = {
    "forward_kl": _kl,
    "reverse_kl": lambda p, q: _kl(q, p),
    "jsd": _jsd,
    "tvd++": _tvd_plus_plus,
    "acceptance": lambda p, q: -torch.minimum(p, q).logsumexp(1),
}


def sharpen(probs: Tensor, power: float) -> Tensor:
    """The teacher's buckets at temperature 1 / power. The rest counts as tokens no likelier than
    the last of the top, which is exact at power 1."""
    gains = (probs / probs[:, :1]) ** (power - 1)
    rest = (1 - probs.sum(1, keepdim=True)).clamp_min(0)
    buckets = torch.cat([probs * gains, rest * gains[:, -1:]], 1)
    return buckets / buckets.sum(1, keepdim=True)


def divergence(name: LossName, logits: Tensor, outputs: Tensor, buckets: Tensor) -> Tensor:
    """For each row. `outputs` are the drafter's for the teacher's top tokens. One that it lacks is
    -1 and drops out: there is nothing to learn from it."""
    present, logs = outputs >= 0, logits.float().log_softmax(1)
    top = logs.gather(1, outputs.clamp_min(0)).masked_fill(~present, -50)
    rest = (1 - top.exp().sum(1, keepdim=True)).clamp_min(TINY).log()
    teacher = buckets.clamp_min(TINY).log()
    teacher[:, :-1].masked_fill_(~present, -50)
    return LOSSES[name](teacher, torch.cat([top, rest], 1))
