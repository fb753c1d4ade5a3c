"""Looks tokens up in a matrix on the device, and dequantises only their rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serving.ops.cuda.layers.weights import BLOCK_K, DeviceMatrix, load_tile

BLOCK_TOKENS = 16


@triton.jit(do_not_specialize=["count"])
def lookup_kernel(
    tokens: tl.tensor,
    buffers: tl.tuple,
    order: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    SIZE: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Write one tile of the tokens' embeddings."""
    index = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)[:, None]
    is_token = index < count
    rows = tl.load(tokens + index, is_token, 0).to(tl.int64)
    start = tl.program_id(1) * BLOCK_K
    tile = load_tile(buffers, rows, is_token, start, LAYOUT, BLOCK_K)
    k = start + tl.arange(0, BLOCK_K)[None, :]
    is_column = k < LAYOUT.columns
    if order is not None:
        k = tl.load(order + k, is_column, -1)
        is_column = k >= 0
    tl.store(out + index * SIZE + k, tile, is_token & is_column)


def look_up(table: DeviceMatrix, tokens: Tensor) -> Tensor:
    """Return the float32 embeddings of the tokens."""
    if not table.is_quantised:
        return table.buffers.weights.index_select(0, tokens).float()
    out = tokens.new_empty((len(tokens), table.inputs), dtype=torch.float32)
    if len(tokens):
        grid = triton.cdiv(len(tokens), BLOCK_TOKENS), triton.cdiv(table.layout.columns, BLOCK_K)
        lookup_kernel[grid](
            tokens.contiguous(),
            table.buffers,
            table.order,
            out,
            len(tokens),
            SIZE=table.inputs,
            LAYOUT=table.layout,
            BLOCK_TOKENS=BLOCK_TOKENS,
            BLOCK_K=BLOCK_K,
        )
    return out
