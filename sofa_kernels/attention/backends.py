"""Which back end serves a call, and why.

A back end is a module with `unavailable(problem, by_name)`, which gives a reason or None, and `attend(problem)`,
which takes a checked, non-empty problem and fills `problem.new_outputs()`.
"""

from types import ModuleType

from ..checks import check_choice
from . import cpu, gpu, portable, stock
from .problem import Problem

MODULES: dict[str, ModuleType] = {"triton": gpu, "cpu": cpu, "torch": stock, "portable": portable}
NAMES = ("auto", "triton", "cpu", "portable")


def choose(problem: Problem, backend: str) -> tuple[str, dict[str, str]]:
    """The back end to use, and the reason for passing over each one that `auto` likes better."""
    check_choice("backend", backend, NAMES)
    if backend != "auto":
        if reason := MODULES[backend].unavailable(problem, True):
            raise ValueError(f"backend={backend!r} cannot serve this call: {reason}")
        return backend, {}
    passed_over: dict[str, str] = {}
    for name in ("cpu", "torch") if problem.q.is_cpu else ("torch", "triton"):
        reason = MODULES[name].unavailable(problem, False)
        if reason is None:
            return name, passed_over
        passed_over[name] = reason
    return "portable", passed_over
