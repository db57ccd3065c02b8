"""Argument checks that every op shares. Each error names the argument and its value."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import torch
from torch import Tensor

PerRow = float | Tensor
"""A number for the whole batch, or a tensor with one value a row."""


def check_tensor(name: str, value: object, layout: str) -> None:
    """Require a tensor with one dimension for each name in `layout`, such as "batch, vocab"."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dim() != layout.count(",") + 1:
        raise ValueError(f"{name} must have shape [{layout}], got {list(value.shape)}")


def check_device(name: str, value: Tensor, other: str, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(f"{name} is on {value.device} but {other} is on {device}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_integer(name: str, value: object, low: int, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    _check_bounds(name, value, low, high)  # type: ignore[arg-type]


def check_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> None:
    """Require a finite real number in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    _check_bounds(name, value, low, high)  # type: ignore[arg-type]


def check_per_row(name: str, value: Tensor, rows: int) -> None:
    """Require a tensor with one value, or one for each row."""
    if value.dtype == torch.bool or value.is_complex():
        raise TypeError(f"{name} must hold real numbers, got {value.dtype}")
    if value.dim() > 1 or (value.numel() != 1 and value.numel() != rows):
        raise ValueError(f"{name} must be a number or have shape [{rows}], one value a row, got {list(value.shape)}")


def check_values(name: str, values: Tensor, low: float = -math.inf, high: float = math.inf) -> None:
    """Check the values of a per-row tensor, where that costs no sync. Elsewhere the kernels give NaN rows."""
    if readable(values):
        for row, value in enumerate(values.tolist() if values.dim() else [values.item()]):
            _check_bounds(f"{name}[{row}]" if values.numel() > 1 else name, value, low, high)


def readable(tensor: Tensor) -> bool:
    """Whether Python can look at the tensor's values without a device sync or a graph break."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and type(tensor) in (Tensor, torch.nn.Parameter)


def _check_bounds(name: str, value: float, low: float, high: float) -> None:
    above = value > low if low == -math.inf else value >= low
    below = value < high if high == math.inf else value <= high
    if not (above and below):
        wanted = f"in [{low}, {high}]" if high < math.inf else f"finite and at least {low}"
        raise ValueError(f"{name} must be {'finite' if low == -math.inf else wanted}, got {value}")
