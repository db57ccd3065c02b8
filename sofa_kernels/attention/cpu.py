"""The binding to the C library's CPU attention."""

import ctypes
import functools
import struct
from ctypes import c_char_p, c_double, c_int32

import torch
from torch import Tensor

from .. import native
from .. import plan as planning
from . import stock
from .problem import WITHIN, Problem

# `sofa_attention_args` in sofa_kernels/attention.h. A ctypes.Structure would add 8 microseconds a call.
_ARGUMENTS = struct.Struct("5P 15q 6q 2P P2q Pq Pq Pq q 2d f 4i 0P")
_NO_SPANS = (0, 0, 0)
_AMX_FEATURES = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}


def unavailable(problem: Problem, by_name: bool) -> str | None:
    """Why this back end cannot (or, unless asked for `by_name`, should not) serve the call, or None."""
    if not problem.q.is_cpu:
        return f"it takes CPU tensors, got {problem.q.device}"
    if reason := problem.beyond_kernels() or native.unavailable_reason():
        return reason
    if not by_name and _torch_may_be_faster(problem.q.dtype) and not stock.unavailable(problem, by_name):
        return "plain attention is left to torch, which may use matrix instructions on this CPU"
    return None


def _torch_may_be_faster(dtype: torch.dtype) -> bool:
    """Torch can reach Intel's AMX and Arm's matrix extensions, which the kernel does not use."""
    return _has_amx_for(dtype) or not native.has_wide_vectors()


@functools.cache
def _has_amx_for(dtype: torch.dtype) -> bool:
    return dtype in _AMX_FEATURES and torch.cpu.get_capabilities().get(_AMX_FEATURES[dtype], False)


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    out, lse = problem.new_outputs()
    # These names keep any copies alive until the call returns.
    q, k, v = map(_with_unit_stride, problem[:3])
    key_mask, plan, query_starts, key_starts = (
        table if table is None else _with_unit_stride(table)
        for table in (problem.key_mask, problem.plan, problem.cu_seqlens_q, problem.cu_seqlens_k)
    )
    _, heads, queries, head_dim = q.shape
    _, kv_heads, keys, _ = k.shape
    arguments = _ARGUMENTS.pack(
        *(q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(), lse.data_ptr() if problem.return_lse else 0),
        *[stride for tensor in (q, k, v, out, lse) for stride in _strides(tensor, problem.packed)],
        *(problem.rows, heads, kv_heads, queries, keys, head_dim),
        _table(query_starts)[0],
        _table(key_starts)[0],
        *_NO_SPANS,
        *_table(plan, planning.IMAGE),
        *_table(key_mask),
        *_table(problem.sigma),
        min(problem.window or 0, keys),
        problem.softmax_scale,
        problem.softcap or 0,
        0,  # sigma, which the table above replaces
        WITHIN.index(problem.within),
        not problem.causal,
        native.DTYPE_CODES[q.dtype],
        torch.get_num_threads(),
    )
    native.check(native.function("sofa_attention_cpu", c_char_p)(arguments))
    return out, lse


def fma_limit(dtype: torch.dtype) -> float:
    """The measured FLOP/s, on torch's threads, of the multiply-add instruction that the kernel uses for `dtype`."""
    gflops = c_double()
    measure = native.function("sofa_attention_cpu_limit", c_int32, c_int32, ctypes.POINTER(c_double))
    native.check(measure(native.DTYPE_CODES[dtype], torch.get_num_threads(), gflops))
    return gflops.value * 1e9


def _with_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _strides(tensor: Tensor, packed: bool) -> tuple[int, ...]:
    strides = tensor.stride()
    return (0, strides[1], strides[2]) if packed else strides[:3]


def _table(table: Tensor | None, field: int = 0) -> tuple[int, int]:
    """The address of a per-sequence table, or of one of its fields, and its row stride: 0 if one row serves all."""
    if table is None:
        return 0, 0
    offset = field and field * table.stride(1) * table.element_size()
    return table.data_ptr() + offset, table.stride(0) if table.shape[0] > 1 else 0
