"""Two small kernels that run before the attention kernel."""

import triton.language as tl

from .layout import STRIDE_UNIT, extent, find_tile, load_tile, store_tile, tile_pointers, tokens_of, unspecialised
from .ranges import POSITION, RANK, Plan, look_up


# fmt: off
@unspecialised
def pack_images_kernel(
    K: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_token: tl.int32,
    V: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_token: tl.int32,
    ImageK: tl.tensor, ImageV: tl.tensor, image_batch: tl.int64, image_head: tl.int64,
    plans: tl.tensor, plan_row: tl.int64, plan_field: tl.int64, plan_length: tl.int32,
    k_offsets: tl.tensor, rows: tl.int32, kv_heads: tl.int32, k_tokens: tl.int32, slots: tl.int32,
    HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    # fmt: on
    """Copy each sequence's image keys and values side by side, so that the image walk reads whole tiles."""
    batch, row, head, tile = find_tile(k_offsets, rows, kv_heads, slots, BLOCK)
    start, length = extent(k_offsets, row, k_tokens)
    plan = Plan(plans + row * plan_row, plan_field, tl.minimum(length, plan_length))
    count = look_up(plan, RANK, plan.length - 1, 0)
    first = tile * BLOCK
    if first >= count:
        return
    index = first + tl.arange(0, BLOCK)
    present = index < count
    source = look_up(plan, POSITION, index, 0).to(tl.int64)

    sources = (
        tokens_of(K, (k_batch, k_head, k_token), batch, head, start),
        tokens_of(V, (v_batch, v_head, v_token), batch, head, start),
    )
    targets = (ImageK, ImageV)
    for side in tl.static_range(2):
        pointers = sources[side].first + source[:, None] * sources[side].stride + tl.arange(0, BLOCK_DIM)[None, :]
        target = tokens_of(targets[side], (image_batch, image_head, HEAD_DIM // STRIDE_UNIT), batch, head, start)
        gathered = load_tile(pointers, present, HEAD_DIM)
        store_tile(tile_pointers(target, first, BLOCK, BLOCK_DIM), gathered, present, HEAD_DIM)


@unspecialised
def real_keys_kernel(
    key_mask: tl.tensor, key_mask_row: tl.int64, real_keys: tl.tensor, length: tl.int32, BLOCK: tl.constexpr
) -> None:
    """For each row: the first real key, the first pad after it, and the end of the last real key."""
    row = tl.program_id(0).to(tl.int64)
    key_mask += row * key_mask_row
    start = tl.zeros([BLOCK], tl.int32) + length
    gap = start
    stop = tl.zeros([BLOCK], tl.int32)
    for first in range(0, length, BLOCK):
        j = first + tl.arange(0, BLOCK)
        real = tl.load(key_mask + j, j < length, other=0) != 0
        pad_follows = tl.load(key_mask + j + 1, j + 1 < length, other=0) == 0
        start = tl.where(real, tl.minimum(start, j), start)
        gap = tl.where(real & pad_follows, tl.minimum(gap, j + 1), gap)
        stop = tl.where(real, j + 1, stop)
    tl.store(real_keys + row * 3, tl.min(start, 0))
    tl.store(real_keys + row * 3 + 1, tl.min(gap, 0))
    tl.store(real_keys + row * 3 + 2, tl.max(stop, 0))
