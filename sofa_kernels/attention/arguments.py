"""From what users pass to what the op takes."""

import torch
from torch import Tensor

from ..checks import PerRow, check_number, check_per_row, check_values
from ..spans import ImageSpans


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Follow autocast as torch's own attention does: under it, models often hand over q and v in different types."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors)


def plan_of(spans: ImageSpans | None, device: torch.device) -> Tensor | None:
    if spans is None:
        return None
    if not isinstance(spans, ImageSpans):
        raise TypeError(f"spans must be an ImageSpans (see ImageSpans.from_lists) or None, got {type(spans).__name__}")
    return spans.plan_on(device)


def sigma_tensor(sigma: PerRow, rows: int, device: torch.device) -> Tensor:
    """Sigma as float32 [rows or 1]. The kernels read it from memory, since a captured graph freezes scalars."""
    if not isinstance(sigma, Tensor):
        check_number("sigma", sigma, 0, 1)
        if torch.compiler.is_compiling():  # A factor stays symbolic, where a fill value would be compiled in.
            return torch.ones(1, dtype=torch.float32, device=device) * sigma
        return torch.full((1,), float(sigma), dtype=torch.float32, device=device)
    check_per_row("sigma", sigma, rows)
    if sigma.device != device:
        check_values("sigma", sigma, 0, 1)
    return sigma.to(device, torch.float32).reshape(-1)
