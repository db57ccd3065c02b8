"""SoFA's settings: `additional_config={"sofa": {...}}` for an engine, `sofa_sigma` for one request."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from ..attention import backends
from ..attention.api import BLENDS
from ..checks import check_choice, check_number


@dataclass(frozen=True)
class Settings:
    sigma: float = 0.5
    layers: list[int] | Literal["all"] | None = None
    blend: str = "weights"
    backend: str = "auto"

    @classmethod
    def from_config(cls, additional_config: Any) -> "Settings":
        given = additional_config.get("sofa", {}) if isinstance(additional_config, dict) else {}
        names = [field.name for field in fields(cls)]
        if not isinstance(given, dict) or given.keys() - names:
            raise ValueError(f'additional_config["sofa"] must be a dict with keys among {names}, got {given!r}')
        settings = cls(**given)
        check_number("sigma", settings.sigma, 0, 1)
        check_choice("blend", settings.blend, BLENDS)
        check_choice("backend", settings.backend, backends.NAMES)
        return settings

    def sigma_for(self, request: Any) -> float:
        extra_args = request.sampling_params.extra_args or {}
        sigma = extra_args.get("sofa_sigma", self.sigma)
        check_number("sofa_sigma", sigma, 0, 1)
        return float(sigma)
