"""Attention that never holds the scores, on tensors of shape (batch, heads, rows, head_size).

The forward pass saves the logarithm of each row's sum of exponentials, in the units of the unscaled
scores. The backward pass recomputes the weights twice, per query tile and per key tile, so that no
sum depends on the order in which programs run.

Scores are scaled after their row's maximum is subtracted. One fused multiply-add would leave the
maximum's rounding error in the exponent, which overflows once scores reach about 1e8.

Each tensor is a TMA descriptor, or a pointer with the strides of its first three dimensions.
"""

import triton
import triton.language as tl

from torch_kernels.triton._common_kernels import follow_previous_kernel

_LOG2_E = tl.constexpr(1.4426950408889634)
_ROWS_IN_L2 = tl.constexpr(32768)

# Parameters stay grouped by role.
# fmt: off


@triton.constexpr_function
def padded_head_size(head_size: int) -> int:
    return max(16, 1 << (head_size - 1).bit_length())


@triton.jit
def _locate(
    all_heads: tl.tensor, tiles: tl.tensor, streamed_rows: tl.tensor, CAUSAL: tl.constexpr,
) -> tl.tuple:
    """This program's head, counted through the batch, and its tile's rank by amount of work."""
    if CAUSAL:
        # Among heads that fit into L2 together, long tiles go first: the last round is then short.
        section = tl.minimum(tl.maximum(_ROWS_IN_L2 // streamed_rows, 1), all_heads)
        first_head = tl.program_id(0) // (section * tiles) * section
        within = tl.program_id(0) % (section * tiles)
        heads = tl.minimum(section, all_heads - first_head)
        head, rank = first_head + within % heads, within // heads
    else:
        head, rank = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    return head, rank


@triton.jit
def _address(
    tensor: tl.tuple, batch: tl.tensor, head: tl.tensor, row: tl.tensor,
    ROWS: tl.constexpr, HEAD_SIZE: tl.constexpr,
) -> tl.tuple:
    base, batch_stride, head_stride, row_stride, row_count = tensor
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, padded_head_size(HEAD_SIZE))[None, :]
    base += batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride
    base += tl.cast(row, tl.int64) * row_stride
    offsets = rows.to(tl.int64) * row_stride + columns
    return base + offsets, (rows < row_count - row) & (columns < HEAD_SIZE)


@triton.jit
def _load(
    tensor: tl.tuple, batch: tl.tensor, head: tl.tensor, row: tl.tensor,
    ROWS: tl.constexpr, HEAD_SIZE: tl.constexpr,
) -> tl.tensor:
    """A block of rows, with zeros past the tensor's edges."""
    if isinstance(tensor[0], tl.tensor_descriptor):
        block = tensor[0].load([batch, head, row, 0]).reshape(ROWS, padded_head_size(HEAD_SIZE))
    else:
        pointers, inside = _address(tensor, batch, head, row, ROWS, HEAD_SIZE)
        block = tl.load(pointers, inside, 0)
    return block


@triton.jit
def _store(
    tensor: tl.tuple, batch: tl.tensor, head: tl.tensor, row: tl.tensor, block: tl.tensor,
    HEAD_SIZE: tl.constexpr,
) -> None:
    target = tensor[0]
    if isinstance(target, tl.tensor_descriptor):
        target.store([batch, head, row, 0], block.to(target.dtype).reshape(target.block_shape))
    else:
        pointers, inside = _address(tensor, batch, head, row, block.shape[0], HEAD_SIZE)
        tl.store(pointers, block, inside)


@triton.jit
def _key_range(
    row: tl.tensor, keys: tl.tensor,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, CAUSAL: tl.constexpr,
) -> tl.tuple:
    """Where the key blocks that need no mask end, and where the others do."""
    unmasked_end, end = keys, keys
    if CAUSAL:
        unmasked_end, end = tl.minimum(keys, row + 1), tl.minimum(keys, row + BLOCK_Q)
    return unmasked_end // BLOCK_K * BLOCK_K, end


@triton.jit
def _mask(
    block: tl.tensor, fill: tl.constexpr, rows: tl.tensor, key: tl.tensor, keys: tl.tensor,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    """Fills the entries of the keys that a query does not see."""
    last_seen = tl.minimum(rows, keys - 1)[:, None] if CAUSAL else keys - 1
    # With `key` on this side the columns are not loop invariants, which would take 40 registers.
    return tl.where(key + tl.arange(0, block.shape[1])[None, :] <= last_seen, block, fill)


@triton.jit(do_not_specialize=["batches", "heads", "keys"])
def forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor,
    log_sums: tl.tensor, scale: tl.tensor,
    batches: tl.tensor, heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    q_batch: tl.tensor, q_head: tl.tensor, q_row: tl.tensor,
    k_batch: tl.tensor, k_head: tl.tensor, k_row: tl.tensor,
    v_batch: tl.tensor, v_head: tl.tensor, v_row: tl.tensor,
    out_batch: tl.tensor, out_head: tl.tensor, out_row: tl.tensor,
    QK_HEAD_SIZE: tl.constexpr, V_HEAD_SIZE: tl.constexpr, CAUSAL: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    """One tile of queries, with the softmax kept up to date as the keys stream past."""
    q, out = (q, q_batch, q_head, q_row, queries), (out, out_batch, out_head, out_row, queries)
    k, v = (k, k_batch, k_head, k_row, keys), (v, v_batch, v_head, v_row, keys)
    tiles = tl.cdiv(queries, BLOCK_Q)
    flat_head, rank = _locate(batches * heads, tiles, keys, CAUSAL)
    batch, head, row = flat_head // heads, flat_head % heads, (tiles - 1 - rank) * BLOCK_Q
    rows = row + tl.arange(0, BLOCK_Q)
    scale = tl.cast(scale, tl.float32) * _LOG2_E  # Inductor passes scalars as float64.
    follow_previous_kernel(OVERLAP)

    q_block = _load(q, batch, head, row, BLOCK_Q, QK_HEAD_SIZE)
    highest = tl.full((BLOCK_Q,), -3e38, tl.float32)  # Finite, in case the first scores are -inf.
    total = tl.zeros((BLOCK_Q,), tl.float32)
    result = tl.zeros((BLOCK_Q, padded_head_size(V_HEAD_SIZE)), tl.float32)
    unmasked_end, end = _key_range(row, keys, BLOCK_Q, BLOCK_K, CAUSAL)
    for key in range(0, end, BLOCK_K):
        scores = tl.dot(q_block, _load(k, batch, head // group, key, BLOCK_K, QK_HEAD_SIZE).T)
        if key >= unmasked_end:
            scores = _mask(scores, float("-inf"), rows, key, keys, CAUSAL)
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2((scores - new_highest[:, None]) * scale)
        decay = tl.exp2((highest - new_highest) * scale)
        total = total * decay + tl.sum(weights, 1)
        v_block = _load(v, batch, head // group, key, BLOCK_K, V_HEAD_SIZE)
        result = tl.dot(weights.to(v_block.dtype), v_block, result * decay[:, None])
        highest = new_highest

    _store(out, batch, head, row, result * (1 / total)[:, None], V_HEAD_SIZE)
    if log_sums is not None:
        log_sums += flat_head.to(tl.int64) * queries
        tl.store(log_sums + rows, highest + tl.log2(total) / scale, rows < queries)


@triton.jit(do_not_specialize=["batches", "heads", "keys"])
def query_gradient(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, grad: tl.tensor, dq: tl.tensor,
    log_sums: tl.tensor, row_dots: tl.tensor, scale: tl.tensor,
    batches: tl.tensor, heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    q_batch: tl.tensor, q_head: tl.tensor, q_row: tl.tensor,
    k_batch: tl.tensor, k_head: tl.tensor, k_row: tl.tensor,
    v_batch: tl.tensor, v_head: tl.tensor, v_row: tl.tensor,
    out_batch: tl.tensor, out_head: tl.tensor, out_row: tl.tensor,
    grad_batch: tl.tensor, grad_head: tl.tensor, grad_row: tl.tensor,
    dq_batch: tl.tensor, dq_head: tl.tensor, dq_row: tl.tensor,
    QK_HEAD_SIZE: tl.constexpr, V_HEAD_SIZE: tl.constexpr, CAUSAL: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    """For one tile of queries: `row_dots = sum(out * grad)`, and `dq` unless it is None."""
    q, out = (q, q_batch, q_head, q_row, queries), (out, out_batch, out_head, out_row, queries)
    k, v = (k, k_batch, k_head, k_row, keys), (v, v_batch, v_head, v_row, keys)
    grad = grad, grad_batch, grad_head, grad_row, queries
    tiles = tl.cdiv(queries, BLOCK_Q)
    flat_head, rank = _locate(batches * heads, tiles, keys, CAUSAL)
    batch, head, row = flat_head // heads, flat_head % heads, (tiles - 1 - rank) * BLOCK_Q
    rows = row + tl.arange(0, BLOCK_Q)
    row_offsets = flat_head.to(tl.int64) * queries + rows
    scale = tl.cast(scale, tl.float32)
    follow_previous_kernel(OVERLAP)

    grad_block = _load(grad, batch, head, row, BLOCK_Q, V_HEAD_SIZE)
    out_block = _load(out, batch, head, row, BLOCK_Q, V_HEAD_SIZE)
    row_dot = tl.sum(out_block.to(tl.float32) * grad_block.to(tl.float32), 1)
    tl.store(row_dots + row_offsets, row_dot, rows < queries)

    if dq is not None:
        q_block = _load(q, batch, head, row, BLOCK_Q, QK_HEAD_SIZE)
        log_sum = tl.load(log_sums + row_offsets, rows < queries, 0)
        result = tl.zeros((BLOCK_Q, padded_head_size(QK_HEAD_SIZE)), tl.float32)
        unmasked_end, end = _key_range(row, keys, BLOCK_Q, BLOCK_K, CAUSAL)
        for key in range(0, end, BLOCK_K):
            k_block = _load(k, batch, head // group, key, BLOCK_K, QK_HEAD_SIZE)
            v_block = _load(v, batch, head // group, key, BLOCK_K, V_HEAD_SIZE)
            scores, grad_weights = tl.dot(q_block, k_block.T), tl.dot(grad_block, v_block.T)
            weights = tl.exp2((scores - log_sum[:, None]) * (scale * _LOG2_E))
            if key >= unmasked_end:
                weights = _mask(weights, 0, rows, key, keys, CAUSAL)
            grad_scores = weights * (grad_weights - row_dot[:, None])
            result = tl.dot(grad_scores.to(k_block.dtype), k_block, result)
        dq = dq, dq_batch, dq_head, dq_row, queries
        _store(dq, batch, head, row, result * scale, QK_HEAD_SIZE)


@triton.jit(do_not_specialize=["batches", "heads", "keys"])
def key_value_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, grad: tl.tensor, dk: tl.tensor, dv: tl.tensor,
    log_sums: tl.tensor, row_dots: tl.tensor, scale: tl.tensor,
    batches: tl.tensor, heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    q_batch: tl.tensor, q_head: tl.tensor, q_row: tl.tensor,
    k_batch: tl.tensor, k_head: tl.tensor, k_row: tl.tensor,
    v_batch: tl.tensor, v_head: tl.tensor, v_row: tl.tensor,
    grad_batch: tl.tensor, grad_head: tl.tensor, grad_row: tl.tensor,
    dk_batch: tl.tensor, dk_head: tl.tensor, dk_row: tl.tensor,
    dv_batch: tl.tensor, dv_head: tl.tensor, dv_row: tl.tensor,
    QK_HEAD_SIZE: tl.constexpr, V_HEAD_SIZE: tl.constexpr, CAUSAL: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    """For one tile of keys, over every query head that shares it. Either output may be None.

    The scores are transposed, so that they feed the next products from registers.
    """
    q, grad = (q, q_batch, q_head, q_row, queries), (grad, grad_batch, grad_head, grad_row, queries)
    k, v = (k, k_batch, k_head, k_row, keys), (v, v_batch, v_head, v_row, keys)
    key_heads = heads // group
    flat_head, rank = _locate(batches * key_heads, tl.cdiv(keys, BLOCK_K), queries, CAUSAL)
    batch, key_head, key = flat_head // key_heads, flat_head % key_heads, rank * BLOCK_K
    columns = key + tl.arange(0, BLOCK_K)
    scale = tl.cast(scale, tl.float32)
    follow_previous_kernel(OVERLAP)

    k_block = _load(k, batch, key_head, key, BLOCK_K, QK_HEAD_SIZE)
    v_block = _load(v, batch, key_head, key, BLOCK_K, V_HEAD_SIZE)
    k_result = tl.zeros((BLOCK_K, padded_head_size(QK_HEAD_SIZE)), tl.float32)
    v_result = tl.zeros((BLOCK_K, padded_head_size(V_HEAD_SIZE)), tl.float32)
    # The edges need no mask: rows past the last query are zeros and add nothing, and the results
    # for keys past the last one are not stored.
    for member in range(group):
        head = key_head * group + member
        first_offset = (batch.to(tl.int64) * heads + head) * queries
        for row in range(key // BLOCK_Q * BLOCK_Q if CAUSAL else 0, queries, BLOCK_Q):
            rows = row + tl.arange(0, BLOCK_Q)
            q_block = _load(q, batch, head, row, BLOCK_Q, QK_HEAD_SIZE)
            grad_block = _load(grad, batch, head, row, BLOCK_Q, V_HEAD_SIZE)
            log_sum = tl.load(log_sums + first_offset + rows, rows < queries, 0)
            row_dot = tl.load(row_dots + first_offset + rows, rows < queries, 0)
            scores, grad_weights = tl.dot(k_block, q_block.T), tl.dot(v_block, grad_block.T)
            weights = tl.exp2((scores - log_sum[None, :]) * (scale * _LOG2_E))
            if CAUSAL:
                weights = tl.where(columns[:, None] <= rows[None, :], weights, 0)
            if dv is not None:
                v_result = tl.dot(weights.to(grad_block.dtype), grad_block, v_result)
            if dk is not None:
                grad_scores = weights * (grad_weights - row_dot[None, :])
                k_result = tl.dot(grad_scores.to(q_block.dtype), q_block, k_result)

    if dk is not None:
        dk = dk, dk_batch, dk_head, dk_row, keys
        _store(dk, batch, key_head, key, k_result * scale, QK_HEAD_SIZE)
    if dv is not None:
        dv = dv, dv_batch, dv_head, dv_row, keys
        _store(dv, batch, key_head, key, v_result, V_HEAD_SIZE)
