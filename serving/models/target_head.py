"""The target's frozen ends: its embedding, and the output layer that turns features into labels."""

import copy

from torch import Tensor

from serving.models.loader.checkpoint import Checkpoint
from serving.ops.base import RMSNorm

TOP = 16


class TargetHead:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.spec = spec = checkpoint.spec
        self.embedding = checkpoint.tensor("model.embed_tokens.weight")
        self.output = self.embedding if spec.tied else checkpoint.tensor(spec.output_name)
        self.norm = RMSNorm(checkpoint.tensor("model.norm.weight").float(), spec.eps)

    def to(self, device: str) -> "TargetHead":
        there = copy.copy(self)
        there.embedding = self.embedding.to(device)
        there.output = there.embedding if self.spec.tied else self.output.to(device)
        there.norm = RMSNorm(self.norm.weight.to(device), self.norm.eps)
        return there

    def top_tokens(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The likeliest next ids for each row, and their chances over the whole vocabulary."""
        states = self.norm(features[:, -self.spec.hidden_size :].to(self.output.device).float())
        logits = states.new_empty(len(states), len(self.output))
        for rows, part in zip(self.output.split(2048), logits.split(2048, 1), strict=True):
            part.copy_(states @ rows.float().T)
        probs, ids = logits.softmax(1).topk(min(TOP, logits.shape[1]))
        return ids.int().cpu(), probs.cpu()
