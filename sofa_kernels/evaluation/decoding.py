"""Decoding many settings from one prefill. Settings that have drawn the same tokens share a row of the batch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..checks import check_choice, check_integer, check_number
from ..decoding import vdd_sample
from ..hf import REFERENCES, Stream


@dataclass(frozen=True)
class Setting:
    """The whole decoding rule: nothing from the model's generation config is added to it."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0


GREEDY = Setting(temperature=0.0)


@dataclass(frozen=True)
class Contrast:
    """VDD's parameters, as in `enable_vdd`."""

    reference: str = "none"
    alpha: float = 1.0
    beta: float = 0.1
    vcd_step: int = 500
    unk_token_id: int | None = None

    def __post_init__(self) -> None:
        check_choice("reference", self.reference, REFERENCES)
        check_number("alpha", self.alpha, 0)
        check_number("beta", self.beta, 0, 1)
        check_integer("vcd_step", self.vcd_step, 0, 999)


def decode(
    streams: Sequence[Stream],
    settings: Sequence[Setting],
    contrast: Contrast | None,
    max_new_tokens: int,
    stop: Collection[int],
    seed: int,
) -> list[list[int]]:
    """Each setting's tokens. `streams`, which are used up, are the prompt and then its references.

    They have one row, from which every setting starts, or a row for each setting.
    """
    device = streams[0].logits.device
    generator = torch.Generator(device).manual_seed(seed)
    alpha, beta = (contrast.alpha, contrast.beta) if contrast else (0.0, 0.0)
    rules = {name: torch.tensor([vars(s)[name] for s in settings], device=device) for name in vars(GREEDY)}
    drawn: list[list[int]] = [[] for _ in settings]
    row_of = {index: index % len(streams[0].logits) for index in range(len(settings))}  # Unfinished settings only.
    for step in range(1, max_new_tokens + 1):
        logits, *references = (stream.logits[list(row_of.values())] for stream in streams)
        live: dict[str, Any] = {name: values[list(row_of)] for name, values in rules.items()}
        tokens = vdd_sample(logits, references or logits, alpha, beta, generator=generator, **live).tolist()
        if -1 in tokens:
            raise ValueError(f"the model's logits are not finite in {logits.dtype}; try a wider dtype")
        branches: dict[tuple[int, int], int] = {}
        for (index, row), token in zip(list(row_of.items()), tokens, strict=True):
            if token in stop:
                del row_of[index]
            else:
                drawn[index].append(token)
                row_of[index] = branches.setdefault((row, token), len(branches))
        if not branches or step == max_new_tokens:
            break
        parents, new_tokens = map(list, zip(*branches, strict=True))
        for stream in streams:
            if parents != list(range(len(stream.logits))):
                stream.select(torch.tensor(parents, device=device))
            stream.step(torch.tensor(new_tokens, device=device))
    return drawn
