"""`enable_sofa`: SoFA in a transformers model, with no change to the code that calls it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..attention import backends
from ..attention.api import BLENDS
from ..attention.problem import WITHIN
from ..checks import PerRow, check_choice, check_number, check_per_row, check_values
from ..plan import TEXT
from .attachment import Handle
from .families import NO_SOFA, family_of, find_image_ids
from .finders import Prompt
from .inputs import (
    by_name,
    cache_in,
    cached_length,
    given_image_ids,
    has_pixels,
    refuse_packing,
    sequence_in,
    setting,
    unseen_length,
)
from .layers import Layers, sofa_layers
from .parts import decoder_of, unwrap
from .plans import Plan, Settings, make_plan


def enable_sofa(
    model: Any,
    sigma: PerRow = 0.5,
    layers: Layers = None,
    processor: Any = None,
    within: str | None = None,
    blend: str = "weights",
    isolate: bool = False,
    backend: str = "auto",
) -> "SofaHandle":
    """Let each image attend to the later ones with weight `sigma`, in `model(...)`, `generate` and pipelines.

    `layers` are decoder layer indices or "all"; the default is every second softmax-attention layer. `within=None`
    keeps the model's own rule inside an image. Only Idefics2 can need `processor`. The other arguments are those of
    `sofa_attention`. Images are found in each call's inputs, unless it passes `image_spans=`.
    """
    model = unwrap(model)
    decoder = decoder_of(model)
    if reason := _refusal(model, decoder):
        raise ValueError(f"SoFA does not apply to this {model.config.model_type!r} model: {reason}")
    if within is not None:
        check_choice("within", within, WITHIN)
    check_choice("blend", blend, BLENDS)
    check_choice("backend", backend, backends.NAMES)
    if not isinstance(isolate, bool):
        raise TypeError(f"isolate must be True or False, got {isolate!r}")
    settings = Settings(_read_sigma(sigma), sofa_layers(decoder.config, layers), within, blend, isolate, backend)
    return SofaHandle(model, settings, processor)


class SofaHandle(Handle):
    """SoFA on one model. Set `sigma` between calls; `remove()` or leaving a `with` block restores the model."""

    method = "sofa"

    def __init__(self, model: Any, settings: Settings, processor: Any) -> None:
        super().__init__(model)
        self._settings, self._processor, self._decoder = settings, processor, decoder_of(model)
        # The base model still sees token ids. The decoder is hooked too, so that no route to it goes unplanned.
        for module in dict.fromkeys([model.base_model, self._decoder]):
            self._undo.callback(module.register_forward_pre_hook(self._before_forward, with_kwargs=True).remove)
        self._undo.callback(self._decoder.register_forward_hook(self._after_decoder, with_kwargs=True).remove)

    @property
    def sigma(self) -> PerRow:
        sigma = self._settings.sigma
        return torch.tensor(sigma) if isinstance(sigma, tuple) else sigma

    @sigma.setter
    def sigma(self, value: PerRow) -> None:
        self._settings = dataclasses.replace(self._settings, sigma=_read_sigma(value))

    @property
    def layers(self) -> list[int]:
        return sorted(self._settings.layers)

    def plan_generation(self, call: Mapping[str, Any]) -> Plan | None:
        """Plan from `generate`'s own arguments: it may encode the images and drop their sizes before any forward."""
        if sequence_in(call) is None:
            return None
        plan = self._plan(call, unseen_length(call))
        chunk = setting(self.model, call, "prefill_chunk_size")
        if plan.active and plan.images and chunk and cached_length(call) + chunk < plan.images.end:
            raise ValueError(
                f"under SoFA all images must be in the first chunk; raise prefill_chunk_size from {chunk} "
                f"to {plan.images.end - cached_length(call)}, or leave it unset"
            )
        return plan

    def _before_forward(self, module: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        if "sofa_plan" in kwargs:
            return None
        call = by_name(module.forward, args, kwargs)
        sequence = sequence_in(call)
        # A text token sees what it always saw, so decode steps are left alone.
        if sequence is None or (sequence.shape[1] == 1 and "image_spans" not in call and not has_pixels(call)):
            return None
        plan = self._plan_forward(call)
        return args, {name: value for name, value in kwargs.items() if name != "image_spans"} | {"sofa_plan": plan}

    def _after_decoder(self, module: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        if (plan := kwargs.get("sofa_plan")) is None:
            return
        if not plan.delivered:
            raise ValueError(
                f"SoFA did not run: this {type(module).__name__} bypassed its attention function. "
                "If you call set_attn_implementation, do so before enable_sofa"
            )
        for value in output.values() if isinstance(output, Mapping) else output:
            if isinstance(value, Cache):
                value.sofa_images = plan.images  # type: ignore[attr-defined]

    @torch.compiler.disable
    def _plan_forward(self, call: Mapping[str, Any]) -> Plan:
        if call.get("attention_mask") is None:
            refuse_packing(call.get("position_ids"))
        return self._plan(call, cached_length(call))

    def _plan(self, call: Mapping[str, Any], unseen: int) -> Plan:
        """Plan a call whose tokens start at position `unseen`; the first of them may be in the cache already."""
        settings, past = self._settings, cached_length(call)
        batch, length = sequence_in(call).shape[:2]
        if isinstance(settings.sigma, tuple):
            check_per_row("sigma", torch.tensor(settings.sigma), batch)
        if (spans := call.get("image_spans")) is not None:
            image_ids = given_image_ids(spans, batch, unseen + length)
            text_only = bool((image_ids[:, :past] == TEXT).all())
            return make_plan(settings, image_ids[:, past:], cache_in(call), past, text_only)
        input_ids = call.get("input_ids")
        if input_ids is None or input_ids.shape[1] != length:
            raise ValueError("inputs_embeds do not show where the images are; pass image_spans= with them")
        cached_ids, new_ids = input_ids.tensor_split([max(past - unseen, 0)], dim=1)
        cached = Prompt(cached_ids.tolist(), call, self.model)
        text_only = not unseen and family_of(self.model.config) is not None and not any(cached.runs())
        if not text_only and any(Prompt(new_ids.tolist(), call, self.model).runs()):
            # The cache's objection comes first: the finder would only complain that the pixels do not match.
            make_plan(settings, torch.zeros(batch, 1, dtype=torch.long), cache_in(call), past, text_only)
        image_ids = find_image_ids(self.model, {**call, "input_ids": new_ids}, self._processor)
        return make_plan(settings, image_ids, cache_in(call), past, text_only)


def _refusal(model: Any, decoder: Any) -> str | None:
    if model.config.model_type in NO_SOFA:
        return NO_SOFA[model.config.model_type]
    if model.config.is_encoder_decoder:
        return "its images go through an encoder, where they already attend to each other"
    if not hasattr(decoder.config, "num_hidden_layers") or not decoder._can_set_attn_implementation():
        return "it has no decoder that uses transformers' attention interface; if it wraps a language model, pass that"
    return None


def _read_sigma(sigma: PerRow) -> float | tuple[float, ...]:
    if not isinstance(sigma, Tensor):
        check_number("sigma", sigma, 0, 1)
        return float(sigma)
    check_per_row("sigma", sigma, max(sigma.numel(), 1))
    values = sigma.detach().double().cpu().flatten()
    check_values("sigma", values, 0, 1)
    return values.item() if len(values) == 1 else tuple(values.tolist())
