"""Tree attention on the paged cache.

Keys are read in blocks by position, wherever a tree put them, and a hidden block leaves a query's
sums exactly as they were. So a token gets the same bits in a tree, in a prompt chunk or alone.
serving/ops/cuda/metadata.py describes `rows`, `tiles` and `lists`.
"""

import triton
import triton.language as tl


@triton.jit
def _slot(table: tl.tensor, index: tl.tensor, valid: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    return tl.load(table + index // PAGE, valid, 0).to(tl.int64) * PAGE + index % PAGE


@triton.jit
def _rotated(
    heads: tl.tensor,
    real: tl.tensor,
    norm: tl.tensor,
    angles: tl.tensor,
    d: tl.tensor,
    EPS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    half: tl.constexpr = DIM // 2
    pair = (d + half) % DIM
    x, other = tl.load(heads + d, real, 0.0), tl.load(heads + pair, real, 0.0)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + EPS)
        x *= scale * tl.load(norm + d % DIM)
        other *= scale * tl.load(norm + pair)
    sine = tl.load(angles + half + d % half)
    return x * tl.load(angles + d % half) + other * tl.where(d < half, -sine, sine)


@triton.jit
def store_kernel(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotary: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    rows: tl.tensor,
    lists: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS_UP: tl.constexpr,
    DIM_UP: tl.constexpr,
) -> None:
    """Rotates one row's queries and keys, and stores its keys and values."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(rows + row * 4)
    if position >= 0:
        index, table = position + tl.load(rows + row * 4 + 1), tl.load(rows + row * 4 + 2)
        head, d = tl.arange(0, HEADS_UP)[:, None], tl.arange(0, DIM_UP)[None, :]
        heads, angles = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM, rotary + position * DIM
        dtype: tl.constexpr = keys.dtype.element_ty
        real = (head < HEADS) & (d < DIM)
        query = _rotated(heads, real, q_norm, angles, d, EPS, DIM)
        tl.store(queries + (row * HEADS + head) * DIM + d, query.to(dtype), real)
        real = (head < KV_HEADS) & (d < DIM)
        at = (_slot(lists + table, index, index >= 0, PAGE) * KV_HEADS + head) * DIM + d
        key = _rotated(heads + HEADS * DIM, real, k_norm, angles, d, EPS, DIM)
        tl.store(keys + at, key.to(dtype), real)
        tl.store(values + at, tl.load(heads + (HEADS + KV_HEADS) * DIM + d, real).to(dtype), real)


@triton.jit
def attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sums: tl.tensor,
    stats: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    lists: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    DIM_UP: tl.constexpr,
) -> None:
    """One tile of a sequence's rows, one key head and one split of the context."""
    tile, kv_head, split = tiles + tl.program_id(0) * 4, tl.program_id(1), tl.program_id(2)
    start, count, first, trunk = (
        tl.load(tile),
        tl.load(tile + 1),
        tl.load(tile + 2),
        tl.load(tile + 3),
    )
    sharing: tl.constexpr = HEADS // KV_HEADS
    own, d = tl.arange(0, QUERIES) // sharing, tl.arange(0, DIM_UP)[None, :]
    live = own < count
    position = tl.load(rows + (start + own) * 4, live, -1)
    end = tl.minimum(tl.max(position) + 1, (split + 1) * SPLIT)
    if end > split * SPLIT:
        table = lists + tl.load(rows + start * 4 + 2)
        lowest = tl.maximum(position + 1 - (WINDOW if WINDOW else 1 << 30), first)
        begin = tl.maximum(tl.min(tl.where(live, lowest, end)) // BLOCK, split * (SPLIT // BLOCK))
        blocks = tl.maximum(tl.cdiv(end, BLOCK) - begin, 0)
        # A block of the trunk serves the whole tile. One in the tree is read for each row.
        shared = tl.minimum(tl.maximum(trunk // BLOCK - begin, 0), blocks)
        head = (
            (start + own).to(tl.int64) * HEADS + kv_head * sharing + tl.arange(0, QUERIES) % sharing
        )
        query = tl.load(queries + head[:, None] * DIM + d, live[:, None] & (d < DIM), 0)
        peak, mass = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
        total = tl.zeros([QUERIES, DIM_UP], tl.float32)
        for i in range(shared + (blocks - shared) * count):
            extra = tl.maximum(i - shared, 0)
            row = rows + (start + extra % count) * 4
            at = (begin + tl.minimum(i, shared) + extra // count) * BLOCK + tl.arange(0, BLOCK)
            valid = (at >= first) & (at < tl.where(i < shared, end, tl.load(row) + 1))
            branch = tl.load(lists + tl.load(row + 3) + (at - trunk), valid & (at >= trunk), 0)
            slot = _slot(table, tl.where(at < trunk, at, branch), valid, PAGE)
            place, inside = (
                (slot[:, None] * KV_HEADS + kv_head) * DIM + d,
                valid[:, None] & (d < DIM),
            )
            seen = (at[None, :] >= lowest[:, None]) & (at[None, :] <= position[:, None])
            seen &= ((i < shared) | (own == extra % count))[:, None]
            scores = tl.dot(query, tl.trans(tl.load(keys + place, inside, 0))) * DIM**-0.5
            higher = tl.maximum(peak, tl.max(tl.where(seen, scores, -1e30), 1))
            weights = tl.exp(tl.where(seen, scores - higher[:, None], float("-inf")))
            fade = tl.exp(peak - higher)
            peak, mass = higher, mass * fade + tl.sum(weights, 1)
            value = tl.load(values + place, inside, 0)
            total = tl.dot(weights.to(value.dtype), value, total * fade[:, None])
        part = head * tl.num_programs(2) + split
        tl.store(sums + part[:, None] * DIM + d, total, live[:, None] & (d < DIM))
        tl.store(stats + part * 2, peak, live)
        tl.store(stats + part * 2 + 1, mass, live)


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    sums: tl.tensor,
    stats: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    splits: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPLIT: tl.constexpr,
    SOME: tl.constexpr,
    DIM_UP: tl.constexpr,
) -> None:
    """Adds up the splits of some of one row's heads, in order. A padding row gets zeros."""
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, DIM_UP)[None, :]
    head = tl.program_id(1) * SOME + tl.arange(0, SOME)[:, None]
    real, head = head < HEADS, row * HEADS + head
    peak, mass = tl.full([SOME, 1], -1e30, tl.float32), tl.zeros([SOME, 1], tl.float32)
    total = tl.zeros([SOME, DIM_UP], tl.float32)
    for split in range(tl.cdiv(tl.load(rows + row * 4) + 1, SPLIT)):
        part = head * splits + split
        own = tl.load(stats + part * 2, real, 0.0)
        higher = tl.maximum(peak, own)
        fade, share = tl.exp(peak - higher), tl.exp(own - higher)
        peak, mass = higher, mass * fade + tl.load(stats + part * 2 + 1, real, 0.0) * share
        total = total * fade + tl.load(sums + part * DIM + d, real & (d < DIM), 0.0) * share
    tl.store(out + head * DIM + d, total / tl.maximum(mass, 1e-30), real & (d < DIM))
