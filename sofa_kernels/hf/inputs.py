"""Reading a model call's keyword arguments, the same way on every supported version of transformers."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from ..plan import INVALID
from ..spans import ImageSpans

CACHE_NAMES = ("cache", "past_key_values")
CACHE = next(n for n in CACHE_NAMES if n in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters)
PIXELS = ("pixel_values", "pixel_values_videos")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def by_name(function: Callable, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, with the positional ones under their names."""
    if not args:
        return dict(kwargs)
    signature = inspect.signature(function)
    signature.bind_partial(*args, **kwargs)
    return dict(zip(signature.parameters, args, strict=False)) | kwargs


def cache_in(inputs: Mapping[str, Any]) -> Any:
    cache = inputs.get("cache")
    return inputs.get("past_key_values") if cache is None else cache


def cached_length(inputs: Mapping[str, Any]) -> int:
    cache = cache_in(inputs)
    return 0 if cache is None else int(cache.get_seq_length())


def sequence_in(inputs: Mapping[str, Any]) -> Any:
    """The embeddings or else the ids: [batch, length, ...], or None."""
    embeddings = inputs.get("inputs_embeds")
    return inputs.get("input_ids") if embeddings is None else embeddings


def unseen_length(inputs: Mapping[str, Any]) -> int:
    """How many cached tokens a `generate` call leaves out of its ids, which it shows by a longer mask."""
    mask = inputs.get("attention_mask")
    return 0 if mask is None else max(mask.shape[-1] - sequence_in(inputs).shape[1], 0)


def has_pixels(inputs: Mapping[str, Any]) -> bool:
    return any(inputs.get(name) is not None for name in PIXELS) or bool(inputs.get("mm_encoder_outputs"))


def may_hold_images(inputs: Mapping[str, Any]) -> bool:
    """For a model of unknown family: whether the call has anything beyond text tokens."""
    names = (name for name, value in inputs.items() if value is not None and not isinstance(value, (int, str)))
    return has_pixels(inputs) or any(re.search("pixel|image|video|vision|patch|embeds", name) for name in names)


def refuse_packing(positions: Tensor | None) -> None:
    """Flash attention reads positions that restart as several sequences in one row."""
    if positions is not None and positions.dim() == 3:
        # Qwen stacks the text positions on three image axes, which do step back.
        positions = positions[0] if len(positions) == 4 else None
    if positions is not None and (positions.diff() < 0).any():
        raise ValueError("position_ids restart, but packed sequences are not supported here; pad the batch instead")


def setting(model: Any, call: Mapping[str, Any], name: str) -> Any:
    """A `generate` option as it will apply: from the call, else its generation_config, else the model's."""
    if name in call:
        return call[name]
    chosen = getattr(call.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if chosen is None else chosen


def padding_mask(model: Any, call: Mapping[str, Any]) -> Tensor:
    """The call's attention mask, or the one that `generate` infers: it hides a pad token that is not an end token."""
    if call.get("attention_mask") is not None:
        return call["attention_mask"]
    input_ids, pad, ends = call["input_ids"], setting(model, call, "pad_token_id"), setting(model, call, "eos_token_id")
    if pad is None or (ends is not None and int(pad) in torch.as_tensor(ends).flatten().tolist()):
        return torch.ones_like(input_ids)
    return (input_ids != int(pad)).long()


def given_image_ids(spans: Any, batch: int, length: int) -> Tensor:
    """A caller's `image_spans` as [batch, length] image numbers on the CPU."""
    if isinstance(spans, (list, tuple)):
        spans = ImageSpans.from_lists(spans, length)
    if not isinstance(spans, ImageSpans):
        raise TypeError(f"image_spans must be ImageSpans or a list of spans for each row, got {type(spans).__name__}")
    if spans.length != length or spans.batch not in (1, batch):
        raise ValueError(f"image_spans must cover {batch} rows of {length} tokens, cached ones included, got {spans}")
    image_ids = spans.image_ids.cpu()
    for row in (image_ids == INVALID).any(1).nonzero().flatten().tolist():  # Spans made on a GPU come unchecked.
        raise ValueError(f"image_spans of row {row} overlap, interleave or leave the sequence")
    return image_ids.expand(batch, length)


def left_padded(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The same batch with its padding on the left, so that every row's last position is its last token."""
    mask = inputs.get("attention_mask")
    if mask is None or mask[:, -1].all():
        return dict(inputs)
    order = mask.long().argsort(dim=1, stable=True)
    moved = dict(inputs)
    for name in ("input_ids", "inputs_embeds", "attention_mask", "position_ids", *TOKEN_TYPES):
        if (value := inputs.get(name)) is not None:
            moved[name] = torch.take_along_dim(value, order[..., None] if name == "inputs_embeds" else order, 1)
    if (spans := inputs.get("image_spans")) is not None:
        moved["image_spans"] = ImageSpans.from_image_ids(given_image_ids(spans, *mask.shape).gather(1, order.cpu()))
    return moved
