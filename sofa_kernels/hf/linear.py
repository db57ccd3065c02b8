"""Linear layers for VDD's shared step on a CPU.

Sharing a pass pays only if a second row costs less than the first. In torch's CPU products of two or three rows it
does not, so those steps use a kernel that fetches each weight once for all rows.
"""

import ctypes
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .. import native
from .attachment import patch

MAX_ROWS = 16
_ARGUMENTS = (ctypes.c_int32, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3, ctypes.c_int32)


def share_weight_reads(undo: ExitStack, model: Any, sharing: Callable[[], bool]) -> None:
    """Route the model's plain CPU linear layers to the kernel, for as long as `sharing()` is true."""
    if not native.has_wide_vectors():
        return
    for layer in model.modules():
        # A layer with a forward of its own belongs to accelerate or to tensor parallelism.
        if type(layer) is nn.Linear and layer.weight.is_cpu and "forward" not in vars(layer):
            patch(undo, layer, "forward", functools.partial(_forward, layer, sharing))


def few_row_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for contiguous CPU tensors of one dtype."""
    outputs, inputs = weight.shape
    out = x.new_empty((*x.shape[:-1], outputs))
    pointers = x.data_ptr(), weight.data_ptr(), None if bias is None else bias.data_ptr(), out.data_ptr()
    sizes = x.numel() // inputs, inputs, outputs
    kernel = native.function("sofa_linear_cpu", *_ARGUMENTS)
    native.check(kernel(native.DTYPE_CODES[x.dtype], *pointers, *sizes, torch.get_num_threads()))
    return out


def _forward(layer: nn.Linear, sharing: Callable[[], bool], stock: Callable, input: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not sharing() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return stock(input)
    weight, bias = layer.weight, layer.bias
    for tensor in (input, weight) if bias is None else (input, weight, bias):
        plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.is_contiguous()
        if not plain or tensor.dtype != input.dtype:
            return stock(input)
    outputs, inputs = weight.shape
    fits = (
        input.shape[-1] == inputs and 0 < input.numel() <= MAX_ROWS * inputs and (bias is None or len(bias) == outputs)
    )
    return few_row_linear(input, weight, bias) if fits and input.dtype in native.DTYPE_CODES else stock(input)
