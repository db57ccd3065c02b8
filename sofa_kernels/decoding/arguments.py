"""What the VDD ops accept, and the one form in which every back end gets it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..checks import PerRow, check_device, check_integer, check_number, check_per_row, check_tensor, check_values
from ..native import DTYPE_CODES

MAX_BATCH = MAX_VOCAB = 2**24
FUSED_REFERENCES = 2

_LARGEST = 3.4e38  # Parameters are float32.
UPPER_BOUNDS = {"alpha": _LARGEST, "beta": 1, "temperature": _LARGEST, "top_k": 2**63 - 1, "top_p": 1}
"""Each parameter runs from 0 to its bound."""


def checked_references(name: str, references: Tensor | Sequence[Tensor], of_name: str, of: Tensor) -> Sequence[Tensor]:
    """One tensor or several, each with the shape and device of `of`."""
    if isinstance(references, Tensor):
        references = (references,)
    elif not isinstance(references, (list, tuple)):
        raise TypeError(f"{name} must be a tensor or a list of tensors, got {type(references).__name__}")
    elif not references:
        raise ValueError(f"{name} must hold at least one tensor, got none")
    for reference in references:
        if not isinstance(reference, Tensor):
            raise TypeError(f"{name} must be a tensor or a list of tensors, got a list of {type(reference).__name__}")
        if reference.shape != of.shape:
            raise ValueError(f"{name} has shape {list(reference.shape)} but {of_name} has {list(of.shape)}")
        check_device(name, reference, of_name, of.device)
    return references


def checked_logits(logits: Tensor, ref_logits: Tensor | Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The logits and one or two references, each of a kernel's dtype and with its tokens side by side."""
    check_tensor("logits", logits, "batch, vocab")
    batch, vocab = logits.shape
    if batch > MAX_BATCH or not 1 <= vocab <= MAX_VOCAB:
        raise ValueError(f"logits must have at most {MAX_BATCH} rows of 1 to {MAX_VOCAB} tokens, got {[batch, vocab]}")
    references = [_dense_rows("ref_logits", x) for x in checked_references("ref_logits", ref_logits, "logits", logits)]
    if len(references) > FUSED_REFERENCES:
        references = [mean_reference(references)]
    return _dense_rows("logits", logits), references


def mean_reference(references: Sequence[Tensor]) -> Tensor:
    total = sum(references[1:], references[0].float())
    return total / len(references) if len(references) > 1 else total


def checked_parameter(name: str, value: PerRow, logits: Tensor) -> PerRow:
    """A number, or a contiguous [batch] tensor on the logits' device: int64 for top_k, otherwise float32."""
    integer, bound = name == "top_k", UPPER_BOUNDS[name]
    if type(value) is (int if integer else float) and 0 <= value <= bound:
        return value
    if not isinstance(value, Tensor):
        (check_integer if integer else check_number)(name, value, 0, bound)
        return int(value) if integer else float(value)
    batch = logits.shape[0]
    check_per_row(name, value, batch)
    if integer and value.is_floating_point():
        raise TypeError(f"{name} must hold integers, got {value.dtype}")
    if not value.is_cpu:
        check_device(name, value, "logits", logits.device)
    elif not logits.is_cpu:
        check_values(name, value, 0, bound)
    value = value.to(logits.device, torch.int64 if integer else torch.float32)
    return (value if value.shape == (batch,) else value.expand(batch)).contiguous()


def check_row_values(**parameters: PerRow) -> None:
    """Raise on a bad value in a CPU tensor, as the native library does for itself."""
    for name, value in parameters.items():
        if isinstance(value, Tensor):
            check_values(name, value, 0, UPPER_BOUNDS[name])


def as_rows(value: PerRow, logits: Tensor) -> Tensor:
    """A checked parameter as a tensor, with no copy from the host."""
    if isinstance(value, Tensor):
        return value
    dtype = torch.int64 if isinstance(value, int) else torch.float32
    # torch.compile keeps a factor symbolic, but would compile again for each value given to torch.full.
    return logits.new_ones(logits.shape[0], dtype=dtype) * value


def _dense_rows(name: str, value: Tensor) -> Tensor:
    if value.dtype not in DTYPE_CODES:
        if not value.is_floating_point():
            raise TypeError(f"{name} must hold floating-point numbers, got {value.dtype}")
        value = value.float()
    return value if value.is_contiguous() or value.stride(1) == 1 else value.contiguous()
