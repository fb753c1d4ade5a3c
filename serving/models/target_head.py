"""The target's embedding and output layer alone, which is all that training needs of it."""

import copy

from torch import Tensor

from serving.models.loader.checkpoint import Checkpoint
from serving.ops.base import RMSNorm

LABEL_TOKENS = 16  # of the target's likeliest, in a distillation label
VOCABULARY_CHUNK = 2048  # rows of the output layer that are converted to float32 at a time


class TargetHead:
    """Turns stored features into distillation labels, without running the target's layers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.spec = spec = checkpoint.spec
        self.embedding = checkpoint.tensor(f"{spec.embedding_module}.weight")
        self.output = self.embedding
        if not spec.tied:
            self.output = checkpoint.tensor(f"{spec.output_module}.weight")
        self.norm = RMSNorm(checkpoint.tensor(f"{spec.final_norm_module}.weight").float(), spec.eps)

    def to(self, device: str) -> "TargetHead":
        moved = copy.copy(self)
        moved.embedding = self.embedding.to(device)
        moved.output = moved.embedding if self.spec.tied else self.output.to(device)
        moved.norm = RMSNorm(self.norm.weight.to(device), self.norm.eps)
        return moved

    def top_tokens(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's likeliest next tokens, with their probabilities in the softmax."""
        states = self.norm(self.spec.last_hidden_state(features).to(self.output.device).float())
        logits = states.new_empty(len(states), len(self.output))
        for start in range(0, len(self.output), VOCABULARY_CHUNK):
            chunk = slice(start, start + VOCABULARY_CHUNK)
            logits[:, chunk] = states @ self.output[chunk].float().T
        probs, tokens = logits.softmax(1).topk(min(LABEL_TOKENS, logits.shape[1]))
        return tokens.int().cpu(), probs.cpu()
