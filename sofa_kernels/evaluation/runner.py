"""The one place where measurements meet the model: prompts in, replies out, and nothing computed twice."""

import hashlib
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm

from .. import hf
from ..checks import check_integer
from .answers import INSTRUCTIONS
from .decoding import GREEDY, Contrast, Setting, decode
from .examples import Example
from .store import Store, digest, weights_digest

T = TypeVar("T")
Sofa = Mapping[str, Any] | None
"""Arguments for `enable_sofa`, or None for the model as it is."""

_REVISION = 1  # Raise it when a change alters results, so that stored ones are not reused.
_ONE_AT_A_TIME = threading.Lock()  # A measurement switches SoFA on and off, and seeds torch's global generator.


class Runner:
    """A model, the images that it has encoded, and the results that it has given.

    `model` may instead be a function that returns `(model, processor)`; it is called once the examples have passed
    every check. With `store`, a file, results outlive the process. `instruction` replaces the sentence after each
    question that asks for a short answer. The weights and the processor must not change while the runner is in use.
    """

    def __init__(
        self,
        model: Any,
        processor: Any = None,
        *,
        store: str | os.PathLike[str] | None = None,
        max_new_tokens: int = 16,
        instruction: str | None = None,
        progress: bool = True,
    ) -> None:
        check_integer("max_new_tokens", max_new_tokens, 1)
        if isinstance(model, torch.nn.Module) and processor is None:
            raise TypeError("processor is missing: pass the model's processor, as in Runner(model, processor)")
        self.max_new_tokens, self.images = max_new_tokens, hf.ImageCache()
        self._load = model if processor is None else lambda: (model, processor)
        self._store, self._instruction, self._progress = Store(store), instruction, progress
        self._last_inputs: tuple[str, Any] = ("", None)

    @property
    def model(self) -> Any:
        return self._loaded[0]

    @property
    def processor(self) -> Any:
        return self._loaded[1]

    def prompt(self, example: Example) -> str:
        """The example's text, and the instruction."""
        instruction = INSTRUCTIONS[example.kind] if self._instruction is None else self._instruction
        return f"{example.text}\n{instruction}".rstrip()

    def track(self, items: Sequence[T], name: str) -> Iterable[T]:
        """`items` under a progress bar, which starts once the model has loaded."""
        if hf.is_enabled(self.model):
            raise ValueError("SoFA or VDD is already on for this model, which would spoil the baselines; remove() it")
        return tqdm(items, desc=name, mininterval=1, disable=not self._progress)

    def remember(self, images: Sequence[Path], request: Sequence[Any], compute: Callable[[], T]) -> T:
        """`compute()`, unless this model has already answered `request` about images with these contents."""

        def run() -> T:
            with torch.no_grad(), hf.reuse_images(self.model, cache=self.images):
                return compute()

        with _ONE_AT_A_TIME:
            identity = self._store.path and self._identity  # A store in memory serves this runner alone.
            return self._store.remember(digest(identity, _contents(images), request), run)

    def reply(
        self,
        images: Sequence[Path],
        text: str,
        *,
        settings: Sequence[Setting] = (GREEDY,),
        contrast: Contrast | None = None,
        seed: int = 0,
    ) -> list[str]:
        """The model's reply under each setting, all from one prefill."""

        def compute() -> list[str]:
            inputs = self.inputs(images, text)
            references = self.references(inputs, contrast, self.seed_for(seed, images)) if contrast else []
            streams = [self.prefill(batch) for batch in (inputs, *references)]
            return self.finish(streams, self.max_new_tokens, settings, contrast, self.seed_for(seed, images, text))

        return self.remember(images, ["reply", text, settings, contrast, seed, self.max_new_tokens], compute)

    # The steps of `reply`, for measurements that arrange them otherwise inside `remember`.

    def inputs(self, images: Sequence[Path], text: str) -> Any:
        key = digest(_contents(images), text)
        if self._last_inputs[0] != key:
            self._last_inputs = key, hf.chat_inputs(self.model, self.processor, text, list(map(hf.open_image, images)))
        return self._last_inputs[1]

    def references(self, inputs: Any, contrast: Contrast, seed: int) -> list[dict[str, Any]]:
        """The same seed gives the same noise, so that a noisy image too is encoded once."""
        device = self.model.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(seed)
            return hf.reference_inputs(
                self.model, inputs, contrast.reference, self.processor, contrast.vcd_step, contrast.unk_token_id
            )

    def prefill(self, inputs: Any, sofa: Sofa = None) -> hf.Stream:
        """SoFA changes only what images see, so the text that follows needs none."""
        with hf.enable_sofa(self.model, processor=self.processor, **sofa) if sofa else nullcontext():
            return hf.prefill(self.model, inputs)

    def finish(
        self,
        streams: Sequence[hf.Stream],
        max_new_tokens: int,
        settings: Sequence[Setting] = (GREEDY,),
        contrast: Contrast | None = None,
        seed: int = 0,
    ) -> list[str]:
        drawn = decode(streams, settings, contrast, max_new_tokens, self._stop_tokens, seed)
        return [self.processor.tokenizer.decode(tokens, skip_special_tokens=True).strip() for tokens in drawn]

    @staticmethod
    def seed_for(seed: int, images: Sequence[Path], *purpose: Any) -> int:
        """A seed that depends on the example alone, so a resumed run draws what an unbroken one would."""
        return int(digest(seed, _contents(images), purpose)[:15], 16)

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        return self._load()

    @cached_property
    def _stop_tokens(self) -> list[int]:
        ends = self.model.generation_config.eos_token_id
        return [] if ends is None else torch.tensor(ends).flatten().tolist()

    @cached_property
    def _identity(self) -> str:
        """Everything but the request that a result depends on."""
        tokenizer = self.processor.tokenizer
        return digest(
            _REVISION,
            self.model.config.to_json_string(use_diff=False),
            weights_digest(self.model),
            self._stop_tokens,
            self.processor.to_json_string(),
            self.processor.chat_template,
            tokenizer.get_vocab(),
        )


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """`itertools.batched`, which Python 3.11 lacks."""
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def _contents(images: Sequence[Path]) -> list[str]:
    return [hashlib.sha256(Path(image).read_bytes()).hexdigest() for image in images]
