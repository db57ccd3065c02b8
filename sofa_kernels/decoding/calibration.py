"""Post-hoc calibration over a fixed set of answers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..checks import check_choice, readable
from .arguments import checked_references

_FLOOR = torch.finfo(torch.float32).tiny


def calibrate(probs: Tensor, ref_probs: Tensor | Sequence[Tensor], normalize: str = "softmax") -> Tensor:
    """Divide the labels' probabilities by those that the model gives without the image.

    Args:
        probs: [..., labels]. A row need not add up to 1: it is normalised first, as is each reference.
        ref_probs: a tensor of the same shape, or a list of them, which are averaged.
        normalize: how the ratios become probabilities: "softmax" as in the paper, or "linear", which divides them by
            their sum. Both give the same winner.

    Returns:
        [..., labels] in float32, or in float64 if `probs` is.
    """
    check_choice("normalize", normalize, ("softmax", "linear"))
    if not isinstance(probs, Tensor):
        raise TypeError(f"probs must be a tensor, got {type(probs).__name__}")
    if probs.dim() == 0 or probs.shape[-1] == 0:
        raise ValueError(f"probs must have shape [..., labels] with at least one label, got {list(probs.shape)}")
    references = [_normalised("ref_probs", x) for x in checked_references("ref_probs", ref_probs, "probs", probs)]
    log_prior = torch.stack(references).mean(0).clamp(min=_FLOOR).log()
    probs = _normalised("probs", probs)
    log_ratio = probs.log() - log_prior
    return (log_ratio.exp() if normalize == "softmax" else log_ratio).softmax(-1).to(probs.dtype)


def _normalised(name: str, probs: Tensor) -> Tensor:
    probs = probs.to(torch.promote_types(probs.dtype, torch.float32))
    total = probs.sum(-1, keepdim=True)
    valid = (probs >= 0).all(-1, keepdim=True) & (total > 0) & total.isfinite()
    if readable(probs) and not valid.all():
        row = probs[~valid.squeeze(-1)][0]
        raise ValueError(f"{name} must be finite, at least 0 and not all 0 in each row, got {row.detach()}")
    return torch.where(valid, probs / total, math.nan)
