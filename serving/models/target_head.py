"""The target's embedding and output layer alone, which is all that training needs of it."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from serving.layers.norm import LayerNorm
from serving.models.loader.checkpoint import Checkpoint
from serving.ops.quant.matrix import QuantisedMatrix

OUTPUT_BIAS = "lm_head.bias"  # only in families that the engine lacks
LABEL_TOKENS = 16  # of the target's likeliest, in a distillation label
VOCABULARY_CHUNK = 2048  # rows of the output layer that are converted to float32 at a time


@dataclass(frozen=True)
class QuantisedRows:
    """Indexes like a tensor, and dequantises only the rows that are asked for."""

    matrix: QuantisedMatrix

    @property
    def device(self) -> torch.device:
        return self.matrix.codes.device

    def __len__(self) -> int:
        return len(self.matrix)

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        return self.matrix.rows(rows).float()

    def to(self, device: str) -> "QuantisedRows":
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device)

        matrix = self.matrix
        moved = replace(
            matrix,
            codes=move(matrix.codes),
            scale=matrix.scale.map(move),
            offset=matrix.offset.map(move) if matrix.offset else None,
            order=None if matrix.order is None else move(matrix.order),
        )
        return QuantisedRows(moved)


def _load_rows(checkpoint: Checkpoint, module: str) -> Tensor | QuantisedRows:
    matrix = checkpoint.matrix(f"{module}.weight")
    return QuantisedRows(matrix) if isinstance(matrix, QuantisedMatrix) else matrix


class TargetHead:
    """Turns stored features into distillation labels, without running the target's layers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.spec = spec = checkpoint.spec
        self.embedding = _load_rows(checkpoint, spec.embedding_module)
        self.output = self.embedding
        if not spec.tied:
            self.output = _load_rows(checkpoint, spec.output_module)
        self.norm = spec.read_final_norm(checkpoint)
        self._bias = checkpoint.tensor(OUTPUT_BIAS).float() if OUTPUT_BIAS in checkpoint else None

    def to(self, device: str) -> "TargetHead":
        moved = copy.copy(self)
        moved.embedding = self.embedding.to(device)
        moved.output = moved.embedding if self.spec.tied else self.output.to(device)
        moved.norm = replace(self.norm, weight=self.norm.weight.to(device))
        if isinstance(moved.norm, LayerNorm):
            moved.norm = replace(moved.norm, bias=moved.norm.bias.to(device))
        return moved

    def logits(self, features: Tensor) -> Tensor:
        states = self.norm(self.spec.last_hidden_state(features).to(self.output.device).float())
        logits = states.new_empty(len(states), len(self.output))
        for start in range(0, len(self.output), VOCABULARY_CHUNK):
            chunk = slice(start, start + VOCABULARY_CHUNK)
            logits[:, chunk] = states @ self.output[chunk].float().T
        if self._bias is not None:
            logits += self._bias.to(logits.device)
        if cap := self.spec.logit_cap:
            logits = cap * (logits / cap).tanh()
        return logits

    def top_tokens(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's likeliest next tokens, with their probabilities in the softmax."""
        logits = self.logits(features)
        probs, tokens = logits.softmax(1).topk(min(LABEL_TOKENS, logits.shape[1]))
        return tokens.int().cpu(), probs.cpu()
