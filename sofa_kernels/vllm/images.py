"""Where a request's images are, and what that means for chunked prefill and for the prefix cache.

        text   image 1   text   image 2   text   image 3   text
               ^start                            ^last     ^end

Rows in [start, last) attend forward, up to `end`. From `last` on, attention is plain causal. So the step that computes
any of those rows must reach `end`, and every key from `start` on depends on the whole prompt up to `end`.

Nothing here imports vLLM; `request` is its `Request`.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

BlockHasher = Callable[[Any], list[bytes]]


@dataclass(frozen=True)
class Images:
    sigma: float
    spans: tuple[tuple[int, int, int], ...]  # (start, end, image): a tiled image has several
    start: int
    last: int
    end: int

    def looks_ahead(self, start: int, end: int) -> bool:
        """Whether any of the positions [start, end) attends to a later one."""
        return max(start, self.start) < min(end, self.last)

    def chunk_length(self, start: int, offered: int) -> int:
        """How many of the `offered` tokens from `start` may be computed in one step."""
        if self.looks_ahead(start, start + offered) and start + offered < self.end:
            return max(self.start - start, 0)
        return offered

    def check_fits(self, limits: Mapping[str, int]) -> None:
        """Raise if no step can ever hold the images. `limits` maps vLLM's settings to their values, in tokens."""
        needed = self.end - self.start
        if too_low := [f"{name} (now {limit})" for name, limit in limits.items() if limit < needed]:
            raise ValueError(
                f"SoFA computes a prompt from its first image to its last in one step, which here takes {needed} "
                f"tokens. Raise {' and '.join(too_low)} to at least {needed}, or send fewer or smaller images."
            )


def find_images(request: Any, sigma: float) -> Images | None:
    """The request's images, or None if SoFA leaves it unchanged. Raises if the result could not be exact."""
    if sigma == 0:
        return None
    modalities = {item.modality for item in request.mm_features}
    if request.prompt_embeds is not None or "prompt_embeds" in modalities:
        raise ValueError("prompt_embeds do not show SoFA where the images are: send images, or set sofa_sigma to 0")
    if "video" in modalities:
        raise ValueError("SoFA on vLLM cannot tell a video's frames apart: send them as images, or set sofa_sigma to 0")
    places = [item.mm_position for item in request.mm_features if item.modality == "image"]
    if places and request.resumable:
        raise ValueError("SoFA cannot take images as streaming input, as each changes those before it: send one prompt")
    if len(places) < 2:
        return None
    spans = tuple(
        (first, last + 1, image) for image, place in enumerate(places) for first, last in place.extract_embeds_range()
    )
    return Images(sigma, spans, places[0].offset, places[-1].offset, places[-1].offset + places[-1].length)


def salted_hasher(stock: BlockHasher, request: Any, images: Images, block_size: int) -> BlockHasher:
    """vLLM's block hasher, with everything that the first image can see mixed into the block where it starts.

    Each hash covers the one before, so all later blocks follow. Earlier blocks keep their hashes, which a `cache_salt`
    would change: a system prompt stays shared with every other request.
    """
    items = [
        (item.identifier, item.mm_position.offset)
        for item in request.mm_features
        if item.mm_position.offset < images.end
    ]
    salt = repr((images.sigma, images.spans, items, request.prompt_token_ids[: images.end])).encode()
    digest = hashlib.sha256(salt).digest()
    salted_block = images.start // block_size

    def new_hashes(request: Any) -> list[bytes]:
        hashes = stock(request)
        index = salted_block - len(request.block_hashes)
        if not 0 <= index < len(hashes):
            return hashes
        request.block_hashes.extend([*hashes[:index], hashlib.sha256(digest + hashes[index]).digest()])
        return stock(request)

    return new_hashes
