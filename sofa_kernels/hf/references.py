"""The prompts that show what a model would say without its images."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from ..checks import check_choice, check_integer
from ..plan import TEXT
from ..spans import equal_runs
from .families import family_of, find_image_ids, unknown_family
from .finders import Prompt, Run
from .inputs import CACHE_NAMES, PIXELS, given_image_ids, may_hold_images, padding_mask, sequence_in
from .parts import unwrap
from .strippers import without

TEXT_REFERENCES = ("none", "unk", "both")
REFERENCES = (*TEXT_REFERENCES, "vcd", "noise", "zeros", "ones")
VCD_STEPS = 1000


def reference_inputs(
    model: Any,
    inputs: Mapping[str, Any],
    reference: str = "none",
    processor: Any = None,
    vcd_step: int = 500,
    unk_token_id: int | None = None,
) -> list[dict[str, Any]]:
    """Model inputs for the reference: one batch, or two for "both". Noise comes from torch's global generator."""
    return Reference.checked(unwrap(model), reference, processor, vcd_step, unk_token_id).inputs(inputs)


@dataclass(frozen=True)
class Reference:
    model: Any
    kind: str
    processor: Any
    vcd_step: int
    unk_token_id: int

    @classmethod
    def checked(cls, model: Any, kind: str, processor: Any, vcd_step: int, unk_token_id: int | None) -> "Reference":
        check_choice("reference", kind, REFERENCES)
        check_integer("vcd_step", vcd_step, 0, VCD_STEPS - 1)
        if unk_token_id is None and kind in ("unk", "both"):
            unk_token_id = tokenizer_of(model, processor, "unk_token_id= or processor=").unk_token_id
            if unk_token_id is None:
                raise ValueError(
                    f"reference={kind!r} needs an unk token, which this tokenizer lacks; pass unk_token_id="
                )
        if unk_token_id is not None:
            check_integer("unk_token_id", unk_token_id, 0, model.config.get_text_config().vocab_size - 1)
        return cls(model, kind, processor, vcd_step, unk_token_id or 0)

    def inputs(self, inputs: Mapping[str, Any]) -> list[dict[str, Any]]:
        if inputs.get("reference_ids") is not None:
            return [self._text_batch(self._given_rows(inputs["reference_ids"]), inputs)]
        if inputs.get("input_ids") is None:
            raise ValueError("a reference is made from input_ids, and this call has none; pass reference_ids=")
        if self.kind not in TEXT_REFERENCES:
            return [self._with_other_pixels(inputs)]
        kinds = ("none", "unk") if self.kind == "both" else (self.kind,)
        return [self._text_batch(self._without_images(inputs, kind), inputs) for kind in kinds]

    def _without_images(self, inputs: Mapping[str, Any], kind: str) -> list[list[int]]:
        input_ids, family = inputs["input_ids"], family_of(self.model.config)
        real = padding_mask(self.model, inputs).bool().cpu()
        rows = [row[keep].tolist() for row, keep in zip(input_ids.cpu(), real, strict=True)]
        if kind == "none" and family is not None:
            return family.strip(Prompt(rows, inputs, self.model, self.processor))
        if inputs.get("image_spans") is not None:
            image_ids = given_image_ids(inputs["image_spans"], *input_ids.shape)
        elif family is None and may_hold_images(inputs):
            raise ValueError(unknown_family(self.model.config, "reference_ids="))
        else:
            image_ids = find_image_ids(self.model, inputs, self.processor)
        kept = int(kind == "unk")
        for row, (numbers, keep) in enumerate(zip(image_ids, real, strict=True)):
            extents = _extents(numbers[keep].tolist())
            for start, _ in extents:
                rows[row][start] = self.unk_token_id
            rows[row] = without(rows[row], [(start + kept, end) for start, end in extents])
        return rows

    def _given_rows(self, reference_ids: Any) -> list[list[int]]:
        if not isinstance(reference_ids, (Tensor, list, tuple)):
            raise TypeError(f"reference_ids must be a tensor or a list of rows, got {type(reference_ids).__name__}")
        padded = isinstance(reference_ids, Tensor) and len(reference_ids) > 1
        pad = self.model.generation_config.pad_token_id if padded else None
        rows = []
        for row in map(torch.as_tensor, reference_ids):
            if row.dim() != 1:
                raise ValueError(f"reference_ids must have one row of token ids for each prompt, got a row {row}")
            tokens = row.tolist()
            for token in tokens:
                check_integer("each of reference_ids", token, 0, self.model.config.get_text_config().vocab_size - 1)
            real = [place for place, token in enumerate(tokens) if token != pad]
            rows.append(tokens[real[0] : real[-1] + 1] if real else [])
        return rows

    def _text_batch(self, rows: list[list[int]], inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Left-padded to the longest of these rows, which is far short of the prompt with its images."""
        if not all(rows):
            raise ValueError(f"row {rows.index([])} of the reference has no tokens; add text to its prompt")
        # Under a device_map logits return to where their inputs were, so the reference starts beside the prompt.
        prompt = sequence_in(inputs)
        length, device = max(map(len, rows)), (self.model if prompt is None else prompt).device
        mask = torch.tensor([[0] * (length - len(row)) + [1] * len(row) for row in rows], device=device)
        input_ids = torch.tensor([row[:1] * (length - len(row)) + row for row in rows], device=device)
        batch = {"input_ids": input_ids, "attention_mask": mask}
        if (types := inputs.get("token_type_ids")) is not None and inputs.get("input_ids") is not None:
            # Gemma 3 marks its images with these. PaliGemma marks a causal suffix, which ends both prompts alike.
            placeholders = inputs["input_ids"] == getattr(self.model.config, "image_token_id", TEXT)
            suffix = (types.bool() & ~placeholders & padding_mask(self.model, inputs).bool()).sum(1, keepdim=True)
            batch["token_type_ids"] = (torch.arange(length, device=device) >= length - suffix.to(device)).long()
        return batch

    def _with_other_pixels(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        pixels = {name: self._replace(name, inputs[name]) for name in PIXELS if inputs.get(name) is not None}
        has_placeholders = any(Prompt(inputs["input_ids"].tolist(), inputs, self.model).runs())
        if not pixels and (has_placeholders or may_hold_images(inputs)):
            raise ValueError(f"reference={self.kind!r} replaces pixel_values, and this call has none")
        return {name: value for name, value in inputs.items() if name not in CACHE_NAMES} | pixels

    def _replace(self, name: str, pixels: Tensor) -> Tensor:
        if self.kind in ("zeros", "ones"):
            replaced = torch.full_like(pixels, self.kind == "ones", memory_format=torch.contiguous_format)
        else:
            signal = vcd_signal(self.vcd_step) if self.kind == "vcd" else 0.0
            noise = torch.randn(pixels.shape, device=pixels.device)
            if getattr(self.model, "_device_mesh", None) is not None:
                noise = _from_first_rank(noise, self.model)
            replaced = (signal**0.5 * pixels.float() + (1 - signal) ** 0.5 * noise).to(pixels.dtype)
        if name == "pixel_values" and pixels.dim() == 5:
            # Idefics takes an all-zero tile for padding. Padding must stay so, and a real tile must not become so:
            # it keeps one value at float16's smallest.
            if self.kind == "zeros":
                replaced[..., 0, 0, 0] = 2**-24
            replaced *= pixels.flatten(2).any(2)[..., None, None, None]
        return replaced


def vcd_signal(step: int) -> float:
    """The share of an image's variance that is left after `step` steps of VCD's diffusion noise."""
    betas = torch.linspace(-6, 6, VCD_STEPS, dtype=torch.float64).sigmoid() * (0.005 - 1e-5) + 1e-5
    return (1 - betas).cumprod(0)[step].item()


def tokenizer_of(model: Any, processor: Any, remedy: str) -> Any:
    """The processor's tokenizer, or else the one saved with the model."""
    if processor is not None:
        return getattr(processor, "tokenizer", processor)
    if not model.name_or_path:
        raise ValueError(f"this model was not loaded from a checkpoint, so its tokenizer is unknown; pass {remedy}")
    try:
        return AutoTokenizer.from_pretrained(model.name_or_path)
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"cannot load a tokenizer from {model.name_or_path!r}; pass {remedy}") from error


def _from_first_rank(noise: Tensor, model: Any) -> Tensor:
    """Tensor-parallel ranks each hold a part of one model, so they must all see the same noise."""
    mesh = model._device_mesh
    group = (mesh if mesh.ndim == 1 else mesh["tp"]).get_group()
    shared = noise.to(model.device)
    torch.distributed.broadcast(shared, group=group, group_src=0)
    return shared.to(noise.device)


def _extents(image_ids: list[int]) -> list[Run]:
    """From each image's first token to its last."""
    extents: dict[int, Run] = {}
    for number, (start, end) in equal_runs(image_ids):
        if number != TEXT:
            extents[number] = extents.get(number, (start, end))[0], end
    return list(extents.values())
