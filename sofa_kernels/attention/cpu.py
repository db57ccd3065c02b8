"""The binding to the C library's CPU attention."""

from torch import Tensor

from .problem import Problem


def unavailable(problem: Problem, by_name: bool) -> str | None:
    """Why this back end cannot (or, unless asked for `by_name`, should not) serve the call, or None."""
    return "the C library has no attention kernel"


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    raise NotImplementedError
