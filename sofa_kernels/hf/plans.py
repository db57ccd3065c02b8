"""What SoFA does in one call, and whether a cache that was filled earlier can take part in it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..plan import TEXT

_START_AFRESH = "pass the whole conversation, with all its images, and no cache (or a cache of text before any image)"


@dataclass(frozen=True)
class Settings:
    sigma: float | tuple[float, ...]
    layers: frozenset[int]
    within: str | None
    blend: str
    isolate: bool
    backend: str

    def effect(self, several_images: bool) -> tuple | None:
        """All that decides the keys of a prompt with images. None if they are the stock model's."""
        silent = not self.isolate and not (any(self.sigma) if isinstance(self.sigma, tuple) else self.sigma)
        if not self.layers or (self.within is None and (silent or not several_images)):
            return None
        return self.sigma, self.layers, self.within, self.blend, self.isolate

    def rule(self, batch: int, device: torch.device, own_within: str) -> dict[str, Any]:
        """Arguments for `sofa_attention`. Under beams the batch has each row several times."""
        sigma: Any = self.sigma
        if isinstance(sigma, tuple):
            sigma = torch.tensor(sigma, device=device).repeat_interleave(batch // len(sigma))
        return {"sigma": sigma, "within": self.within or own_within, "blend": self.blend, "isolate": self.isolate}


@dataclass(frozen=True)
class CachedImages:
    """Left on each cache that we fill: the stretch that its images cover, and what shaped their keys."""

    start: int
    end: int
    several: bool
    effect: tuple | None


@dataclass
class Plan:
    """Travels with a forward pass's keyword arguments, down to every attention layer."""

    settings: Settings
    image_ids: Tensor
    """[batch, prompt length], by key position. Cached tokens count as text."""
    images: CachedImages | None
    """What the cache holds once the prompt is in it."""
    active: bool
    """Whether attention differs from the stock model's."""
    delivered: bool = False


def make_plan(settings: Settings, new_ids: Tensor, cache: Any, past: int, cached_text_only: bool) -> Plan:
    """Plan the tokens that follow `past` cached ones. `cached_text_only` is True if the call itself proves that."""
    cached = _check_cache(settings, cache, past, cached_text_only)
    image_ids = torch.nn.functional.pad(new_ids, (past, 0), value=TEXT)
    columns = (image_ids != TEXT).any(0).nonzero().flatten().tolist()
    if not columns:
        return Plan(settings, image_ids, cached, active=False)
    several = cached is not None or bool((image_ids > 0).any())
    effect = settings.effect(several)
    if cached is not None and effect is not None:
        raise ValueError(
            "under SoFA a new image changes the keys of the images before it, and those are already in the cache; "
            + _START_AFRESH
        )
    images = CachedImages(cached.start if cached else columns[0], columns[-1] + 1, several, effect)
    return Plan(settings, image_ids, images, active=effect is not None)


def _check_cache(settings: Settings, cache: Any, past: int, text_only: bool) -> CachedImages | None:
    """The images in the cache, which must be as these settings would have left them."""
    if not past or text_only:
        return None
    images = getattr(cache, "sofa_images", CachedImages(0, past, several=True, effect=None))
    if images is None or past <= images.start:
        return None
    if images.effect != settings.effect(images.several):
        raise ValueError(f"the cache was filled without SoFA, or with another sigma or settings; {_START_AFRESH}")
    if images.effect is not None and past < images.end:
        raise ValueError(f"the cache was cropped among its images, which had seen the later ones; {_START_AFRESH}")
    return images
