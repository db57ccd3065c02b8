"""Where a program's tile lies: its sequence, its head, and its place in memory."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..problem import ALIGNED_ELEMENTS

# The host passes strides in units of this many elements. Multiplying them out here proves 16-byte alignment to the
# compiler, with no variant compiled for each stride's divisibility.
STRIDE_UNIT = tl.constexpr(ALIGNED_ELEMENTS)


class Tokens(NamedTuple):
    """One head of one sequence: [tokens, head_dim] with unit stride along head_dim."""

    first: tl.tensor
    stride: tl.tensor


def unspecialised(function: triton.JITFunction) -> triton.JITFunction:
    """`triton.jit`, with one binary for any integers and any address of the side inputs (the lower-case pointers)."""
    hints = function.__annotations__
    integers = [name for name, hint in hints.items() if hint is tl.int32 or hint is tl.int64]
    side_inputs = [name for name, hint in hints.items() if hint is tl.tensor and not name[0].isupper()]
    return triton.jit(function, do_not_specialize=integers, do_not_specialize_on_alignment=side_inputs)


@triton.jit
def find_tile(
    offsets: tl.tensor, rows: tl.tensor, heads: tl.tensor, slots: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's batch index, sequence, head and tile. Late tiles see the most keys, so they start first."""
    program = tl.program_id(0)
    slot = slots - 1 - program % slots
    head = program // slots % heads
    batch = program // slots // heads
    row = batch
    if offsets is not None:
        # Sequence r owns the slots from offsets[r] // BLOCK + r, so at most one slot a sequence is idle.
        beyond = rows
        while beyond - row > 1:
            middle = (row + beyond) // 2
            reached = tl.load(offsets + middle) // BLOCK + middle <= slot
            row = tl.where(reached, middle, row)
            beyond = tl.where(reached, beyond, middle)
        slot -= tl.load(offsets + row) // BLOCK + row
    return batch.to(tl.int64), row.to(tl.int64), head.to(tl.int64), slot


@triton.jit
def extent(offsets: tl.tensor, row: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, ...]:
    """A sequence's first token and length."""
    start = tl.zeros([], tl.int32)
    if offsets is not None:
        start = tl.load(offsets + row)
        tokens = tl.load(offsets + row + 1) - start
    return start.to(tl.int64), tokens


@triton.jit
def tokens_of(tensor: tl.tensor, strides: tl.tuple, batch: tl.tensor, head: tl.tensor, start: tl.tensor) -> Tokens:
    first = tensor + (batch * strides[0] + head * strides[1] + start * strides[2]) * STRIDE_UNIT
    return Tokens(first, strides[2] * STRIDE_UNIT)


@triton.jit
def tile_pointers(tokens: Tokens, start: tl.tensor, BLOCK: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tensor:
    """The tile's corner is a 64-bit offset. The host keeps offsets inside a tile within 32 bits."""
    inside = tl.arange(0, BLOCK)[:, None] * tokens.stride + tl.arange(0, BLOCK_DIM)[None, :]
    return tokens.first + start.to(tl.int64) * tokens.stride + inside


@triton.jit
def load_tile(pointers: tl.tensor, present: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tensor:
    """Zeros stand in for absent tokens and for columns past the head dim. `present` is None for a whole tile."""
    columns = (tl.arange(0, pointers.shape[1]) < HEAD_DIM)[None, :]
    if present is not None:
        tile = tl.load(pointers, present[:, None] & columns, other=0.0)
    elif pointers.shape[1] != HEAD_DIM:
        tile = tl.load(pointers, columns, other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def store_tile(pointers: tl.tensor, tile: tl.tensor, present: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    columns = (tl.arange(0, pointers.shape[1]) < HEAD_DIM)[None, :]
    tl.store(pointers, tile.to(pointers.dtype.element_ty), present[:, None] & columns)
