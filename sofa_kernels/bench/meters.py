"""Clocks and memory gauges that mean the same on every device."""

import contextlib
import ctypes
import platform
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Call = Callable[[], Any]


@dataclass
class Peak:
    bytes: int | None = None


@dataclass(frozen=True)
class Lap:
    """Returned by a call that times the part of itself that counts, such as the decode steps of a `generate`."""

    seconds: float
    output: Any


def time_calls(call: Call, repeats: int, device: torch.device) -> float:
    """Wall-clock seconds a call, the host's share included."""
    _wait(device)
    began = time.perf_counter()
    laps = []
    for _ in range(repeats):
        if isinstance(result := call(), Lap):
            laps.append(result.seconds)
        del result  # So that the next call can reuse its memory.
    _wait(device)
    return (sum(laps) if laps else time.perf_counter() - began) / repeats


def time_once(call: Call, device: torch.device) -> tuple[Any, float]:
    """What the call returned, and how long all of it took."""
    returned = []
    seconds = time_calls(lambda: returned.append(call()), 1, device)
    return returned[0], seconds


class Replay:
    """A prepared call as a CUDA graph replay, which takes the host out of the time.

    It is captured on the first call, so that compiling counts as that call's time and not as preparation.
    """

    def __init__(self, prepare: Callable[[], Call]) -> None:
        self.eager = prepare()
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Any:
        if self._graph is None:
            self.eager()
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._result = self.eager()
        self._graph.replay()
        return self._result


@contextlib.contextmanager
def peak_memory(device: torch.device) -> Iterator[Peak]:
    """The most memory in use inside the block, above what was in use before. None where it cannot be read."""
    peak = Peak()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(device) - before
    elif device.type == "cpu" and _reset_resident_peak():
        before = _resident_peak()
        yield peak
        peak.bytes = max(0, _resident_peak() - before)
    else:
        yield peak


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _reset_resident_peak() -> bool:
    if platform.libc_ver()[0] != "glibc":
        return False
    ctypes.CDLL(None).malloc_trim(0)  # Freed pages that malloc holds on to would hide new use.
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def _resident_peak() -> int:
    return int(re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024
