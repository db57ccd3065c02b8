"""Whole models through `generate`: the prompt and the decode step, stock against SoFA and VDD."""

import copy
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..attention.reference import dense_mask
from .harness import Case, Contender, Missing, Settings
from .meters import Call, Lap

SIGMA = 0.5
UNK = 0


@dataclass(frozen=True)
class Method:
    sofa: bool = False
    reference: str | None = None


METHODS = {
    "stock": Method(),
    "SoFA": Method(sofa=True),
    "VDD, one reference": Method(reference="none"),
    "VDD, two references": Method(reference="both"),
}


def cases(settings: Settings) -> Iterator[Case]:
    builders: dict[str, Callable[[Settings], tuple[Any, Any]]] = {"tiny LLaVA, 4 images": _tiny_llava}
    if not settings.quick:
        builders = {f"SmolVLM-256M, {count} images": functools.partial(_smolvlm, images=count) for count in (8, 20)}
        if settings.device.type != "cpu":
            builders["LLaVA-Interleave-7B shape, 8 images"] = _llava_7b
    steps = 8 if settings.device.type == "cpu" else 32
    for name, build in builders.items():
        subject = Subject(functools.partial(build, settings))
        yield Case(f"prefill: {name}", subject.prefill_contenders)
        yield Case(f"decode step: {name}", functools.partial(subject.decode_contenders, steps), steps=steps)


