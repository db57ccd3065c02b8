"""SoFA attention for one request's chunk of a step, over vLLM's paged cache. Plain PyTorch, the same on any device.

A slot is vLLM's flat address of one token in the cache, whose shape is [blocks, kv_heads, block_size, 2 * head_size].
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..attention import sofa_attention
from ..spans import ImageSpans
from .images import Images


@dataclass(frozen=True)
class Chunk:
    """Positions [start, end) of one request, as the scheduler sends them to the workers."""

    images: Images
    start: int
    end: int
    block_ids: tuple[list[int], ...]  # for each group of layers that shares a block table


def read_cache(cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values at `slots`, each [tokens, kv_heads, head_size]."""
    block_size = cache.shape[2]
    keys, values = cache[slots // block_size, :, slots % block_size].chunk(2, dim=-1)
    return keys, values


class ChunkAttention:
    """What the layers of one group share for one chunk: its rows in the batch, its slots and its spans.

    It covers the whole chunk if `whole`, and otherwise only the images, leaving the text around them to vLLM.
    """

    def __init__(
        self, chunk: Chunk, group: int, block_size: int, window: int | None, slot_mapping: Tensor, whole: bool
    ) -> None:
        images = chunk.images
        start, end = (chunk.start, chunk.end) if whole else (max(chunk.start, images.start), images.end)
        positions = torch.arange(end)
        if window is not None:
            # Blocks behind the window are freed and may hold NaN. Those keys are masked, so any real one will do.
            positions.clamp_(min=start - window + 1)
        slots = torch.tensor(chunk.block_ids[group])[positions // block_size] * block_size + positions % block_size

        # Each model runner orders the batch in its own way, but only one row writes to a given slot.
        first_row = int((slot_mapping == int(slots[start])).nonzero())
        self.rows = slice(first_row, first_row + end - start)
        self.slots = slots.to(slot_mapping.device)
        self.spans = ImageSpans.from_lists([images.spans], length=end).to(slot_mapping.device)
        self.sigma = images.sigma
        self.window = window

    def __call__(self, query: Tensor, cache: Tensor, output: Tensor, **options: Any) -> None:
        """Fill this chunk's rows of `output`. It and `query` are [tokens, heads, head_size]."""
        q, k, v = (x.transpose(0, 1)[None] for x in (query[self.rows], *read_cache(cache, self.slots)))
        result = sofa_attention(q, k, v, self.spans, sigma=self.sigma, window=self.window, **options)
        output[self.rows] = result[0].transpose(0, 1)
