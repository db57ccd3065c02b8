"""`sweep`: the 49 decoding settings of the VDD paper, from one prefill an example."""

import random
from collections.abc import Sequence

from .decoding import GREEDY, Contrast, Setting
from .examples import Example, sample
from .report import Chart, Report
from .runner import Runner
from .statistics import gain, share

_TWENTIETHS = [step / 20 for step in range(1, 21)]
GRID = [
    *(("temperature", value) for value in _TWENTIETHS),
    *(("top_p", value) for value in _TWENTIETHS),
    *(("top_k", value) for value in (1, 2, 5, 10, 20, 50, 100, 200, 500)),
]
"""Each setting changes one parameter of plain sampling."""
SETTINGS = {f"{name}={value:g}": Setting(**{name: value}) for name, value in GRID}  # type: ignore[arg-type]


def sweep(
    runner: Runner,
    examples: Sequence[Example],
    *,
    contrast: Contrast | None = None,
    limit: int | None = None,
    seed: int = 0,
) -> Report:
    """Choose the most accurate setting on half of the images and report it on the other half, under VDD if asked."""
    chosen = sample(examples, limit, seed)
    photos = list(dict.fromkeys(example.images for example in chosen))
    if len(photos) < 2:
        raise ValueError("sweep needs examples on at least two different images: one to choose on, one to report on")
    for_choosing = set(random.Random(seed).sample(photos, len(photos) // 2))
    names, settings = [*SETTINGS, "greedy"], [*SETTINGS.values(), GREEDY]

    predictions = []
    hits: dict[str, dict[str, list[bool]]] = {split: {name: [] for name in names} for split in ("choose", "report")}
    for example in runner.track(chosen, "sweep"):
        split = "choose" if example.images in for_choosing else "report"
        replies = runner.reply(example.images, runner.prompt(example), settings=settings, contrast=contrast, seed=seed)
        for name, reply in zip(names, replies, strict=True):
            predictions.append({**example.grade(reply), "setting": name, "split": split})
            hits[split][name].append(predictions[-1]["correct"])

    choose, report = hits["choose"], hits["report"]
    groups = [example.images for example in chosen if example.images not in for_choosing]
    choose_groups = [example.images for example in chosen if example.images in for_choosing]
    grid = [
        {
            "parameter": parameter,
            "value": value,
            "accuracy (choose)": share(choose[name], choose_groups),
            "accuracy (report)": share(report[name], groups),
        }
        for name, (parameter, value) in zip(SETTINGS, GRID, strict=True)
    ]
    best = max(SETTINGS, key=lambda name: sum(choose[name]))
    compared = {
        "greedy": report["greedy"],
        "plain sampling": report["temperature=1"],
        f"chosen: {best}": report[best],
        "upper bound (uses the labels)": [any(row) for row in zip(*map(report.__getitem__, SETTINGS), strict=True)],
    }
    outcome = [
        {
            "decoding": name,
            "accuracy": share(values, groups),
            "gain over greedy": None if name == "greedy" else gain(values, report["greedy"], groups),
        }
        for name, values in compared.items()
    ]
    summary = {
        "chosen setting": best,
        "examples to choose on": len(choose_groups),
        "examples to report on": len(groups),
        "replies": len(predictions),
        "unparsable": sum(row["prediction"] is None for row in predictions),
    }
    chart = Chart("accuracy by setting", "value", "accuracy (report)", panel="parameter", log_x=("top_k",))
    return Report(summary, {"accuracy by setting": grid, "on the reporting split": outcome}, predictions, [chart])