class Subject:
    """A model and one prompt. Its images are encoded once, as no method here touches the vision tower."""

    def __init__(self, build: Callable[[], tuple[Any, Any]]) -> None:
        self._build, self._absence = build, ""
        self._caches: dict[str, Any] = {}
        self.model: Any = None

    def prefill_contenders(self) -> list[Contender]:
        def by_dense_mask() -> Lap:
            with self._dense_masks():
                return self._prefill(Method())

        return [
            *self._contenders(self._prefill),
            Contender("SoFA by dense mask", "scale", functools.partial(self._ready, by_dense_mask)),
        ]

    def decode_contenders(self, steps: int) -> list[Contender]:
        def by_guidance() -> Lap:
            reference = self._references("none")[0]["input_ids"]
            return self._decode(Method(), steps, guidance_scale=2.0, negative_prompt_ids=reference)

        return [
            *self._contenders(functools.partial(self._decode, steps=steps)),
            Contender("guidance_scale: one reference, own pass", "scale", functools.partial(self._ready, by_guidance)),
        ]

    def _contenders(self, run: Callable[[Method], Lap]) -> Iterator[Contender]:
        for name, method in METHODS.items():
            prepare = functools.partial(self._ready, functools.partial(run, method))
            yield Contender(
                name, "peer" if name == "stock" else "ours", prepare, functools.partial(self._check, method)
            )

    def _ready(self, call: Call) -> Call:
        from .. import hf

        if self.model is None and not self._absence:
            try:
                self.model, self.inputs = self._build()
            except OSError as error:  # Offline: do not wait for the hub again for each contender.
                self._absence = str(error)
            else:
                self.images, self.spans = hf.ImageCache(), hf.find_spans(self.model, self.inputs)
        if self._absence:
            raise Missing(self._absence)
        return call

    def _prefill(self, method: Method) -> Lap:
        with self._enabled(method):
            began = self._now()
            output = self._generate(self.inputs, 1)
            return Lap(self._now() - began, output)

    def _decode(self, method: Method, steps: int, **options: Any) -> Lap:
        """The clock runs from the first new token to the last, on a prompt whose cache is at hand."""
        times = []

        def stamp(input_ids: Tensor, scores: Any) -> Tensor:
            times.append(self._now())
            return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

        with self._enabled(method):
            inputs = {"input_ids": self.inputs["input_ids"], **self._cache("sofa" if method.sofa else "stock")}
            if method.reference:
                inputs["image_spans"] = self.spans
            output = self._generate(inputs, steps + 1, stopping_criteria=[stamp], **options)
        return Lap(times[-1] - times[0], output)

    def _generate(self, inputs: Any, tokens: int, **options: Any) -> Any:
        options |= {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        return self.model.generate(**inputs, max_new_tokens=tokens, **options)

    def _check(self, method: Method, lap: Lap) -> None:
        """Against the stock model, with a dense mask for SoFA and a plain pass for each reference."""
        logits = torch.cat(lap.output.logits)
        tokens, steps = lap.output.sequences[:, :-1], len(logits)
        with self._enabled(Method()), ExitStack() as masks:
            if method.sofa:
                masks.enter_context(self._dense_masks())
            cache = self._cache("dense" if method.sofa else "stock")
        expected = self.model(input_ids=tokens[:, -steps:], **cache).logits[0].float()
        spread = expected.std()
        if method.reference:
            answer = tokens[:, self.spans.length :]
            rows = [torch.cat([batch["input_ids"], answer], 1) for batch in self._references(method.reference)]
            priors = [self.model(input_ids=row, logits_to_keep=steps).logits[0].float() for row in rows]
            expected = 2 * expected - torch.stack(priors).mean(0)
        error = float((logits - expected)[logits.isfinite()].abs().mean() / spread)
        allowed = max(40 * torch.finfo(self.model.dtype).eps, 1e-3)
        assert error <= allowed, (
            f"the logits are off by {error:.2g} of their spread, and rounding explains {allowed:.2g}"
        )

    def _cache(self, kind: str) -> dict[str, Any]:
        """A copy of the cache of all the prompt but its last token, filled under whatever is on the first time."""
        from ..hf.inputs import CACHE

        if kind not in self._caches:
            inputs = {**self.inputs, "input_ids": self.inputs["input_ids"][:, :-1], "attention_mask": None}
            self._caches[kind] = self.model(**inputs, use_cache=True, logits_to_keep=1)[CACHE]
        return {CACHE: copy.deepcopy(self._caches[kind])}

    def _references(self, reference: str) -> list[dict[str, Any]]:
        from .. import hf

        return hf.reference_inputs(self.model, self.inputs, reference, unk_token_id=UNK)

    @contextmanager
    def _enabled(self, method: Method) -> Iterator[None]:
        from .. import hf

        with torch.no_grad(), hf.reuse_images(self.model, self.images), ExitStack() as handles:
            if method.sofa:
                handles.enter_context(hf.enable_sofa(self.model, SIGMA))
            if method.reference:
                handles.enter_context(hf.enable_vdd(self.model, method.reference, unk_token_id=UNK))
            yield

    @contextmanager
    def _dense_masks(self) -> Iterator[None]:
        """SoFA as one would write it without a kernel: an N x N bias, built once, for torch's attention."""

        @functools.cache
        def bias(length: int) -> Tensor:
            return dense_mask(self.spans, SIGMA)[..., :length, :length].log().to(self.model.dtype)

        def add_bias(module: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
            return args, kwargs | {"attention_mask": bias(kwargs["hidden_states"].shape[1])}

        with ExitStack() as hooks:
            for layer in self.model.get_decoder().layers[::2]:
                hooks.enter_context(layer.self_attn.register_forward_pre_hook(add_bias, with_kwargs=True))
            yield

    def _now(self) -> float:
        if self.model.device.type != "cpu":
            torch.accelerator.synchronize(self.model.device)
        return time.perf_counter()


def _smolvlm(settings: Settings, images: int) -> tuple[Any, Any]:
    from .. import hf

    model, processor = hf.load_model(device=settings.device, dtype=settings.dtype)
    photos = [hf.open_image(hf.sample_photo(name)) for name in ("chelsea", "coffee")] * (images // 2)
    return model, hf.chat_inputs(model, processor, "Describe each photo.", photos, do_image_splitting=False)


def _llava_7b(settings: Settings) -> tuple[Any, Any]:
    if settings.device.type == "cuda" and torch.cuda.mem_get_info(settings.device)[0] < 36 * 2**30:
        raise Missing("this model and its caches need 36 GiB of free memory")
    text = _sizes(4096, 11008, layers=32, heads=32) | {"vocab_size": 152_064}
    return _random_llava(settings, text, _sizes(1152, 4304, layers=26, heads=16) | {"image_size": 384}, images=8)


def _tiny_llava(settings: Settings) -> tuple[Any, Any]:
    text = _sizes(128, 256, layers=4, heads=2) | {"vocab_size": 1000, "initializer_range": 0.1}
    return _random_llava(settings, text, _sizes(32, 32, layers=1, heads=2) | {"image_size": 112}, images=4)


def _sizes(hidden: int, intermediate: int, layers: int, heads: int) -> dict[str, float]:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


def _random_llava(settings: Settings, text: dict, vision: dict, images: int) -> tuple[Any, Any]:
    """LLaVA-Interleave's make-up, Qwen2 over SigLIP, with random weights: nothing to download."""
    import transformers

    placeholder, side = text["vocab_size"] - 1, vision["image_size"]
    config = transformers.LlavaConfig(
        text_config=text | {"model_type": "qwen2", "num_key_value_heads": text["num_attention_heads"]},
        vision_config=vision | {"model_type": "siglip_vision_model", "patch_size": 14, "vision_use_head": False},
        image_token_index=placeholder,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    dtype = settings.dtype or (torch.float32 if settings.device.type == "cpu" else torch.float16)
    torch.manual_seed(0)
    with settings.device:
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
        model.get_output_embeddings().weight.data[placeholder] = 0  # So that it is never generated.
        tokens = [*range(1, 15), *([placeholder] * (side // 14) ** 2 + [15]) * images, *range(16, 40)]
        return model, {
            "input_ids": torch.tensor([tokens]),
            "pixel_values": torch.randn(images, 3, side, side, dtype=dtype),
        }
