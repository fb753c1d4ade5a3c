"""Forward passes that leave out some of the target. Run each on every rank, by `executor.call`.

Sublayer 2i is layer i's attention, and 2i + 1 is its MLP.
"""

from collections.abc import Container

import torch
from torch import Tensor

from serving.core.batch import ForwardBatch
from serving.models.causal_lm import CausalLM
from serving.ops.base import KeyValueCache


def forward_skipping(
    target: CausalLM, cache: KeyValueCache, batch: ForwardBatch, skipped: Container[int]
) -> tuple[Tensor, Tensor]:
    """Run a pass without some sublayers. Return every row's logits and last hidden state."""
    x = target.input_states(batch)
    metadata = cache.build_metadata(batch.segments)
    for index, layer in enumerate(target.layers):
        if 2 * index not in skipped:
            x = layer.attention(x, cache, metadata, residual=x)
        if 2 * index + 1 not in skipped:
            x = layer.mlp(x)
    return target.lm_head(x), x


def early_exit_tokens(target: CausalLM, cache: KeyValueCache, batch: ForwardBatch) -> Tensor:
    """Return, as [layer, row], the likeliest token if the model were to end after that layer."""
    x = target.input_states(batch)
    metadata = cache.build_metadata(batch.segments)
    tokens = []
    for layer in target.layers:
        x = layer(x, cache, metadata)
        tokens.append(target.lm_head(x).argmax(1))
    return torch.stack(tokens)


def plan_skipped_layers(target: CausalLM, cache: KeyValueCache, batch: ForwardBatch) -> list[int]:
    """Choose the layers whose loss changes a token's last state least (CLaSp's dynamic programme).

    The batch is copies of that token, as siblings: one more than the layers to skip. Row 0 is kept
    exact, and row j is the state nearest to it with j layers skipped so far.
    """
    count = len(batch.tokens) - 1
    x = target.input_states(batch)
    metadata = cache.build_metadata(batch.segments)
    skipped: list[list[int]] = [[] for _ in batch.tokens]  # for each row
    for index, layer in enumerate(target.layers):
        output = layer(x, cache, metadata)
        exact = output[:1]
        similarity_if_run = torch.cosine_similarity(output, exact).tolist()
        similarity_if_skipped = torch.cosine_similarity(x, exact).tolist()
        for j in range(min(index + 1, count), 0, -1):
            must_skip = j == index + 1
            if must_skip or similarity_if_skipped[j - 1] > similarity_if_run[j]:
                output[j] = x[j - 1]
                skipped[j] = [*skipped[j - 1], index]
        x = output
    return skipped[count]
