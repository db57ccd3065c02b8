"""`tune`, `robustness` and `sweep` beside the loop over `generate` that a user would write. Every call starts cold."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from .. import hf
from ..evaluation import Example, Runner, robustness, tune
from ..evaluation.orders import SIGMAS
from ..evaluation.settings import SETTINGS
from .harness import Case, Contender, Settings

_NEW_TOKENS = 4
Replies = list[str]


def cases(settings: Settings) -> Iterator[Case]:
    for name, images, ours, plain in (
        ("tune 5 sigmas", 2, _tune, _plain_tune),
        ("robustness 6 orders", 3, _robustness, _plain_robustness),
        ("sweep 49 settings", 1, _sweep, _plain_sweep),
    ):
        for pixels in (64,) if settings.quick else (256, 512):
            contenders = functools.partial(_contenders, settings, pixels, images, ours, plain)
            yield Case(f"{name}, {images} x {pixels} px", contenders)


def _contenders(
    settings: Settings, pixels: int, images: int, *loops: Callable[[Runner, Example], Replies]
) -> list[Contender]:
    photos = tuple(map(hf.sample_photo, list(hf.SAMPLE_PHOTOS)[:images]))
    example = Example(photos, f"Is there a cat in {'any of these images' if images > 1 else 'the image'}?", "yes")
    model, processor = _load(settings, pixels)

    def runner() -> Runner:
        return Runner(model, processor, max_new_tokens=_NEW_TOKENS, progress=False)

    tune(runner(), [Example(photos[:1] * 2, "Is this a warm-up?", "yes")], sigmas=[0.5])
    first: list[Replies] = []

    def agree(replies: Replies) -> None:
        first.append(replies)
        assert replies == first[0], f"the replies {replies} are not those of the plain loop, {first[0]}"

    ours, plain = (functools.partial(lambda loop: loop(runner(), example), loop) for loop in loops)
    return [
        Contender("loop over generate", "peer", lambda: plain, agree),
        Contender("sofa_kernels", "ours", lambda: ours, agree),
    ]


def _load(settings: Settings, pixels: int) -> tuple[Any, Any]:
    """SmolVLM with one square tile an image. The quick form has random weights and few layers."""
    dtype = settings.dtype or (torch.float32 if settings.quick or settings.device.type == "cpu" else torch.float16)
    config = AutoConfig.from_pretrained(hf.DEFAULT_MODEL)
    processor = AutoProcessor.from_pretrained(
        hf.DEFAULT_MODEL,
        do_image_splitting=False,
        size={"longest_edge": 4 * pixels},
        max_image_size={"longest_edge": pixels},
        image_seq_len=(pixels // config.vision_config.patch_size // config.scale_factor) ** 2,
    )
    if not settings.quick:
        return hf.load_model(hf.DEFAULT_MODEL, settings.device, dtype)[0], processor
    small = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config.vision_config.update(small)
    config.text_config.update(small | {"num_key_value_heads": 1, "head_dim": 16})
    return AutoModelForImageTextToText.from_config(config, dtype=dtype).to(settings.device).eval(), processor


def _tune(runner: Runner, example: Example) -> Replies:
    return [row["reply"] for row in tune(runner, [example]).predictions]


def _plain_tune(runner: Runner, example: Example) -> Replies:
    inputs = _inputs(runner, example, example.images)
    replies = []
    for sigma in SIGMAS:
        with hf.enable_sofa(runner.model, sigma):
            replies.append(_generate(runner, inputs, do_sample=False))
    return replies


def _robustness(runner: Runner, example: Example) -> Replies:
    return sorted(row["reply"] for row in robustness(runner, [example], sigmas=[0.5], orders=6).predictions)


def _plain_robustness(runner: Runner, example: Example) -> Replies:
    orders = itertools.permutations(example.images)
    with hf.enable_sofa(runner.model, 0.5):
        return sorted(_generate(runner, _inputs(runner, example, order), do_sample=False) for order in orders)


def _sweep(runner: Runner, example: Example) -> Replies:
    """The two draw different random numbers, so only the setting that draws none is compared."""
    replies = runner.reply(example.images, runner.prompt(example), settings=list(SETTINGS.values()))
    return [dict(zip(SETTINGS, replies, strict=True))["top_k=1"]]


def _plain_sweep(runner: Runner, example: Example) -> Replies:
    inputs = _inputs(runner, example, example.images)
    replies = {name: _generate(runner, inputs, do_sample=True, **vars(rule)) for name, rule in SETTINGS.items()}
    return [replies["top_k=1"]]


def _inputs(runner: Runner, example: Example, images: Sequence[Path]) -> Any:
    return hf.chat_inputs(runner.model, runner.processor, runner.prompt(example), list(map(hf.open_image, images)))


def _generate(runner: Runner, inputs: Any, **options: Any) -> str:
    tokens = runner.model.generate(**inputs, max_new_tokens=_NEW_TOKENS, **options)
    return runner.processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
