"""Triton kernels for tree attention on the paged KV cache, with an online softmax and split-KV.

Keys are read in blocks by position, wherever a tree put them, and a masked block leaves a query's
sums exactly as they were. So a token gets the same bits in a tree, in a prompt chunk or alone.
serving/ops/cuda/metadata.py describes `rows`, `tiles` and `lists`.
"""

import triton
import triton.language as tl


@triton.jit
def _slot(
    page_table: tl.tensor,
    page_map: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    page = tl.load(page_table + index // PAGE_SIZE, mask, 0)
    if page_map is not None:
        page = tl.load(page_map + page)
    return page.to(tl.int64) * PAGE_SIZE + index % PAGE_SIZE


@triton.jit
def _load_rotated(
    heads: tl.tensor,
    mask: tl.tensor,
    norm: tl.tensor,
    cos_sin: tl.tensor,
    dim: tl.tensor,
    EPS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
) -> tl.tensor:
    """Load some heads, apply their RMS norm if there is one, and then the rotary embedding."""
    half: tl.constexpr = ROTARY_DIM // 2
    partner_dim = (dim + half) % ROTARY_DIM
    x = tl.load(heads + dim, mask, 0.0)
    partner = tl.load(heads + partner_dim, mask, 0.0)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + EPS)
        x *= scale * tl.load(norm + dim % HEAD_DIM)
        partner *= scale * tl.load(norm + partner_dim)
    sin = tl.load(cos_sin + half + dim % half)
    cos = tl.load(cos_sin + dim % half)
    return tl.where(dim < ROTARY_DIM, x * cos + partner * tl.where(dim < half, -sin, sin), x)


@triton.jit
def store_kernel(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotary: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    v_norm: tl.tensor,
    page_map: tl.tensor,
    rows: tl.tensor,
    lists: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Rotate one row's queries and keys, and store its keys and values, if `KV_HEADS` is not 0."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(rows + row * 4)
    if position >= 0:  # otherwise the row is padding
        index = position + tl.load(rows + row * 4 + 1)
        page_table = lists + tl.load(rows + row * 4 + 2)
        head = tl.arange(0, PADDED_HEADS)[:, None]
        dim = tl.arange(0, PADDED_DIM)[None, :]
        query_heads = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
        key_heads = query_heads + HEADS * HEAD_DIM
        value_heads = key_heads + KV_HEADS * HEAD_DIM
        cos_sin = rotary + position * ROTARY_DIM
        dtype: tl.constexpr = keys.dtype.element_ty

        query_mask = (head < HEADS) & (dim < HEAD_DIM)
        query = _load_rotated(
            query_heads, query_mask, q_norm, cos_sin, dim, EPS, HEAD_DIM, ROTARY_DIM
        )
        tl.store(queries + (row * HEADS + head) * HEAD_DIM + dim, query.to(dtype), query_mask)

        kv_mask = (head < KV_HEADS) & (dim < HEAD_DIM)
        slot = _slot(page_table, page_map, index, index >= 0, PAGE_SIZE)
        offsets = (slot * KV_HEADS + head) * HEAD_DIM + dim
        key = _load_rotated(key_heads, kv_mask, k_norm, cos_sin, dim, EPS, HEAD_DIM, ROTARY_DIM)
        tl.store(keys + offsets, key.to(dtype), kv_mask)
        value = tl.load(value_heads + dim, kv_mask, 0.0)
        if v_norm is not None:
            value *= tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / HEAD_DIM + EPS)
            value *= tl.load(v_norm + dim % HEAD_DIM)
        tl.store(values + offsets, value.to(dtype), kv_mask)


@triton.jit
def attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_map: tl.tensor,
    split_sums: tl.tensor,
    split_stats: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    lists: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Attend for one tile of a sequence's rows, one key-value head and one split of the context.

    It leaves each query's unnormalised output in `split_sums`, and its highest score and the sum
    of its weights in `split_stats`.
    """
    tile = tiles + tl.program_id(0) * 4
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    first_row = tl.load(tile)
    row_count = tl.load(tile + 1)
    first_position = tl.load(tile + 2)
    trunk = tl.load(tile + 3)

    # A query is a (row, head) pair.
    group_size: tl.constexpr = HEADS // KV_HEADS
    query_row = tl.arange(0, BLOCK_QUERIES) // group_size
    is_query = query_row < row_count
    dim = tl.arange(0, PADDED_DIM)[None, :]
    position = tl.load(rows + (first_row + query_row) * 4, is_query, -1)
    end = tl.minimum(tl.max(position) + 1, (split + 1) * SPLIT)
    if end > split * SPLIT:
        page_table = lists + tl.load(rows + first_row * 4 + 2)
        window_start = tl.maximum(position + 1 - (WINDOW if WINDOW else 1 << 30), first_position)
        first_block = tl.min(tl.where(is_query, window_start, end)) // BLOCK_KEYS
        first_block = tl.maximum(first_block, split * (SPLIT // BLOCK_KEYS))
        blocks = tl.maximum(tl.cdiv(end, BLOCK_KEYS) - first_block, 0)
        # A block of the trunk serves the whole tile. A later one is read again for each row, since
        # each row has its own branch at those positions.
        trunk_blocks = tl.minimum(tl.maximum(trunk // BLOCK_KEYS - first_block, 0), blocks)

        query_head = kv_head * group_size + tl.arange(0, BLOCK_QUERIES) % group_size
        query_index = (first_row + query_row).to(tl.int64) * HEADS + query_head
        query_mask = is_query[:, None] & (dim < HEAD_DIM)
        query = tl.load(queries + query_index[:, None] * HEAD_DIM + dim, query_mask, 0)
        max_score = tl.full([BLOCK_QUERIES], -1e30, tl.float32)
        weight_sum = tl.zeros([BLOCK_QUERIES], tl.float32)
        accumulator = tl.zeros([BLOCK_QUERIES, PADDED_DIM], tl.float32)

        for step in range(trunk_blocks + (blocks - trunk_blocks) * row_count):
            in_trunk = step < trunk_blocks
            tree_step = tl.maximum(step - trunk_blocks, 0)
            tree_row = tree_step % row_count
            row = rows + (first_row + tree_row) * 4
            block = first_block + tl.minimum(step, trunk_blocks) + tree_step // row_count
            key_position = block * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
            key_end = tl.where(in_trunk, end, tl.load(row) + 1)
            is_key = (key_position >= first_position) & (key_position < key_end)

            branch = lists + tl.load(row + 3)
            on_branch = key_position >= trunk
            branch_index = tl.load(branch + (key_position - trunk), is_key & on_branch, 0)
            key_index = tl.where(on_branch, branch_index, key_position)
            slot = _slot(page_table, page_map, key_index, is_key, PAGE_SIZE)
            offsets = (slot[:, None] * KV_HEADS + kv_head) * HEAD_DIM + dim
            kv_mask = is_key[:, None] & (dim < HEAD_DIM)

            visible = key_position[None, :] >= window_start[:, None]
            visible &= key_position[None, :] <= position[:, None]
            visible &= (in_trunk | (query_row == tree_row))[:, None]
            key = tl.load(keys + offsets, kv_mask, 0)
            scores = tl.dot(query, tl.trans(key)) * SCALE

            new_max = tl.maximum(max_score, tl.max(tl.where(visible, scores, -1e30), 1))
            weights = tl.exp(tl.where(visible, scores - new_max[:, None], float("-inf")))
            rescale = tl.exp(max_score - new_max)
            max_score = new_max
            weight_sum = weight_sum * rescale + tl.sum(weights, 1)
            value = tl.load(values + offsets, kv_mask, 0)
            accumulator = tl.dot(weights.to(value.dtype), value, accumulator * rescale[:, None])

        part = query_index * tl.num_programs(2) + split
        tl.store(split_sums + part[:, None] * HEAD_DIM + dim, accumulator, query_mask)
        tl.store(split_stats + part * 2, max_score, is_query)
        tl.store(split_stats + part * 2 + 1, weight_sum, is_query)


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    split_sums: tl.tensor,
    split_stats: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    splits: tl.int32,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Merge the splits, in order, for some of one row's heads. A padding row gets zeros."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dim = tl.arange(0, PADDED_DIM)[None, :]
    is_head = head < HEADS
    mask = is_head & (dim < HEAD_DIM)
    query_index = row * HEADS + head
    max_score = tl.full([BLOCK_HEADS, 1], -1e30, tl.float32)
    weight_sum = tl.zeros([BLOCK_HEADS, 1], tl.float32)
    accumulator = tl.zeros([BLOCK_HEADS, PADDED_DIM], tl.float32)
    for split in range(tl.cdiv(tl.load(rows + row * 4) + 1, SPLIT)):
        part = query_index * splits + split
        split_max = tl.load(split_stats + part * 2, is_head, 0.0)
        split_weight_sum = tl.load(split_stats + part * 2 + 1, is_head, 0.0)
        split_sum = tl.load(split_sums + part * HEAD_DIM + dim, mask, 0.0)
        new_max = tl.maximum(max_score, split_max)
        rescale = tl.exp(max_score - new_max)
        split_scale = tl.exp(split_max - new_max)
        max_score = new_max
        weight_sum = weight_sum * rescale + split_weight_sum * split_scale
        accumulator = accumulator * rescale + split_sum * split_scale
    if sinks is not None:
        weight_sum += tl.exp(tl.minimum(tl.load(sinks + head, is_head, 0.0) - max_score, 80.0))
    result = accumulator / tl.maximum(weight_sum, 1e-30)
    tl.store(out + query_index * HEAD_DIM + dim, result, mask)
