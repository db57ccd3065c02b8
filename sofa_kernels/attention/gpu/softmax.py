"""The running softmax, in base 2: one step for each tile of keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...triton_support import interpreting
from .layout import Tokens, load_tile, tile_pointers
from .ranges import Walk

LOG2_E = tl.constexpr(1.4426950408889634)
NEVER = tl.constexpr(float("-inf"))
_INTERPRETED = tl.constexpr(interpreting())

# The clear step forms `score * scale - peak` in one fused multiply-add, which keeps the product's rounding error:
# harmless below this size, but enough to overflow far above it.
CLEAR_LIMIT = tl.constexpr(2.0**20)


class Running(NamedTuple):
    """For each query: the largest logit so far, and the sums of exp2(logit - peak) with and without the values."""

    peak: tl.tensor
    total: tl.tensor
    weighted: tl.tensor


class Queries(NamedTuple):
    tile: tl.tensor
    scale: tl.tensor  # From a score to a base-2 logit. Never negative, so it commutes with the maximum.
    squash: tl.tensor  # With a softcap, the score is tanh(q . k * squash).


@triton.jit
def begin(BLOCK_Q: tl.constexpr, BLOCK_DIM: tl.constexpr) -> Running:
    """A finite first peak spares the clear step any guard against -inf minus -inf."""
    peak = tl.full([BLOCK_Q], -CLEAR_LIMIT, tl.float32)
    return Running(peak, tl.zeros([BLOCK_Q], tl.float32), tl.zeros([BLOCK_Q, BLOCK_DIM], tl.float32))


@triton.jit
def clear_steps(
    state: Running,
    queries: Queries,
    keys: Tokens,
    values: Tokens,
    walk: Walk,
    row_bias: tl.tensor,
    BLOCK_K: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> Running:
    """A walk's tiles with no mask. Each row's log-weight folds into its peak, so sigma costs nothing for each pair."""
    start = walk.start + walk.lead * BLOCK_K
    k_pointers = tile_pointers(keys, start, BLOCK_K, queries.tile.shape[1])
    v_pointers = tile_pointers(values, start, BLOCK_K, queries.tile.shape[1])
    for _ in range(walk.clear):
        scores = _scores(queries, load_tile(k_pointers, None, HEAD_DIM), SOFTCAP)
        peak = tl.maximum(state.peak, tl.max(scores, 1) * queries.scale + row_bias)
        shares = tl.exp2(scores * queries.scale + (row_bias - peak)[:, None])
        state = _accumulate(state, peak, tl.exp2(state.peak - peak), shares, load_tile(v_pointers, None, HEAD_DIM))
        k_pointers += BLOCK_K * keys.stride
        v_pointers += BLOCK_K * values.stride
    return state


@triton.jit
def leave_clear(state: Running, saw_keys: tl.tensor) -> tuple[Running, tl.tensor]:
    """Hand over to masked steps. If any logit was too extreme to trust, start again and say so."""
    trusted = tl.min((~saw_keys | (tl.abs(state.peak) < CLEAR_LIMIT)).to(tl.int32), 0) != 0
    peak = tl.where(trusted & saw_keys, state.peak, NEVER)
    return Running(peak, tl.where(trusted, state.total, 0.0), tl.where(trusted, state.weighted, 0.0)), trusted


@triton.jit
def masked_step(
    state: Running,
    queries: Queries,
    keys: Tokens,
    values: Tokens,
    start: tl.tensor,
    present: tl.tensor,
    visible: tl.tensor,
    bias: tl.tensor,
    HEAD_DIM: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> Running:
    """A tile with a mask, exact for logits of any size. Absent keys are not read, since they may hold NaN."""
    k = load_tile(tile_pointers(keys, start, present.shape[0], queries.tile.shape[1]), present, HEAD_DIM)
    logits = tl.where(visible & present[None, :], _scores(queries, k, SOFTCAP) * queries.scale + bias, NEVER)
    peak = tl.maximum(state.peak, tl.max(logits, 1))
    origin = tl.where(peak == NEVER, 0.0, peak)
    shares = tl.exp2(logits - origin[:, None])
    v = load_tile(tile_pointers(values, start, present.shape[0], queries.tile.shape[1]), present, HEAD_DIM)
    return _accumulate(state, peak, tl.exp2(state.peak - origin), shares, v)


@triton.jit
def finish(state: Running) -> tuple[tl.tensor, ...]:
    """The output and its natural log-sum-exp: zeros and -inf for a row that saw no key."""
    total = tl.where(state.total == 0, 1.0, state.total)
    return state.weighted * (1 / total)[:, None], (state.peak + tl.log2(total)) / LOG2_E


@triton.jit
def _accumulate(state: Running, peak: tl.tensor, decay: tl.tensor, shares: tl.tensor, v: tl.tensor) -> Running:
    weighted = _dot(shares.to(v.dtype), v, state.weighted * decay[:, None])
    return Running(peak, state.total * decay + tl.sum(shares, 1), weighted)


@triton.jit
def _scores(queries: Queries, k: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    scores = _dot(queries.tile, tl.trans(k), None)
    if SOFTCAP:
        scores = _tanh(scores * queries.squash)
    return scores


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, addend: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # The interpreter multiplies the bits of bfloat16 as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, addend, input_precision="ieee")  # The default would round float32 to TF32.


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The closed form cancels near zero, where a large cap puts every score, so a series takes over there."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    return tl.where(square < 1 / 25, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
