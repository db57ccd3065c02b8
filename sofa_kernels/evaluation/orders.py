"""`tune` and `robustness`: multi-image questions under several sigmas and image orders."""

import itertools
import math
import random
from collections.abc import Sequence
from pathlib import Path

import torch

from ..checks import check_integer, check_number
from ..hf import IMAGE_MARK
from .decoding import GREEDY
from .examples import Example, sample
from .report import Chart, Report, Row
from .runner import Runner, batched
from .statistics import gain, share

SIGMAS = (0.0, 0.25, 0.5, 0.75, 1.0)
_BATCH_TOKENS = 8192  # A batch needs no more memory than one prompt of this length.

Variant = tuple[tuple[int, ...], float]
"""An order of an example's images, and a sigma."""


def tune(
    runner: Runner,
    examples: Sequence[Example],
    *,
    sigmas: Sequence[float] = SIGMAS,
    limit: int | None = 32,
    seed: int = 0,
) -> Report:
    """Pick sigma by accuracy on `limit` validation examples. A tie goes to the smallest, which changes the least."""
    sigmas = _checked(sigmas)
    usable = [example for example in examples if len(example.images) > 1]
    if not usable:
        raise ValueError("every example has one image, and sigma acts only between images")
    chosen = sample(usable, limit, seed)
    predictions = []
    for example in runner.track(chosen, "tune"):
        predictions += _predict(runner, example, [(tuple(range(len(example.images))), sigma) for sigma in sigmas])
    by_sigma = {sigma: predictions[index :: len(sigmas)] for index, sigma in enumerate(sigmas)}
    hits = {sigma: _hits(rows) for sigma, rows in by_sigma.items()}
    table = [
        {
            "sigma": sigma,
            "accuracy": share(hits[sigma]),
            f"gain over {sigmas[0]:g}": gain(hits[sigma], hits[sigmas[0]]) if sigma != sigmas[0] else None,
            "unparsable": _unparsable(by_sigma[sigma]),
        }
        for sigma in sigmas
    ]
    summary = {
        "best sigma": max(sigmas, key=lambda sigma: sum(hits[sigma])),
        "examples": len(chosen),
        "skipped (one image)": len(examples) - len(usable),
    }
    return Report(summary, {"accuracy by sigma": table}, predictions, [Chart("accuracy by sigma", "sigma", "accuracy")])


def robustness(
    runner: Runner,
    examples: Sequence[Example],
    *,
    sigmas: Sequence[float] = (0.0, 0.5),
    orders: int = 6,
    limit: int | None = None,
    seed: int = 0,
) -> Report:
    """Accuracy with the images in the file's order (order 1) and in `orders` - 1 shuffled ones."""
    sigmas = _checked(sigmas)
    check_integer("orders", orders, 2)
    several = [example for example in examples if len(example.images) > 1]
    usable = [e for e in several if not e.order_matters and not any(IMAGE_MARK in choice for choice in e.choices)]
    skipped = {
        "skipped (order matters)": len(several) - len(usable),
        "skipped (one image)": len(examples) - len(several),
    }
    if not usable:
        raise ValueError(f"no example has images that can be reordered: {skipped}")
    chosen = sample(usable, limit, seed)
    predictions = []
    for example in runner.track(chosen, "robustness"):
        rng = random.Random(runner.seed_for(seed, example.images, example.text))
        variants = list(itertools.product(distinct_orders(len(example.images), orders, rng), sigmas))
        rows = _predict(runner, example, variants)
        predictions += [{**row, "order": index // len(sigmas) + 1} for index, row in enumerate(rows)]

    spread, by_order, baseline = [], [], None
    for sigma in sigmas:
        runs = [[p for p in predictions if (p["sigma"], p["order"]) == (sigma, n + 1)] for n in range(orders)]
        worst, *_, best = sorted(runs, key=lambda rows: sum(_hits(rows)))
        hits, groups = [hit for rows in runs for hit in _hits(rows)], list(range(len(chosen))) * orders
        answers = zip(*([row["prediction"] for row in rows] for rows in runs), strict=True)
        spread.append(
            {
                "sigma": sigma,
                "minimum": share(_hits(worst)),
                "mean": share(hits, groups),
                "maximum": share(_hits(best)),
                f"gain over {sigmas[0]:g}": gain(hits, baseline, groups) if baseline else None,
                "best and worst differ": share(
                    [a["prediction"] != b["prediction"] for a, b in zip(best, worst, strict=True)]
                ),
                "any two differ": share([len(set(given)) > 1 for given in answers]),
                "unparsable": sum(map(_unparsable, runs)),
            }
        )
        by_order += [{"sigma": sigma, "order": n, "accuracy": share(_hits(rows))} for n, rows in enumerate(runs, 1)]
        baseline = baseline or hits
    return Report(
        {"examples": len(chosen), "orders": orders, **skipped},
        {"accuracy by order": by_order, "accuracy over orders": spread},
        predictions,
        [Chart("accuracy by order", "order", "accuracy", series="sigma")],
    )


def distinct_orders(length: int, count: int, rng: random.Random) -> list[tuple[int, ...]]:
    """The identity, then random permutations. None repeats until all have been used."""
    found = {tuple(range(length)): None}
    while len(found) < min(count, math.factorial(length)):
        found[tuple(rng.sample(range(length), length))] = None
    return list(itertools.islice(itertools.cycle(found), count))


def _checked(sigmas: Sequence[float]) -> list[float]:
    if not sigmas:
        raise ValueError("sigmas is empty")
    for sigma in sigmas:
        check_number("sigma", sigma, 0, 1)
    return sorted(set(map(float, sigmas)))


def _predict(runner: Runner, example: Example, variants: list[Variant]) -> list[Row]:
    text, distinct = runner.prompt(example), list(dict.fromkeys(variants))
    request = ["orders", text, distinct, runner.max_new_tokens]
    replies = runner.remember(example.images, request, lambda: _reply(runner, example.images, text, distinct))
    return [{**example.grade(replies[distinct.index(variant)]), "sigma": variant[1]} for variant in variants]


def _reply(runner: Runner, images: Sequence[Path], text: str, variants: list[Variant]) -> list[str]:
    """The variants of one prompt are of one length, so they run as a batch with no padding and a sigma for each row."""
    prompts = ((runner.inputs([images[i] for i in order], text), sigma) for order, sigma in variants)
    replies = []
    for length, alike in itertools.groupby(prompts, key=lambda prompt: prompt[0]["input_ids"].shape[1]):
        for rows in batched(alike, max(1, _BATCH_TOKENS // length)):
            inputs, sigmas = zip(*rows, strict=True)
            batch = {name: torch.cat([row[name] for row in inputs]) for name in inputs[0]}
            stream = runner.prefill(batch, {"sigma": torch.tensor(sigmas)} if any(sigmas) else None)
            replies += runner.finish([stream], runner.max_new_tokens, [GREEDY] * len(rows))
    return replies


def _hits(predictions: list[Row]) -> list[bool]:
    return [row["correct"] for row in predictions]


def _unparsable(predictions: list[Row]) -> int:
    return sum(row["prediction"] is None for row in predictions)
