"""What transformers would write into an N x N mask, kept as the few numbers that it is made from."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from ..plan import TEXT
from ..spans import ImageSpans


@dataclass
class Visibility:
    """Stands in for the mask of one kind of layer in one pass. The layer's keys are positions `start` to `end`."""

    batch: int
    start: int
    end: int
    key_mask: Tensor | None = None
    window: int | None = None
    blocks: ImageSpans | None = None
    """Stretches that the model itself makes bidirectional, such as Gemma 3's images."""
    _images: ImageSpans | None = None

    # transformers looks at these two when a prepared mask is passed in again.
    ndim = 4

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.batch, 1, 1, self.end - self.start)

    def images(self, image_ids: Tensor) -> ImageSpans:
        """The pass's images, planned once for all the layers of this kind."""
        if self._images is None:
            self._images = self.spans(image_ids)
        return self._images

    def spans(self, image_ids: Tensor) -> ImageSpans:
        """Spans over this layer's keys, from image numbers by position. Beams repeat a row; later tokens are text."""
        ids = image_ids[:, self.start : self.end].repeat_interleave(self.batch // len(image_ids), 0)
        return ImageSpans.from_image_ids(torch.nn.functional.pad(ids, (0, self.shape[-1] - ids.shape[1]), value=TEXT))


def lean_mask(stock: Callable, *, attention_mask: Any = None, **call: Any) -> Any:
    """A mask function for transformers. One-token steps and rules that we do not know get the stock mask."""
    if isinstance(attention_mask, Visibility):
        return attention_mask
    function = call.get("mask_function", causal_mask_function)
    rule = None if call["q_length"] == 1 else {} if function is causal_mask_function else _read_rule(function)
    if rule is None:
        return stock(attention_mask=attention_mask, **call)
    # int() also takes a copy: a static cache goes on changing its offset tensor.
    visibility = Visibility(call["batch_size"], call["kv_offset"], int(call["q_offset"]) + call["q_length"])
    visibility.window = rule.get("window")
    if "blocks" in rule and (rule["blocks"] != TEXT).any():
        visibility.blocks = visibility.spans(rule["blocks"])
    if attention_mask is not None:
        if attention_mask.shape[1] < visibility.end:
            raise ValueError(
                f"attention_mask must cover {visibility.end} tokens, cached ones included, "
                f"got shape {list(attention_mask.shape)}"
            )
        key_mask = attention_mask[:, visibility.start : visibility.end].expand(visibility.batch, -1)
        if torch.compiler.is_compiling() or not key_mask.all():
            visibility.key_mask = key_mask
    return visibility


@torch.compiler.disable
def _read_rule(function: Callable) -> dict[str, Any] | None:
    """Undo transformers' nesting of mask closures. None unless it is (causal or blocks) and window."""
    if function is causal_mask_function:
        return {}
    maker, held = _opened(function)
    if maker == "remap_positions_for_packed_sequence":
        return _read_rule(held["mask_function"])
    parts = held.get("mask_functions", ())
    if len(parts) != 2:
        return None
    for inner, overlay in (parts, parts[::-1]):
        rule, (kind, values) = _read_rule(inner), _opened(overlay)
        if rule is None:
            continue
        if (maker, kind) == ("or_masks", "blockwise_overlay") and not rule:
            return {"blocks": values["block_sequence_ids"]}
        if (maker, kind) == ("and_masks", "sliding_window_overlay") and "window" not in rule:
            return rule | {"window": values["sliding_window"]}
        # While compiling, transformers adds this overlay whether or not anything is packed.
        if (maker, kind) == ("and_masks", "packed_sequence_mask_function"):
            return None if values["packed_sequence_mask"].any() else rule
    return None


def _opened(function: Callable) -> tuple[str, dict[str, Any]]:
    """The name of the function that made a closure, and the values that it holds."""
    if not inspect.isfunction(function):
        return "", {}
    return function.__qualname__.partition(".")[0], dict(inspect.getclosurevars(function).nonlocals)
