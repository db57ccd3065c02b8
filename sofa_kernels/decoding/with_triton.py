"""The back end for a GPU without the CUDA build: the contrast in Triton, and the draw in plain PyTorch."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import triton_support
from ..checks import PerRow
from . import portable
from .arguments import check_row_values


def unavailable(device: torch.device, by_name: bool) -> str | None:
    return triton_support.unavailable(device, allow_interpreter=by_name)


def contrast(logits: Tensor, references: Sequence[Tensor], alpha: PerRow, beta: PerRow) -> Tensor:
    from .triton_kernel import launch  # Importing Triton is slow, and it may be absent.

    check_row_values(alpha=alpha, beta=beta)
    out = logits.new_empty(logits.shape, dtype=torch.float32)
    if out.numel():
        with torch.cuda.device(logits.device) if logits.is_cuda else contextlib.nullcontext():
            launch(out, logits, references, alpha, beta)
    return out


def sample(logits: Tensor, references: Sequence[Tensor], alpha: PerRow, beta: PerRow, *sampling: PerRow) -> Tensor:
    return portable.draw(contrast(logits, references, alpha, beta), *sampling)  # type: ignore[arg-type]
