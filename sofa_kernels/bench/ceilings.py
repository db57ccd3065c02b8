"""The most that this device is seen to do, for judging how much of it a kernel uses."""

import functools

import torch

from .. import native
from ..attention import cpu
from .meters import Call, time_calls

_TRIES = 8  # The best one counts: a thread that has just woken may share a core for a while.


@functools.cache
def flops(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of bare multiply-adds on a CPU with the C library, and otherwise of a large matrix product."""
    if device.type == "cpu" and native.unavailable_reason() is None:
        return max(cpu.fma_limit(dtype) for _ in range(_TRIES))
    size = 1024 if device.type == "cpu" else 8192
    x = torch.randn(size, size, device=device, dtype=torch.float32 if device.type == "cpu" else dtype)
    return 2 * size**3 / _best_seconds(lambda: x @ x, device)


@functools.cache
def bandwidth(device: torch.device) -> float:
    """Bytes/s, read plus written, of a copy too large for the caches. Small inputs can exceed it."""
    source, target = torch.ones(2, 2**26, device=device)
    return 2 * source.nbytes / _best_seconds(lambda: target.copy_(source), device)


def _best_seconds(call: Call, device: torch.device) -> float:
    return min(time_calls(call, 2, device) for _ in range(_TRIES))
