"""Which back end serves a device, and why.

A back end is a module with `unavailable(device, by_name)`, which gives a reason or None, and with `contrast` and
`sample`, which take checked arguments.
"""

import functools
from types import ModuleType

import torch

from ..checks import check_choice
from . import library, portable, with_triton

_MODULES: dict[str, ModuleType] = {"native": library, "triton": with_triton, "portable": portable}


def choose_backend(device: torch.device, backend: str = "auto") -> tuple[str, dict[str, str]]:
    """The back end of both VDD ops on `device`, and the reason for passing over each one that `auto` likes better."""
    check_choice("backend", backend, ("auto", *_MODULES))
    passed_over: dict[str, str] = {}
    for name in _MODULES if backend == "auto" else [backend]:
        reason = _MODULES[name].unavailable(device, backend == name)
        if reason is None:
            return name, passed_over
        passed_over[name] = reason
    raise ValueError(f"backend={backend!r} cannot serve this call: {reason}")


@functools.cache
def module(device: torch.device, backend: str) -> ModuleType:
    return _MODULES[choose_backend(device, backend)[0]]
