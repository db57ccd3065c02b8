"""The native back end: the C library's CPU and CUDA kernels.

A decode step is over in microseconds, so the structs of sofa_kernels/vdd.h are packed as bytes, which takes a fraction
of the time of filling in ctypes structures.
"""

import ctypes
import functools
import mmap
import struct
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import native
from ..checks import PerRow

_CPU, _CUDA = 0, 1
_OWN_MAPPING_BYTES = 32 << 20  # From here up, glibc maps new memory for every allocation.
_CONTRAST = struct.Struct("qq" + "Pqi" * 3 + "0P" + "fP" * 2)  # sofa_vdd_contrast
_SAMPLING = struct.Struct("fP" + "qP" + "fP" + "P")  # sofa_vdd_sampling
_LAUNCH = struct.Struct("iiPPN")  # sofa_vdd_launch

_STRUCT, _POINTER = ctypes.c_char_p, ctypes.c_void_p
_SIGNATURES = {
    "sofa_vdd_logits": (_STRUCT, _POINTER, ctypes.c_int64, _STRUCT),
    "sofa_vdd_sample": (_STRUCT, _STRUCT, _POINTER, _STRUCT),
}


def unavailable(device: torch.device, by_name: bool) -> str | None:
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        return f"the native kernels run on CPUs and NVIDIA GPUs, not on {device}"
    reason = native.unavailable_reason()
    if reason or device.type == "cpu":
        return reason
    with torch.cuda.device(device):
        return native.text("sofa_last_error") if native.function("sofa_vdd_check_cuda")() else None


def contrast(logits: Tensor, references: Sequence[Tensor], alpha: PerRow, beta: PerRow) -> Tensor:
    out = torch.empty_like(logits, dtype=torch.float32, memory_format=torch.contiguous_format)
    shape, address = logits.shape, out.data_ptr()
    if out.nbytes >= _OWN_MAPPING_BYTES and out.is_cpu:
        _ask_for_huge_pages(address, out.nbytes)
    _call("sofa_vdd_logits", logits, shape, _pack_contrast(logits, shape, references, alpha, beta), address, shape[1])
    return out


def sample(
    logits: Tensor,
    references: Sequence[Tensor],
    alpha: PerRow,
    beta: PerRow,
    temperature: PerRow,
    top_k: PerRow,
    top_p: PerRow,
    uniform: Tensor,
) -> Tensor:
    shape, tokens = logits.shape, torch.empty_like(uniform, dtype=torch.int64)
    contrast = _pack_contrast(logits, shape, references, alpha, beta)
    sampling = _SAMPLING.pack(*_parameter(temperature), *_parameter(top_k), *_parameter(top_p), uniform.data_ptr())
    _call("sofa_vdd_sample", logits, shape, contrast, sampling, tokens.data_ptr())
    return tokens


def _pack_contrast(
    logits: Tensor, shape: torch.Size, references: Sequence[Tensor], alpha: PerRow, beta: PerRow
) -> bytes:
    fields: list[float] = [shape[0], shape[1]]
    for matrix in (logits, *references):
        fields += matrix.data_ptr(), matrix.stride()[0], native.DTYPE_CODES[matrix.dtype]
    if len(references) == 1:
        fields += 0, 0, 0
    return _CONTRAST.pack(*fields, *_parameter(alpha), *_parameter(beta))


def _parameter(value: Any) -> tuple[float, int]:
    return (value, 0) if type(value) in (float, int) else (0, value.data_ptr())


def _ask_for_huge_pages(address: int, size: int) -> None:
    """Fresh 4 KiB pages take several times longer to fault in than to fill. It is a hint, so a refusal is ignored."""
    if sys.platform == "linux":
        skipped = -address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(_POINTER(address + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE)


def _call(name: str, logits: Tensor, shape: torch.Size, *arguments: bytes | int) -> None:
    if logits.is_cpu:
        device, threads, stream = _CPU, torch.get_num_threads(), 0
    elif (index := logits.get_device()) == torch.cuda.current_device():
        device, threads, stream = _CUDA, 0, torch._C._cuda_getCurrentRawStream(index)
    else:
        with torch.cuda.device(index):
            return _call(name, logits, shape, *arguments)
    function, size = _plan(name, device, threads, shape)
    # torch's allocator keeps a freed block for this stream, so the workspace may die before the kernel has run.
    workspace = logits.new_empty(size, dtype=torch.uint8) if size else None
    launch = _LAUNCH.pack(device, threads, stream, 0 if workspace is None else workspace.data_ptr(), size)
    if status := function(*arguments, launch):
        native.check(status)


@functools.lru_cache(maxsize=1024)
def _plan(name: str, device: int, threads: int, shape: torch.Size) -> tuple[Any, int]:
    """The C function, and the bytes of workspace that it needs."""
    sizes = ctypes.c_int64, ctypes.c_int64
    workspace_bytes = native.function(f"{name}_workspace", *sizes, _STRUCT, restype=ctypes.c_size_t)
    return native.function(name, *_SIGNATURES[name]), workspace_bytes(*shape, _LAUNCH.pack(device, threads, 0, 0, 0))
