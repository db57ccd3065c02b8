"""Tile shapes by architecture.

Every entry compiles for its target and fits its shared memory. They are chosen from register counts and instruction
listings, and none has been timed on a GPU; the GPU report sweeps the alternatives.
"""

from typing import NamedTuple

import torch


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


HEAD_DIMS = (64, 128, 256)
SHARED_MEMORY_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}

_SMALL_MEMORY = (Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3), Tiles(32, 32, 4, 2))

# One entry for each of HEAD_DIMS.
_16_BIT = {
    "sm_80": (Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3), Tiles(64, 32, 8, 2)),
    "sm_86": _SMALL_MEMORY,
    "sm_89": _SMALL_MEMORY,
    "sm_90": (Tiles(128, 128, 8, 3), Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3)),
    "sm_100": (Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3)),
    "sm_120": _SMALL_MEMORY,
    "gfx942": (Tiles(128, 64, 4, 1), Tiles(128, 32, 4, 1), Tiles(64, 32, 4, 1)),
    "interpreter": (Tiles(128, 64, 1, 1),) * 3,
}
# Exact float32 products do not use tensor cores, so small tiles suit every GPU.
_32_BIT = (Tiles(32, 32, 8, 1), Tiles(32, 16, 8, 1), Tiles(16, 16, 8, 1))


def family(architecture: str) -> str | None:
    """The table's row for a device. Unlisted ones take their vendor's most frugal row; None is too old."""
    if architecture in _16_BIT:
        return architecture
    if architecture.startswith("gfx"):
        return "gfx942"
    return "sm_86" if int(architecture.removeprefix("sm_")) >= 80 else None


def choose(architecture: str, dtype: torch.dtype, head_dim: int) -> Tiles:
    row = family(architecture)
    assert row is not None
    entries = _32_BIT if dtype == torch.float32 and row != "interpreter" else _16_BIT[row]
    return next(tiles for limit, tiles in zip(HEAD_DIMS, entries, strict=True) if head_dim <= limit)
