"""The host side of the Triton back end: lay the tensors out as the kernels need, and launch them."""

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from ..problem import ALIGNED_ELEMENTS, Problem, is_aligned
from .kernel import attention_kernel
from .prepare import pack_images_kernel, real_keys_kernel
from .tiles import Tiles

_NO_WINDOW = 2**31 - 1
_MAX_PROGRAMS = 2**31 - 1
_MAX_TOKEN_STRIDE = 2**31 // 512  # Keeps the offsets inside any tile within 32 bits.
_PACK_BLOCK = 32
_MASK_BLOCK = 2048


def launch(problem: Problem, tiles: Tiles) -> tuple[Tensor, Tensor]:
    out, lse = problem.new_outputs()
    q = problem.q if problem.softmax_scale >= 0 else -problem.q
    target = _aligned(out)
    with torch.cuda.device(q.device if q.is_cuda else -1):
        _attend(problem, _aligned(q), _aligned(problem.k), _aligned(problem.v), target, lse, tiles)
    if target is not out:
        out.copy_(target[..., : out.shape[3]])
    return out, lse


def _attend(problem: Problem, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, tiles: Tiles) -> None:
    batch, heads, queries, head_dim = q.shape
    plan, key_mask, q_offsets, k_offsets = (None if x is None else x.contiguous() for x in problem[4:8])
    dims = {"HEAD_DIM": head_dim, "BLOCK_DIM": max(16, triton.next_power_of_2(head_dim))}
    plan_args = (*_by_row(plan), 0 if plan is None else plan.stride(1))

    image_args: tuple[Tensor | int | None, ...] = (None, None, 0, 0)
    if plan is not None:
        image_k, image_v = k.new_empty(k.shape), k.new_empty(k.shape)
        image_args = (image_k, image_v, *_strided(image_k)[1:3])
        slots = _slots(problem, k.shape[2], _PACK_BLOCK)
        pack_images_kernel[_grid(batch, k.shape[1], slots)](
            *(*_strided(k), *_strided(v), *image_args, *plan_args, plan.shape[2]),
            *(k_offsets, problem.rows, k.shape[1], k.shape[2], slots),
            **dims,
            BLOCK=_PACK_BLOCK,
        )

    real_keys = None
    if key_mask is not None:
        key_mask = key_mask.view(torch.uint8)
        real_keys = key_mask.new_empty((key_mask.shape[0], 3), dtype=torch.int32)
        real_keys_kernel[(key_mask.shape[0],)](*_by_row(key_mask), real_keys, k.shape[2], BLOCK=_MASK_BLOCK)

    scale, softcap = abs(problem.softmax_scale), problem.softcap
    slots = _slots(problem, queries, tiles.queries)
    attention_kernel[_grid(batch, heads, slots)](
        *(*_strided(q), *_strided(k), *_strided(v), *_strided(out), *image_args, lse),
        *(*_by_row(problem.sigma), *plan_args, *_by_row(key_mask), *_by_row(real_keys), q_offsets, k_offsets),
        rows=problem.rows,
        heads=heads,
        group=heads // k.shape[1],
        q_tokens=queries,
        k_tokens=k.shape[2],
        slots=slots,
        window=min(problem.window or _NO_WINDOW, _NO_WINDOW),
        scale=softcap or scale,
        squash=scale / softcap if softcap else 0.0,
        WITHIN=problem.within if plan is not None else "causal",
        CAUSAL=problem.causal,
        SOFTCAP=softcap is not None,
        **dims,
        BLOCK_Q=tiles.queries,
        BLOCK_K=tiles.keys,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )


def _aligned(x: Tensor) -> Tensor:
    """`x` itself if the kernel can prefetch from it, or else a copy that it can."""
    if spare := -x.shape[3] % ALIGNED_ELEMENTS:
        x = pad(x, (0, spare))
    if is_aligned(x) and x.stride(2) <= _MAX_TOKEN_STRIDE:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _strided(x: Tensor) -> tuple[Tensor, int, int, int]:
    batch, head, token, _ = x.stride()
    return x, batch // ALIGNED_ELEMENTS, head // ALIGNED_ELEMENTS, token // ALIGNED_ELEMENTS


def _by_row(x: Tensor | None) -> tuple[Tensor | None, int]:
    """A side input and its stride from row to row. A single row serves them all."""
    return x, 0 if x is None or x.shape[0] == 1 else x.stride(0)


def _slots(problem: Problem, tokens: int, block: int) -> int:
    """Programs for each head; see `find_tile`."""
    return tokens // block + problem.rows if problem.packed else triton.cdiv(tokens, block)


def _grid(batch: int, heads: int, slots: int) -> tuple[int]:
    """One axis only: CUDA's other two end at 65,535."""
    if batch * heads * slots > _MAX_PROGRAMS:
        raise ValueError(f"batch x heads x tiles may be up to {_MAX_PROGRAMS}, got {batch} x {heads} x {slots}")
    return (batch * heads * slots,)
