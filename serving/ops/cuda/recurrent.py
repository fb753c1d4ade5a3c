"""The gated delta rule in Triton, on text and on draft trees.

A program keeps one head's state in registers, and follows a list of steps: the text, and then each
branch of the tree from the state after the text. Every token goes through the same instructions, so
it gets the same bits in a prompt, in a tree or alone. metadata.py describes a segment's *run*.
"""

import triton
import triton.language as tl
from torch import Tensor

from serving.ops.base import RecurrentLayer
from serving.ops.cuda.metadata import CudaAttentionMetadata

BLOCK_CHANNELS = 512
# The fields of a run, and where its rows' parents start.
FIRST_ROW, ROWS, TEXT_ROWS, STATE, FRESH, FIRST_RECORD, STEPS, PARENTS = map(tl.constexpr, range(8))


@triton.jit
def _run_of(rows: tl.tensor, lists: tl.tensor, row: tl.tensor) -> tl.tensor:
    return lists + tl.load(lists + tl.load(rows + row * 4 + 2) - 1)


@triton.jit
def convolve_kernel(
    x: tl.tensor,
    filters: tl.tensor,
    states: tl.tensor,
    records: tl.tensor,
    mixed: tl.tensor,
    rows: tl.tensor,
    lists: tl.tensor,
    INPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Convolve some of one row's channels with its ancestors', and record a draft token's input."""
    row = tl.program_id(0).to(tl.int64)
    if tl.load(rows + row * 4) >= 0:  # otherwise the row is padding
        run = _run_of(rows, lists, row)
        first_row = tl.load(run + FIRST_ROW).to(tl.int64)
        column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        is_channel = column < CHANNELS
        tail = states + tl.load(run + STATE).to(tl.int64) * STATE_STRIDE
        has_tail = tl.load(run + FRESH) == 0
        own = (row - first_row).to(tl.int32)
        tree_row = own - tl.load(run + TEXT_ROWS)
        is_recorded = (column < INPUTS) & (tree_row >= 0)
        record = records + (tl.load(run + FIRST_RECORD) + tree_row).to(tl.int64) * INPUTS
        tl.store(record + column, tl.load(x + row * INPUTS + column, is_recorded), is_recorded)

        total = tl.zeros([BLOCK], tl.float32)
        for back in tl.static_range(WIDTH):
            in_pass = tl.load(x + (first_row + own) * INPUTS + column, is_channel & (own >= 0), 0.0)
            earlier = tail + (WIDTH - 1 + own) * CHANNELS + column
            tap = in_pass + tl.load(earlier, is_channel & (own < 0) & has_tail, 0.0)
            total += tap * tl.load(
                filters + (WIDTH - 1 - back) * CHANNELS + column, is_channel, 0.0
            )
            own = tl.where(own >= 0, tl.load(run + PARENTS + own, own >= 0, 0), own - 1)
        tl.store(mixed + row * CHANNELS + column, total * tl.sigmoid(total), is_channel)


@triton.jit
def keep_tail_kernel(
    x: tl.tensor,
    states: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    lists: tl.tensor,
    INPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Keep some channels of a segment's last tokens of text. Only its first tile does anything."""
    first_row = tl.load(tiles + tl.program_id(0) * 4).to(tl.int64)
    run = _run_of(rows, lists, first_row)
    if (tl.load(tiles + tl.program_id(0) * 4 + 1) > 0) & (tl.load(run + FIRST_ROW) == first_row):
        column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        is_channel = column < CHANNELS
        tail = states + tl.load(run + STATE).to(tl.int64) * STATE_STRIDE + column
        has_tail = tl.load(run + FRESH) == 0
        for tap in tl.static_range(WIDTH - 1):
            own = tl.load(run + TEXT_ROWS) - (WIDTH - 1) + tap
            value = tl.load(x + (first_row + own) * INPUTS + column, is_channel & (own >= 0), 0.0)
            earlier = tail + (WIDTH - 1 + own) * CHANNELS
            value += tl.load(earlier, is_channel & (own < 0) & has_tail, 0.0)
            tl.store(tail + tap * CHANNELS, value, is_channel)


@triton.jit
def delta_kernel(
    x: tl.tensor,
    mixed: tl.tensor,
    states: tl.tensor,
    rates: tl.tensor,
    time_bias: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    lists: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    INPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
) -> None:
    """Run one head over a segment. Only the segment's first tile does anything."""
    first_row = tl.load(tiles + tl.program_id(0) * 4).to(tl.int64)
    run = _run_of(rows, lists, first_row)
    if (tl.load(tiles + tl.program_id(0) * 4 + 1) > 0) & (tl.load(run + FIRST_ROW) == first_row):
        head = tl.program_id(1)
        k, v = tl.arange(0, PADDED_KEY), tl.arange(0, PADDED_VALUE)
        is_key, is_value = k < KEY_DIM, v < VALUE_DIM
        mask = is_key[:, None] & is_value[None, :]
        slot = states + tl.load(run + STATE).to(tl.int64) * STATE_STRIDE + (WIDTH - 1) * CHANNELS
        stored = slot + (head * KEY_DIM + k[:, None]) * VALUE_DIM + v[None, :]
        state = tl.load(stored, mask & (tl.load(run + FRESH) == 0), 0.0)
        keys = head // (HEADS // KEY_HEADS) * KEY_DIM + k
        values = head * VALUE_DIM + v
        text_rows = tl.load(run + TEXT_ROWS)
        steps = run + PARENTS + tl.load(run + ROWS)
        for step in range(tl.load(run + STEPS)):
            own = tl.load(steps + step)
            if (own >= text_rows) & (tl.load(run + PARENTS + own) < text_rows):
                state = tl.load(stored, mask, 0.0)
            row = first_row + own
            query = tl.load(mixed + row * CHANNELS + keys, is_key, 0.0)
            key = tl.load(mixed + row * CHANNELS + KEY_HEADS * KEY_DIM + keys, is_key, 0.0)
            value = tl.load(
                mixed + row * CHANNELS + 2 * KEY_HEADS * KEY_DIM + values, is_value, 0.0
            )
            query *= tl.rsqrt(tl.sum(query * query) + 1e-6) * KEY_DIM**-0.5
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            gates = x + row * INPUTS + CHANNELS
            beta = tl.sigmoid(tl.load(gates + HEADS * VALUE_DIM + head))
            time = tl.load(gates + HEADS * VALUE_DIM + HEADS + head) + tl.load(time_bias + head)
            time = tl.where(time > 20, time, tl.log(1 + tl.exp(time)))

            state *= tl.exp(tl.load(rates + head) * time)
            update = (value - tl.sum(state * key[:, None], 0)) * beta
            state += key[:, None] * update[None, :]
            read = tl.sum(state * query[:, None], 0)
            read *= tl.rsqrt(tl.sum(read * read) / VALUE_DIM + EPS) * tl.load(
                norm + v, is_value, 0.0
            )
            gate = tl.load(gates + values, is_value, 0.0)
            tl.store(
                out + row * HEADS * VALUE_DIM + values, read * gate * tl.sigmoid(gate), is_value
            )
            if own == text_rows - 1:
                tl.store(stored, state, mask)
                tl.debug_barrier()  # other threads may read it back


def run_recurrent(
    layer: RecurrentLayer,
    x: Tensor,
    states: Tensor,
    records: Tensor,
    metadata: CudaAttentionMetadata,
) -> Tensor:
    rows, tiles, lists = metadata.rows, metadata.tiles, metadata.lists
    sizes = {
        "INPUTS": layer.inputs,
        "CHANNELS": layer.channels,
        "WIDTH": len(layer.filters),
        "STATE_STRIDE": states.stride(0),
    }
    mixed = x.new_empty((len(x), layer.channels))
    convolve_kernel[(len(x), triton.cdiv(layer.inputs, BLOCK_CHANNELS))](
        x, layer.filters, states, records, mixed, rows, lists, **sizes, BLOCK=BLOCK_CHANNELS
    )
    keep_tail_kernel[(metadata.shape.tiles, triton.cdiv(layer.channels, BLOCK_CHANNELS))](
        x, states, rows, tiles, lists, **sizes, BLOCK=BLOCK_CHANNELS
    )
    out = x.new_zeros((len(x), layer.outputs))  # which a row of padding keeps
    delta_kernel[(metadata.shape.tiles, layer.heads)](
        x,
        mixed,
        states,
        layer.rates,
        layer.time_bias,
        layer.norm.weight,
        out,
        rows,
        tiles,
        lists,
        EPS=layer.norm.eps,
        HEADS=layer.heads,
        KEY_HEADS=layer.key_heads,
        KEY_DIM=layer.key_dim,
        VALUE_DIM=layer.value_dim,
        PADDED_KEY=triton.next_power_of_2(layer.key_dim),
        PADDED_VALUE=triton.next_power_of_2(layer.value_dim),
        num_warps=8,
        **sizes,
    )
    return out
