"""Checks on the values inside a call's tensors: an error on the CPU, and NaN with no sync on other devices."""

import math

import torch
from torch import Tensor

from .. import plan as planning
from ..checks import check_values
from .problem import Problem


def raise_if_invalid(problem: Problem) -> None:
    check_values("sigma", problem.sigma, 0, 1)
    if problem.plan is not None and problem.plan.numel() and min(problem.plan[:, planning.RANK, 0].tolist()) < 0:
        row = int(planning.invalid_rows(problem.plan).nonzero()[0])
        raise ValueError(f"spans of row {row} overlap, interleave or leave the sequence")
    for name, offsets, tokens in _packings(problem):
        if not _ascends(offsets, tokens):
            raise ValueError(f"{name} must rise from 0 to at most the {tokens} packed tokens, got {offsets}")
    if problem.plan is not None and problem.cu_seqlens_k is not None:
        lengths = problem.cu_seqlens_k.diff()
        for row in _misfits(problem.plan, lengths).nonzero().flatten().tolist():
            raise ValueError(
                f"spans (length {problem.plan.shape[2]}) must cover sequence {row} of {int(lengths[row])} keys, "
                "and have no image past its end"
            )


def with_safe_packing(problem: Problem) -> Problem:
    """Turn faults in a packed batch into NaN sigmas, and its offsets into ones that cannot leave the tensors."""
    if problem.cu_seqlens_q is None or problem.cu_seqlens_k is None:
        return problem
    packings = _packings(problem)
    sound = _ascends(*packings[0][1:]) & _ascends(*packings[1][1:])
    # With broken offsets no token has a row, so the first row takes them all.
    after_first = torch.arange(problem.rows + 1, device=sound.device, dtype=torch.int32).clamp(max=1)
    offsets_q, offsets_k = (torch.where(sound, offsets, after_first * tokens) for _, offsets, tokens in packings)
    if problem.plan is not None:
        sound = sound & ~_misfits(problem.plan, offsets_k.diff())
    sigma = torch.where(sound, problem.sigma, math.nan)
    return problem._replace(sigma=sigma, cu_seqlens_q=offsets_q, cu_seqlens_k=offsets_k)


def sigma_in_range(sigma: Tensor) -> Tensor:
    return (sigma >= 0) & (sigma <= 1)


def invalid_rows(problem: Problem) -> Tensor:
    """[rows or 1] bool: the rows whose result is NaN."""
    invalid = ~sigma_in_range(problem.sigma)
    return invalid if problem.plan is None else invalid | planning.invalid_rows(problem.plan)


def _packings(problem: Problem) -> list[tuple[str, Tensor, int]]:
    if problem.cu_seqlens_q is None or problem.cu_seqlens_k is None:
        return []
    return [
        ("cu_seqlens_q", problem.cu_seqlens_q, problem.q.shape[2]),
        ("cu_seqlens_k", problem.cu_seqlens_k, problem.k.shape[2]),
    ]


def _ascends(offsets: Tensor, tokens: int) -> Tensor:
    return (offsets[0] == 0) & (offsets[-1] <= tokens) & (offsets[1:] >= offsets[:-1]).all()


def _misfits(plan: Tensor, lengths: Tensor) -> Tensor:
    """The sequences that are longer than the plan, or end before their last image does."""
    past_end = torch.arange(plan.shape[2], device=plan.device) >= lengths[:, None]
    return (lengths > plan.shape[2]) | (past_end & (plan[:, planning.IMAGE] >= 0)).any(1)
