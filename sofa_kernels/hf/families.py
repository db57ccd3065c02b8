"""The table of model families. To serve another model, add a row: `FAMILIES["my_model_type"] = Family(...)`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..plan import TEXT
from ..spans import ImageSpans
from . import finders, strippers
from .finders import Prompt, Rows
from .inputs import may_hold_images
from .parts import unwrap


@dataclass(frozen=True)
class Family:
    """What differs between vision-language models, as far as SoFA and VDD care."""

    find: Callable[[Prompt], Rows] = finders.each_run
    """Each row's images, an image being a list of (start, end). Called only if there are placeholder tokens."""
    strip: strippers.Stripper = strippers.around(0, 0)  # noqa: RUF009
    """Each row's tokens with the images and their wrappers taken out: VDD's reference "none"."""


_ANY_RESOLUTION = Family(finders.any_resolution)
_PIXTRAL = Family(finders.patch_grids, strippers.around(0, 1))
_IDEFICS3 = Family(finders.tiles_then_overview, strippers.between_boundaries)
_QWEN2 = Family(finders.runs_and_frames, strippers.by_id("vision_start_token_id", "vision_end_token_id"))
_QWEN3 = Family(finders.each_run, _QWEN2.strip)

# Keys are `config.model_type`, or "model_type/vision model_type" where the vision tower decides.
FAMILIES: dict[str, Family] = {
    "llava": Family(finders.equal_lengths),
    "llava_next": _ANY_RESOLUTION,
    "llava_onevision": _ANY_RESOLUTION,
    "llava/pixtral": _PIXTRAL,
    "mistral3": _PIXTRAL,
    "idefics2": Family(finders.one_or_five_runs, strippers.around(1, 1)),
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "internvl": Family(finders.each_run, strippers.around(1, 1)),
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
    "gemma3": Family(finders.each_run, strippers.with_blank_lines),
    "instructblip": Family(),
    "paligemma": Family(finders.equal_lengths),
}

_CROSS_ATTENTION = "its images reach the text through cross-attention, so self-attention has no image keys"
NO_SOFA: dict[str, str] = {
    "instructblip": "it takes one image a prompt",
    "paligemma": "its images already attend to each other in both directions",
    "mllama": _CROSS_ATTENTION,
    "idefics": _CROSS_ATTENTION,
}


def family_of(config: Any) -> Family | None:
    vision = getattr(getattr(config, "vision_config", None), "model_type", None)
    return FAMILIES.get(f"{config.model_type}/{vision}") or FAMILIES.get(config.model_type)


def find_spans(model: Any, inputs: Mapping[str, Any], processor: Any = None) -> ImageSpans:
    """Where the images are in the processor's output. The model is not run."""
    image_ids = find_image_ids(unwrap(model), inputs, processor)
    return ImageSpans.from_image_ids(image_ids.to(inputs["input_ids"].device))


def find_image_ids(model: Any, inputs: Mapping[str, Any], processor: Any = None) -> Tensor:
    """[batch, length] on the CPU: -1 for text, else the number of the token's image in its row."""
    input_ids, family = inputs.get("input_ids"), family_of(model.config)
    if input_ids is None:
        raise ValueError("inputs_embeds alone do not show where the images are; pass input_ids or image_spans=")
    image_ids = torch.full(input_ids.shape, TEXT)
    if family is None:
        if may_hold_images(inputs):
            raise ValueError(unknown_family(model.config, "image_spans="))
        return image_ids
    prompt = Prompt(input_ids.tolist(), inputs, model, processor)
    if any(prompt.runs()):
        for row, images in enumerate(family.find(prompt)):
            for number, image in enumerate(images):
                for start, end in image:
                    image_ids[row, start:end] = number
    return image_ids


def unknown_family(config: Any, argument: str) -> str:
    return (
        f"cannot find the images of a {config.model_type!r} model; pass {argument} with each call, "
        "or add a row for it to sofa_kernels.hf.FAMILIES"
    )
