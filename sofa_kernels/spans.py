"""`ImageSpans`: where the images are in each row of a batch."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.utils._pytree as pytree
from torch import Tensor

from . import plan as planning
from .checks import check_integer, check_tensor, readable

Span = tuple[int, int, int]


class ImageSpans:
    """The image layout of a batch, planned once and shared by every layer.

    `table` is an integer tensor [batch, spans, 3] of half-open (start, end, image), or [batch, spans, 2] where
    each span is its own image. A span with start == end is an unused slot. A table on the CPU is checked at once.
    One on a GPU is used without a sync, and an invalid row makes that row of the attention NaN.

    The table is read when the object is made. To change the spans under a captured CUDA graph, use `copy_`.
    """

    def __init__(self, table: Tensor, length: int) -> None:
        _check_integers("table", table, "batch, spans, 2 or 3")
        check_integer("length", length, 0, planning.MAX_LENGTH)
        if table.shape[2] not in (2, 3):
            raise ValueError(f"table must have shape [batch, spans, 2 or 3], got {list(table.shape)}")
        if table.shape[2] == 2:
            own_image = torch.arange(table.shape[1], device=table.device).expand(table.shape[:2])
            table = torch.cat([table, own_image[..., None]], 2)
        if readable(table):
            for row, spans in enumerate(table.tolist()):
                _check_row(f"table[{row}]", [tuple(span) for span in spans if span[0] != span[1]], length)
        self._hold(planning.build(planning.table_to_image_ids(table, length)))

    @classmethod
    def from_lists(
        cls, rows: Iterable[Iterable[Sequence[int]]], length: int, device: torch.device | str = "cpu"
    ) -> ImageSpans:
        """One list a row, of (start, end) for a whole image or (start, end, image) for one tile of an image."""
        check_integer("length", length, 0, planning.MAX_LENGTH)
        checked = [_read_row(f"rows[{row}]", spans, length) for row, spans in enumerate(rows)]
        slots = max(map(len, checked), default=0)
        padded = [spans + [(0, 0, 0)] * (slots - len(spans)) for spans in checked]
        table = torch.tensor(padded, dtype=torch.int64, device=device).reshape(len(checked), slots, 3)
        return cls._from_plan(planning.build(planning.table_to_image_ids(table, length)))

    @classmethod
    def from_image_ids(cls, ids: Tensor) -> ImageSpans:
        """From [batch, length] integers: -1 for text, and for an image token any number that names its image."""
        _check_integers("ids", ids, "batch, length")
        check_integer("the length of ids", ids.shape[1], 0, planning.MAX_LENGTH)
        plan = planning.build(ids)
        if readable(plan):
            for row in planning.invalid_rows(plan).nonzero().flatten().tolist():
                spans = [(*run, image) for image, run in equal_runs(ids[row].tolist()) if image != planning.TEXT]
                _check_row(f"ids[{row}]", spans, ids.shape[1])
        return cls._from_plan(plan)

    @property
    def batch(self) -> int:
        return self.plan.shape[0]

    @property
    def length(self) -> int:
        return self.plan.shape[2]

    @property
    def device(self) -> torch.device:
        return self.plan.device

    @property
    def image_ids(self) -> Tensor:
        """[batch, length] int32: -1 for text, else 0, 1, 2... for the images in order. An invalid row is all -2."""
        return self.plan[:, planning.IMAGE].clone()

    def to(self, device: torch.device | str) -> ImageSpans:
        """As for a tensor: these spans themselves if they are on `device`, or else a copy there."""
        plan = self.plan.to(device)
        return self if plan is self.plan else self._from_plan(plan)

    def plan_on(self, device: torch.device) -> Tensor:
        """The plan for the kernels of `device`. A copy is kept, so that a model's layers pay for it once."""
        if device == self.device or torch.compiler.is_compiling():
            return self.plan.to(device)
        if device not in self._copies:
            self._copies[device] = self.plan.to(device)
        return self._copies[device]

    def copy_(self, other: ImageSpans) -> ImageSpans:
        """Take another layout of the same batch and length in place, so that a captured graph sees it."""
        if other.plan.shape != self.plan.shape:
            raise ValueError(f"other must have the same batch and length as {self}, got {other}")
        for plan in (self.plan, *self._copies.values()):
            plan.copy_(other.plan)
        return self

    def __repr__(self) -> str:
        return f"ImageSpans(batch={self.batch}, length={self.length}, device={self.device})"

    @classmethod
    def _from_plan(cls, plan: Tensor) -> ImageSpans:
        spans = object.__new__(cls)
        spans._hold(plan)
        return spans

    def _hold(self, plan: Tensor) -> None:
        self.plan = plan
        self._copies: dict[torch.device, Tensor] = {}


# As a pytree, spans can be an input of an exported program.
pytree.register_pytree_node(
    ImageSpans,
    lambda spans: ([spans.plan], None),
    lambda leaves, _: ImageSpans._from_plan(*leaves),
    serialized_type_name="sofa_kernels.ImageSpans",
    flatten_with_keys_fn=lambda spans: ([(pytree.GetAttrKey("plan"), spans.plan)], None),
)
torch.serialization.add_safe_globals([ImageSpans])


def _check_integers(name: str, value: Tensor, layout: str) -> None:
    check_tensor(name, value, layout)
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, got {value.dtype}")


def _read_row(name: str, row: Iterable[Sequence[int]], length: int) -> list[Span]:
    try:
        spans = [tuple(map(operator.index, span)) for span in row]
    except TypeError:
        raise TypeError(f"{name} must be a list of integer (start, end) or (start, end, image), got {row!r}") from None
    for span in spans:
        if len(span) not in (2, 3):
            raise ValueError(f"{name}: a span is (start, end) or (start, end, image), got {span}")
    unused_label = itertools.count(max([span[2] for span in spans if len(span) == 3] + [-1]) + 1)
    labelled = [(span[0], span[1], span[2] if len(span) == 3 else next(unused_label)) for span in spans]
    _check_row(name, labelled, length)
    return labelled


def equal_runs(values: list[int]) -> Iterator[tuple[int, tuple[int, int]]]:
    """Each stretch of equal values, as (value, (start, end))."""
    start = 0
    for value, group in itertools.groupby(values):
        end = start + len(list(group))
        yield value, (start, end)
        start = end


def _check_row(name: str, spans: list[Span], length: int) -> None:
    previous, seen = (0, 0, -1), set()
    for start, end, image in sorted(spans):
        if not 0 <= start < end <= length:
            raise ValueError(f"{name}: span {(start, end)} must have 0 <= start < end <= length, which is {length}")
        if image < 0:
            raise ValueError(f"{name}: span {(start, end)} has image {image}, but images are numbered from 0")
        if start < previous[1]:
            raise ValueError(f"{name}: spans {previous[:2]} and {(start, end)} overlap")
        if image != previous[2] and image in seen:
            raise ValueError(f"{name}: span {(start, end)} resumes image {image} after another image; they interleave")
        previous = (start, end, image)
        seen.add(image)
