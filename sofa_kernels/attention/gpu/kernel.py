"""The SoFA kernel. A program owns one tile of queries and makes two walks with the same running softmax.

                 keys, in place            image keys, packed
    text    q    #####\\
    image A q    ######\\                   . . . . s s s s s s s
    image B q    #######\\                  . . . . . . . . s s s

The first is ordinary causal attention. The second covers the later image keys, where each row's mask is one
threshold and its weight one number. Tiles that need no mask run first, in two tight loops; the few that do run last.
"""

import triton.language as tl

from .layout import STRIDE_UNIT, extent, find_tile, load_tile, store_tile, tile_pointers, tokens_of, unspecialised
from .ranges import IMAGE_END, POSITION, RANK, Plan, RealKeys, causal_walk, image_walk, look_up, masked_start
from .softmax import LOG2_E, NEVER, Queries, begin, clear_steps, finish, leave_clear, masked_step


# fmt: off
@unspecialised
def attention_kernel(
    Q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_token: tl.int32,
    K: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_token: tl.int32,
    V: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_token: tl.int32,
    Out: tl.tensor, out_batch: tl.int64, out_head: tl.int64, out_token: tl.int32,
    ImageK: tl.tensor, ImageV: tl.tensor, image_batch: tl.int64, image_head: tl.int64,
    lse: tl.tensor,
    sigmas: tl.tensor, sigma_row: tl.int64,
    plans: tl.tensor, plan_row: tl.int64, plan_field: tl.int64,
    key_mask: tl.tensor, key_mask_row: tl.int64, real_keys: tl.tensor, real_keys_row: tl.int64,
    q_offsets: tl.tensor, k_offsets: tl.tensor,
    rows: tl.int32, heads: tl.int32, group: tl.int32, q_tokens: tl.int32, k_tokens: tl.int32, slots: tl.int32,
    window: tl.int32, scale: tl.float32, squash: tl.float32,
    WITHIN: tl.constexpr, CAUSAL: tl.constexpr, SOFTCAP: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    # fmt: on
    # Find this program's queries.
    batch, row, head, tile = find_tile(q_offsets, rows, heads, slots, BLOCK_Q)
    q_start, q_length = extent(q_offsets, row, q_tokens)
    k_start, k_length = extent(k_offsets, row, k_tokens)
    first = tile * BLOCK_Q
    if first >= q_length:
        return
    index = first + tl.arange(0, BLOCK_Q)
    live = index < q_length
    q = tokens_of(Q, (q_batch, q_head, q_token), batch, head, q_start)
    queries = Queries(load_tile(tile_pointers(q, first, BLOCK_Q, BLOCK_DIM), live, HEAD_DIM), scale * LOG2_E, squash)

    # An invalid row reads no key at all, and becomes NaN at the end.
    sigma = tl.load(sigmas + row * sigma_row)
    valid = (sigma >= 0) & (sigma <= 1)
    if plans is not None:
        valid &= tl.load(plans + row * plan_row + RANK * plan_field) >= 0
    k_length = tl.where(valid, k_length, 0)
    real = RealKeys(tl.zeros([], tl.int32), k_length, k_length)
    if key_mask is not None:
        key_mask += row * key_mask_row
        real_keys += row * real_keys_row
        real = RealKeys(tl.load(real_keys), tl.load(real_keys + 1), tl.minimum(tl.load(real_keys + 2), k_length))

    # Lay out the two walks.
    shift = k_length - q_length if CAUSAL else k_length
    position = index + shift
    top, bottom = first + shift, tl.minimum(first + BLOCK_Q, q_length) - 1 + shift
    earlier = causal_walk(top, bottom, window, real, BLOCK_K)
    keys = tokens_of(K, (k_batch, k_head, k_token), batch, head // group, k_start)
    values = tokens_of(V, (v_batch, v_head, v_token), batch, head // group, k_start)
    if plans is not None:
        plan = Plan(plans + row * plan_row, plan_field, k_length)
        later = image_walk(top, bottom, plan, sigma, real, WITHIN, BLOCK_K)
        image_strides = (image_batch, image_head, HEAD_DIM // STRIDE_UNIT)
        image_keys = tokens_of(ImageK, image_strides, batch, head // group, k_start)
        image_values = tokens_of(ImageV, image_strides, batch, head // group, k_start)
        image_end = look_up(plan, IMAGE_END, position, -1)
        log_sigma = tl.where(sigma > 0, tl.log2(tl.where(sigma > 0, sigma, 1.0)), NEVER)

    # The clear tiles.
    state = begin(BLOCK_Q, BLOCK_DIM)
    no_bias = tl.zeros([BLOCK_Q], tl.float32)
    state = clear_steps(state, queries, keys, values, earlier, no_bias, BLOCK_K, HEAD_DIM, SOFTCAP)
    saw_keys = live & (earlier.clear > 0)
    if plans is not None:
        row_bias = tl.where(image_end >= 0, log_sigma, NEVER)
        state = clear_steps(state, queries, image_keys, image_values, later, row_bias, BLOCK_K, HEAD_DIM, SOFTCAP)
        saw_keys |= (image_end >= 0) & (later.clear > 0)

    # The masked tiles, or all the tiles again if the clear steps met logits that they cannot handle.
    state, trusted = leave_clear(state, saw_keys)
    if plans is not None:
        threshold = image_end if WITHIN == "causal" else look_up(plan, RANK, position, 0)
        threshold = tl.where(image_end >= 0, threshold, k_length)
        skipped = tl.where(trusted, later.clear, 0)
        for step in range(later.tiles - skipped):
            key = masked_start(later, step, skipped, BLOCK_K)
            j = key + tl.arange(0, BLOCK_K)
            present = j >= 0
            if key_mask is not None:
                present &= tl.load(key_mask + look_up(plan, POSITION, j, 0)) != 0
            visible = j[None, :] >= threshold[:, None]
            bias = tl.where(j[None, :] < image_end[:, None], 0.0, log_sigma) if WITHIN == "full" else log_sigma
            state = masked_step(
                state, queries, image_keys, image_values, key, present, visible, bias, HEAD_DIM, SOFTCAP
            )
    skipped = tl.where(trusted, earlier.clear, 0)
    for step in range(earlier.tiles - skipped):
        key = masked_start(earlier, step, skipped, BLOCK_K)
        j = key + tl.arange(0, BLOCK_K)
        present = j < earlier.stop
        if key_mask is not None:
            present &= tl.load(key_mask + j, present, other=0) != 0
        # Unsigned, a later key is a huge distance, so one comparison tests both the diagonal and the window.
        visible = (position[:, None] - j[None, :]).to(tl.uint32) < window.to(tl.uint32)
        state = masked_step(state, queries, keys, values, key, present, visible, 0.0, HEAD_DIM, SOFTCAP)

    result, row_lse = finish(state)
    poison = tl.where(valid, 0.0, float("nan"))
    out = tokens_of(Out, (out_batch, out_head, out_token), batch, head, q_start)
    store_tile(tile_pointers(out, first, BLOCK_Q, BLOCK_DIM), result + poison, live, HEAD_DIM)
    tl.store(lse + (batch * heads + head) * q_tokens + q_start + index, row_lse + poison, live)
