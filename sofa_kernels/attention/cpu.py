"""The binding to the C library's CPU attention."""

import ctypes
from ctypes import c_double, c_float, c_int32, c_int64, c_void_p

import torch
from torch import Tensor

from .. import native
from .. import plan as planning
from .problem import WITHIN, Problem


class Arguments(ctypes.Structure):
    """`sofa_attention_args`, from sofa_kernels/attention.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("q", "k", "v", "out", "lse")),
        *((f"{name}_strides", c_int64 * 3) for name in ("q", "k", "v", "out", "lse")),
        *((name, c_int64) for name in ("batch", "heads", "kv_heads", "query_length", "key_length", "head_dim")),
        ("query_starts", c_void_p),
        ("key_starts", c_void_p),
        ("spans", c_void_p),
        ("span_count", c_int64),
        ("spans_stride", c_int64),
        ("image_ids", c_void_p),
        ("image_ids_stride", c_int64),
        ("key_mask", c_void_p),
        ("key_mask_stride", c_int64),
        ("sigmas", c_void_p),
        ("sigmas_stride", c_int64),
        ("window", c_int64),
        ("scale", c_double),
        ("softcap", c_double),
        ("sigma", c_float),
        *((name, c_int32) for name in ("within", "unmasked", "dtype", "threads")),
    )


def unavailable(problem: Problem, by_name: bool) -> str | None:
    """Why this back end cannot (or, unless asked for `by_name`, should not) serve the call, or None."""
    if not problem.q.is_cpu:
        return f"it takes CPU tensors, got {problem.q.device}"
    return problem.beyond_kernels() or native.unavailable_reason()


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    out, lse = problem.new_outputs()
    # These names keep any copies alive until the call returns.
    q, k, v = map(_with_unit_stride, problem[:3])
    key_mask, plan, query_starts, key_starts = (
        table if table is None else _with_unit_stride(table)
        for table in (problem.key_mask, problem.plan, problem.cu_seqlens_q, problem.cu_seqlens_k)
    )
    tensors = (q, k, v, out, lse)
    arguments = Arguments(
        *[tensor.data_ptr() for tensor in tensors],
        *[(_row_stride(tensor), *tensor.stride()[1:3]) for tensor in tensors],
        batch=problem.rows,
        heads=q.shape[1],
        kv_heads=k.shape[1],
        query_length=q.shape[2],
        key_length=k.shape[2],
        head_dim=q.shape[3],
        sigmas=problem.sigma.data_ptr(),
        sigmas_stride=_row_stride(problem.sigma),
        window=min(problem.window or 0, k.shape[2]),
        scale=problem.softmax_scale,
        softcap=problem.softcap or 0,
        within=WITHIN.index(problem.within),
        unmasked=not problem.causal,
        dtype=native.DTYPE_CODES[q.dtype],
        threads=torch.get_num_threads(),
    )
    if not problem.return_lse:
        arguments.lse = None
    if plan is not None:
        arguments.image_ids = plan.data_ptr() + planning.IMAGE * plan.stride(1) * plan.element_size()
        arguments.image_ids_stride = _row_stride(plan)
    if key_mask is not None:
        arguments.key_mask, arguments.key_mask_stride = key_mask.data_ptr(), _row_stride(key_mask)
    if query_starts is not None and key_starts is not None:
        arguments.query_starts, arguments.key_starts = query_starts.data_ptr(), key_starts.data_ptr()
    native.check(native.function("sofa_attention_cpu", ctypes.POINTER(Arguments))(arguments))
    return out, lse


def fma_limit(dtype: torch.dtype) -> float:
    """The measured FLOP/s, on torch's threads, of the multiply-add instruction that the kernel uses for `dtype`."""
    gflops = c_double()
    measure = native.function("sofa_attention_cpu_limit", c_int32, c_int32, ctypes.POINTER(c_double))
    native.check(measure(native.DTYPE_CODES[dtype], torch.get_num_threads(), gflops))
    return gflops.value * 1e9


def _with_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _row_stride(tensor: Tensor) -> int:
    """A single row serves every sequence, whether by broadcast or because they are packed in it."""
    return tensor.stride(0) if tensor.shape[0] > 1 else 0
