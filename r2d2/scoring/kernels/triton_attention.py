"""Flash attention over the shared cache and then over a candidate's own tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from r2d2.scoring.kernels.torch_path import Pack, Rule
from r2d2.scoring.kernels.triton_head import soft_cap

NO_WINDOW = 2**30


@triton.jit
def _absorb(
    output,
    peak,
    mass,
    query,
    position,
    keys,
    values,
    first,
    end,
    window,
    scale,
    cap,
    SIZE: tl.constexpr,
    HAS_CAP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Folds positions [first, end) into an online softmax. Position i's key is at keys[i]."""
    depth = tl.arange(0, BLOCK_D)
    for start in range(first, end, BLOCK_N):
        column = start + tl.arange(0, BLOCK_N)
        cells = column.to(tl.int64)[:, None] * SIZE + depth[None, :]
        inside = (column < end)[:, None] & (depth < SIZE)[None, :]
        key = tl.load(keys + cells, mask=inside, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if HAS_CAP:
            scores = soft_cap(scores, cap)
        distance = position[:, None] - column[None, :]
        visible = (column < end)[None, :] & (distance >= 0) & (distance < window)
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        value = tl.load(values + cells, mask=inside, other=0.0)
        output = tl.dot(
            weights.to(value.dtype), value, output * decay[:, None], input_precision="ieee"
        )
        mass = mass * decay + tl.sum(weights, 1)
        peak = new_peak
    return output, peak, mass


@triton.jit(do_not_specialize=["shared_length", "own_length"])
def attention_kernel(
    queries,
    shared_keys,
    shared_values,
    own_keys,
    own_values,
    outputs,
    table,
    shared_length,
    own_length,
    window,
    scale,
    cap,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    HAS_CAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """One program: BLOCK_M (token, head) pairs of one candidate that share a key head."""
    entry = table + tl.program_id(0) * 5
    fork, base, start = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    length, first_row = tl.load(entry + 3), tl.load(entry + 4)
    kv_head = tl.program_id(1).to(tl.int64)
    first_pair = tl.program_id(2) * BLOCK_M
    if first_pair < length * GROUP:
        pair = first_pair + tl.arange(0, BLOCK_M)
        step = tl.minimum(pair // GROUP, length - 1)
        depth = tl.arange(0, BLOCK_D)
        head_row = (first_row + step).to(tl.int64) * HEADS + kv_head * GROUP + pair % GROUP
        cells = head_row[:, None] * SIZE + depth[None, :]
        query = tl.load(queries + cells, mask=(depth < SIZE)[None, :], other=0.0)

        position = start + step
        earliest = tl.maximum(start + first_pair // GROUP - window + 1, 0)
        output = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        # Finite, so that a tile which a row cannot see leaves no NaN.
        peak = tl.full([BLOCK_M], -1e30, tl.float32)
        mass = tl.zeros([BLOCK_M], tl.float32)
        offset = kv_head * shared_length * SIZE
        output, peak, mass = _absorb(
            output, peak, mass, query, position, shared_keys + offset, shared_values + offset,
            earliest, fork, window, scale, cap, SIZE, HAS_CAP, BLOCK_N, BLOCK_D,
        )  # fmt: skip
        offset = (kv_head * own_length + base - fork) * SIZE
        output, peak, mass = _absorb(
            output, peak, mass, query, position, own_keys + offset, own_values + offset,
            tl.maximum(earliest, fork), tl.max(position) + 1, window, scale, cap,
            SIZE, HAS_CAP, BLOCK_N, BLOCK_D,
        )  # fmt: skip
        tl.store(
            outputs + cells,
            (output / mass[:, None]).to(outputs.dtype.element_ty),
            mask=(pair < length * GROUP)[:, None] & (depth < SIZE)[None, :],
        )


def attention_tiling(pairs: int, size: int, dtype: torch.dtype) -> dict[str, int]:
    """Tile sizes for runs of up to `pairs` (token, head) pairs: a screen's pass has very few."""
    depth = max(16, triton.next_power_of_2(size))
    if dtype == torch.float32 or depth > 128:
        return {"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_D": depth, "num_warps": 4, "num_stages": 2}
    if pairs <= 32:
        return {"BLOCK_M": 16, "BLOCK_N": 16, "BLOCK_D": depth, "num_warps": 1, "num_stages": 2}
    return {"BLOCK_M": 64, "BLOCK_N": 32, "BLOCK_D": depth, "num_warps": 4, "num_stages": 3}


def branch_attention(
    queries: Tensor,
    shared: tuple[Tensor, Tensor],
    own: tuple[Tensor, Tensor],
    pack: Pack,
    rule: Rule,
) -> Tensor:
    """As `torch_path.branch_attention`."""
    _, heads, size = queries.shape
    kv_heads, shared_length, _ = shared[0].shape
    group = heads // kv_heads
    if "table" not in pack.plans:
        columns = [pack.forks, pack.bases, pack.starts, pack.lengths, pack.first_rows]
        pack.plans["table"] = torch.stack(columns, 1).to(pack.device, torch.int32)
    table, pairs = pack.plans["table"], pack.longest * group
    tiling = attention_tiling(pairs, size, queries.dtype)
    queries = queries.contiguous()
    outputs = torch.empty_like(queries)
    attention_kernel[len(table), kv_heads, triton.cdiv(pairs, tiling["BLOCK_M"])](
        queries,
        *(part.contiguous() for part in (*shared, *own)),
        outputs,
        table,
        shared_length,
        own[0].shape[1],
        rule.window or NO_WINDOW,
        float(rule.scale),
        float(rule.softcap or 1),
        HEADS=heads,
        GROUP=group,
        SIZE=size,
        HAS_CAP=rule.softcap is not None,
        **tiling,
    )
    return outputs
