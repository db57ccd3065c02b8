"""Encode each image once, however many prompts, orders or settings it appears in."""

import hashlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..checks import check_integer
from .attachment import patch
from .inputs import by_name
from .parts import generator_of, unwrap

_KEPT = ("pooler_output", "deepstack_features")


class ImageCache:
    """One model's image features, by the hash of their pixels. Past `max_bytes` the least recently used go."""

    def __init__(self, max_bytes: int = 2**30) -> None:
        check_integer("max_bytes", max_bytes, 0)
        self.encoded = 0
        """How many images, or tiles where the model takes tiles, went through the vision tower."""
        self._free_bytes = max_bytes
        self._features: OrderedDict[bytes, Any] = OrderedDict()
        self._model: Any = None
        self._lock = threading.Lock()

    def _encode(self, stock: Callable, /, *args: Any, **kwargs: Any) -> Any:
        call = by_name(stock, args, kwargs) | {"return_dict": True}
        parts = [self._features_of(stock, image) for image in _one_by_one(call)]
        if not parts:
            return stock(*args, **kwargs)
        joined = {"pooler_output": _join([part.pooler_output for part in parts])}
        if "deepstack_features" in parts[0]:
            by_layer = zip(*(part.deepstack_features for part in parts), strict=True)
            joined["deepstack_features"] = [_join(layer) for layer in by_layer]
        return _output_like(parts[0], joined)

    def _features_of(self, stock: Callable, image: dict[str, Any]) -> Any:
        key = _digest(image)
        with self._lock:
            if key in self._features:
                self._features.move_to_end(key)
                return self._features[key]
            with torch.no_grad():
                output = stock(**image)
            found = {name: getattr(output, name, None) for name in _KEPT}
            kept = _output_like(output, {name: value for name, value in found.items() if value is not None})
            self.encoded += 1
            self._features[key] = kept
            self._free_bytes -= _size(kept)
            while self._free_bytes < 0:
                self._free_bytes += _size(self._features.popitem(last=False)[1])
            return kept


@contextmanager
def reuse_images(model: Any, cache: ImageCache | None = None) -> Iterator[ImageCache]:
    """Within the block, the vision tower skips pixels that `cache` has seen. For inference, with fixed weights."""
    model, cache = unwrap(model), cache or ImageCache()
    owner = model.base_model if generator_of(model) is model else model
    if not hasattr(owner, "get_image_features"):
        raise ValueError(f"cannot reuse the images of a {model.config.model_type!r} model: it lacks get_image_features")
    if cache._model not in (None, model):
        raise ValueError("cache holds another model's features; make an ImageCache for each model")
    cache._model = model
    with ExitStack() as undo:
        if getattr(owner.get_image_features, "func", None) != cache._encode:  # Else an outer block is serving it.
            patch(undo, owner, "get_image_features", cache._encode)
        yield cache


def _one_by_one(call: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Split a call of `get_image_features` into one call for each image or tile."""
    pixels = call["pixel_values"]
    if (grids := call.get("image_grid_thw")) is not None:
        for patches, grid in zip(pixels.split(grids.prod(1).tolist()), grids.split(1), strict=True):
            yield call | {"pixel_values": patches, "image_grid_thw": grid}
    elif pixels.dim() == 5 and call.get("image_sizes") is None:
        # Idefics: [batch, tiles, ...], where an all-zero tile is padding.
        tiled = {name: call[name] for name in ("pixel_values", "pixel_attention_mask") if call.get(name) is not None}
        for row, tile in pixels.flatten(2).any(2).nonzero().tolist():
            yield call | {name: value[row, tile][None, None] for name, value in tiled.items()}
    else:
        names = ("pixel_values", "image_sizes", "qformer_input_ids", "qformer_attention_mask")
        rows = {name: call[name] for name in names if call.get(name) is not None}
        # OneVision tiles an image only if it is alone in its prompt.
        counts = call.get("batch_num_images")
        company = [] if counts is None else [[min(count, 2)] for count in map(int, counts) for _ in range(count)]
        for row in range(len(pixels)):
            image = call | {name: value[row : row + 1] for name, value in rows.items()}
            yield image | {"batch_num_images": company[row]} if company else image


def _digest(image: dict[str, Any]) -> bytes:
    digest = hashlib.sha256()
    for name, value in sorted(image.items()):
        if isinstance(value, Tensor):
            value = _unpadded(value) if name == "pixel_values" and image.get("image_sizes") is not None else value
            digest.update(f"{name}{value.dtype}{value.shape}".encode())
            digest.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        elif value is not None and name.startswith(("vision_", "image_", "batch_", "interpolate_")):
            digest.update(f"{name}{value}".encode())
    return digest.digest()


def _unpadded(pixels: Tensor) -> Tensor:
    """Without trailing zeros: an image that is padded to a larger neighbour's size is still the same image."""
    for dim in range(1, pixels.dim()) if pixels.any() else ():
        pixels = pixels.narrow(dim, 0, int(pixels.movedim(dim, 0).flatten(1).any(1).nonzero()[-1]) + 1)
    return pixels


def _output_like(output: Any, fields: dict[str, Any]) -> Any:
    """Set one by one: some models hang their features on an output class that has no such field."""
    made = type(output)()
    for name, value in fields.items():
        made[name] = value
    return made


def _join(parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else list(itertools.chain(*parts))


def _size(features: Any) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(list(features.values())))
