"""The prompts that the attention benchmark runs on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..spans import ImageSpans, Span


@dataclass(frozen=True)
class Layout:
    """Rows of images between text, padded on the left to one length."""

    name: str
    rows: list[list[Span]]
    pads: list[int]
    length: int

    def spans(self, device: torch.device) -> ImageSpans:
        return ImageSpans.from_lists(self.rows, self.length, device)

    def key_mask(self, device: torch.device) -> Tensor | None:
        if not any(self.pads):
            return None
        return torch.arange(self.length, device=device) >= torch.tensor(self.pads, device=device)[:, None]

    def causal_pairs(self) -> int:
        return sum((self.length - pad) * (self.length - pad + 1) // 2 for pad in self.pads)

    def visible_pairs(self) -> int:
        """The causal pairs, and each image token's pairs with the tokens of later images."""
        ahead = 0
        for row in self.rows:
            ahead += sum((e - s) * (end - start) for s, e, i in row for start, end, image in row if image > i)
        return self.causal_pairs() + ahead


def prompt(name: str, images: list[int], tokens: int, tiles: int = 1, text: int = 2) -> Layout:
    """A row for each count in `images`. An image is `tiles` spans of `tokens`, and `text` tokens precede it."""
    stride = text + tiles * (tokens + 1)
    lengths = [count * stride + 32 for count in images]
    pads = [max(lengths) - length for length in lengths]
    rows = []
    for count, pad in zip(images, pads, strict=True):
        starts = [(pad + 8 + n * stride + text + tile * (tokens + 1), n) for n in range(count) for tile in range(tiles)]
        rows.append([(start, start + tokens, image) for start, image in starts])
    return Layout(name, rows, pads, max(lengths))


SHORT = prompt("2x56", [2], 56)
MEDIUM = prompt("4x500", [4], 500)
TYPICAL = prompt("8x576", [8], 576)
LONG = prompt("20x576", [20], 576)
COMMON = [
    SHORT,
    prompt("2x576", [2], 576),
    TYPICAL,
    LONG,
    prompt("100x64", [100], 64),
    prompt("4x729 among text", [4], 729, text=1400),
    prompt("4 tiled 17x64", [4], 64, tiles=17),
    prompt("padded 6+3+2x576", [6, 3, 2], 576),
]
GPU_ONLY = [prompt("56x576", [56], 576), prompt("226x576", [226], 576)]
