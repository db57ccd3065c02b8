"""The Triton back end. Triton is imported on first use, so that the package imports without it."""

from torch import Tensor

from ... import triton_support
from ..problem import Problem
from . import tiles


def unavailable(problem: Problem, by_name: bool) -> str | None:
    device = problem.q.device
    reason = problem.beyond_kernels() or triton_support.unavailable(device, allow_interpreter=by_name)
    if reason is None and tiles.family(architecture := triton_support.architecture(device)) is None:
        return f"Triton emits no matrix instructions for {architecture}"
    return reason


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    from .launch import launch

    q = problem.q
    return launch(problem, tiles.choose(triton_support.architecture(q.device), q.dtype, q.shape[3]))
