"""Which tiles of keys a tile of queries visits, and which of those need a mask.

Everything here is scalar arithmetic on scalar loads. Bounds from a reduction over the rows would be simpler, but the
compiler could not prove them equal across threads, and the loop would grow by a sixth.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import plan as planning

RANK, IMAGE_END, POSITION = map(tl.constexpr, (planning.RANK, planning.IMAGE_END, planning.POSITION))


class Walk(NamedTuple):
    """`tiles` tiles from key `start`, cut off at `stop`: `lead` masked ones, then `clear` ones, then masked again."""

    start: tl.tensor
    stop: tl.tensor
    tiles: tl.tensor
    lead: tl.tensor
    clear: tl.tensor


class RealKeys(NamedTuple):
    """Keys [start, gap) are all real, and none is outside [start, stop)."""

    start: tl.tensor
    gap: tl.tensor
    stop: tl.tensor


class Plan(NamedTuple):
    """One row of the plan, of which the first `length` tokens may be read."""

    row: tl.tensor
    field_stride: tl.tensor
    length: tl.tensor


@triton.jit
def look_up(plan: Plan, FIELD: tl.constexpr, index: tl.tensor, outside: tl.constexpr) -> tl.tensor:
    """A field of the plan, clamped so that no value in it can lead outside the sequence."""
    value = tl.load(plan.row + FIELD * plan.field_stride + index, (index >= 0) & (index < plan.length), other=outside)
    if FIELD == POSITION:
        value = tl.minimum(tl.maximum(value, 0), plan.length - 1)
    else:
        value = tl.minimum(tl.maximum(value, outside), plan.length)
    return value


@triton.jit
def causal_walk(top: tl.tensor, bottom: tl.tensor, window: tl.tensor, real: RealKeys, BLOCK: tl.constexpr) -> Walk:
    """For queries at positions `top` to `bottom`: the real keys from the window's edge to the diagonal."""
    start = tl.maximum(real.start, tl.maximum(top + 1, 0) - window)
    clear_start = tl.maximum(start, tl.maximum(bottom + 1, 0) - window)
    return _walk(start, tl.minimum(real.stop, bottom + 1), clear_start, tl.minimum(real.gap, top + 1), BLOCK)


@triton.jit
def image_walk(
    top: tl.tensor,
    bottom: tl.tensor,
    plan: Plan,
    sigma: tl.tensor,
    real: RealKeys,
    WITHIN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Walk:
    """For the same queries: the packed image keys ahead. Its first tile may begin before key 0."""
    count = look_up(plan, RANK, plan.length - 1, 0)
    first, beyond = look_up(plan, RANK, top - 1, 0), look_up(plan, RANK, bottom, 0)
    # Thresholds never fall from one image row to the next, so the first and last such rows bound them all.
    start = _end_of_image(plan, first) if WITHIN == "causal" else first + 1
    clear_start = beyond if WITHIN == "soft" else _end_of_image(plan, beyond - 1)
    stop = tl.where(sigma > 0, count, clear_start if WITHIN == "full" else 0)
    stop = tl.where(beyond > first, tl.minimum(stop, count), 0)
    unpadded = (look_up(plan, POSITION, 0, 0) >= real.start) & (look_up(plan, POSITION, count - 1, 0) < real.gap)
    # Starting early makes the last tile whole, so that only the first few need a mask.
    early = stop - tl.cdiv(tl.maximum(stop - start, 0), BLOCK) * BLOCK
    return _walk(early, stop, clear_start, tl.where(unpadded, stop, early), BLOCK)


@triton.jit
def masked_start(walk: Walk, step: tl.tensor, skipped: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The first key of the `step`-th masked tile, when `skipped` clear tiles are already done."""
    return walk.start + tl.where(step < walk.lead, step, step + skipped) * BLOCK


@triton.jit
def _end_of_image(plan: Plan, packed_index: tl.tensor) -> tl.tensor:
    return look_up(plan, IMAGE_END, look_up(plan, POSITION, packed_index, 0), 0)


@triton.jit
def _walk(
    start: tl.tensor, stop: tl.tensor, clear_start: tl.tensor, clear_stop: tl.tensor, BLOCK: tl.constexpr
) -> Walk:
    """Cover keys [start, stop), given that no pair in [clear_start, clear_stop) needs a mask."""
    lead = tl.cdiv(tl.maximum(clear_start - start, 0), BLOCK)
    clear = tl.maximum(tl.minimum(clear_stop, stop) - start - lead * BLOCK, 0) // BLOCK
    return Walk(start, stop, tl.cdiv(tl.maximum(stop - start, 0), BLOCK), lead, clear)
