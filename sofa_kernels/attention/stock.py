"""Torch's own fused attention, for the calls that SoFA does not change."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .problem import Problem, is_aligned

_MAX_GRID = 65_535  # Torch's flash kernel puts the batch and the heads on CUDA's short grid axes.


def unavailable(problem: Problem, by_name: bool) -> str | None:
    q, k, v = problem[:3]
    extras = (problem.plan, problem.key_mask, problem.cu_seqlens_q, problem.window, problem.softcap)
    if problem.return_lse or any(extra is not None for extra in extras):
        return "the call is not plain attention"
    if _masks_future(problem) and q.shape[2] != k.shape[2]:
        return "torch aligns its causal mask with the first key, not the last"
    if q.is_cuda and max(q.shape[:2]) <= _MAX_GRID:
        params = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, _masks_future(problem), True)
        fused = all(map(is_aligned, (q, k, v))) and torch.backends.cuda.can_use_flash_attention(params)
    else:
        fused = q.is_cpu and q.stride(3) == k.stride(3) == v.stride(3) == 1
    if not fused or problem.softmax_scale <= 0:
        return "torch has no fused kernel for these tensors"
    return None


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    q, k, v = problem[:3]
    out, lse = problem.new_outputs()
    with torch.autocast(q.device.type, enabled=False):
        result = scaled_dot_product_attention(
            q, k, v, is_causal=_masks_future(problem), scale=problem.scale, enable_gqa=True
        )
    return result if result.stride() == out.stride() else out.copy_(result), lse


def _masks_future(problem: Problem) -> bool:
    return problem.causal and problem.q.shape[2] > 1
