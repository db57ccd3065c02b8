"""`pqa`, position-wise question answering: does the model read an image as well wherever it stands?"""

import functools
import itertools
import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .. import hf
from ..checks import check_integer, check_number
from ..hf.inputs import TOKEN_TYPES
from .answers import parse_list
from .examples import Example, sample
from .orders import distinct_orders
from .report import Chart, Report, Row
from .runner import Runner, Sofa
from .statistics import gain, mean, share

Group = list[Example]


def pqa(
    runner: Runner,
    examples: Sequence[Example],
    *,
    sizes: Sequence[int] = (5, 10, 15, 20),
    sigma: float = 0.5,
    shuffles: int = 4,
    one_at_a_time: bool = False,
    limit: int | None = None,
    seed: int = 0,
) -> Report:
    """Join single-image examples that share a question into prompts of each size, at most `limit` of a size.

    Each prompt is asked as it is and in `shuffles` more orders. The model lists one answer for each image, or, with
    `one_at_a_time`, is asked about each position in turn. Accuracy is among the answers that could be parsed.
    """
    check_number("sigma", sigma, 0, 1)
    check_integer("shuffles", shuffles, 0)
    methods: dict[str, Sofa] = {
        "causal": None,
        "isolated": {"sigma": 0.0, "isolate": True, "layers": "all"},
        "bidirectional": {"sigma": 1.0, "layers": "all"},
        "SoFA": {"sigma": sigma},
    }
    pools = _pools(examples)
    groups = [group for size in sorted(set(sizes)) for group in sample(_groups(pools, size, seed), limit, seed)]
    if not groups:
        raise ValueError("sizes is empty")
    prompts = []
    for number, group in enumerate(groups):
        rng = random.Random(runner.seed_for(seed, [example.images[0] for example in group]))
        prompts += [(number, [group[i] for i in order]) for order in distinct_orders(len(group), shuffles + 1, rng)]

    predictions = []
    for number, shown in runner.track(prompts, "pqa"):
        for method, sofa in methods.items():
            replies, attention = _ask(runner, shown, sofa, one_at_a_time)
            for position, (example, reply, weight) in enumerate(zip(shown, replies, attention, strict=True), 1):
                place = {"images": len(shown), "group": number, "position": position}
                predictions.append({**example.grade(reply), "attention rule": method, **place, "attention": weight})

    by_position = _table(predictions, ("images", "attention rule", "position"))
    summary = {
        "asked": "one position at a time" if one_at_a_time else "for a list",
        "sigma": sigma,
        "groups of images": len(groups),
        "prompts for each rule": len(prompts),
        "skipped (several images)": len(examples) - sum(map(len, pools)),
    }
    tables = {"by position": by_position, "over all positions": _table(predictions, ("images", "attention rule"))}
    charts = [Chart("by position", "position", y, "attention rule", "images") for y in ("accuracy", "attention")]
    return Report(summary, tables, predictions, charts)


def _pools(examples: Sequence[Example]) -> list[Group]:
    """The single-image examples, by their question."""
    pools: defaultdict[tuple[str, str], Group] = defaultdict(list)
    for example in examples:
        if len(example.images) == 1:
            pools[_unmarked(example.text).casefold(), example.kind].append(example)
    return list(pools.values())


def _groups(pools: list[Group], size: int, seed: int) -> list[Group]:
    check_integer("each of sizes", size, 2)
    shuffled = [random.Random(seed).sample(pool, len(pool)) for pool in pools]
    groups = [pool[start : start + size] for pool in shuffled for start in range(0, len(pool) - size + 1, size)]
    if not groups:
        most = max(map(len, pools), default=0)
        raise ValueError(f"sizes has {size}, but at most {most} single-image examples share a question")
    return groups


def _unmarked(text: str) -> str:
    return text.replace(hf.IMAGE_MARK, "").strip()


def _ask(runner: Runner, shown: Group, sofa: Sofa, one_at_a_time: bool) -> tuple[list[str], list[float]]:
    """A reply for each position, and the attention that the end of the list question gives each image."""
    images, count = [example.images[0] for example in shown], len(shown)
    head = "".join(f"Image {n}: {hf.IMAGE_MARK}\n" for n in range(1, count + 1)) + "Now look"
    question = _unmarked(runner.prompt(shown[0]))
    texts = [f"{head} at each of the {count} images. {question}\nList the answers as [{', '.join('x' * count)}]."]
    if one_at_a_time:
        texts += [f"{head} only at image {n}. {question}" for n in range(1, count + 1)]
    compute = functools.partial(_read, runner, images, texts, sofa)
    replies, attention = runner.remember(images, ["pqa", texts, sofa, runner.max_new_tokens], compute)
    return (replies if one_at_a_time else parse_list(replies[0], count) or [""] * count), attention


def _read(runner: Runner, images: list[Path], texts: list[str], sofa: Sofa) -> tuple[list[str], list[float]]:
    """Run the images once. Reply to the first text if it is alone, else to each of the others."""
    inputs = runner.inputs(images, texts[0])
    tokens = inputs["input_ids"]
    tails = _tails(runner, texts)
    shared = tokens.shape[1] - tails[0].shape[1]
    if not torch.equal(tokens[:, shared:], tails[0]):
        raise ValueError("this model's chat template does not end a prompt with its question, which pqa needs")
    by_token = {
        name: inputs[name][:, :shared] for name in ("input_ids", "attention_mask", *TOKEN_TYPES) if name in inputs
    }
    head = runner.prefill({**inputs, **by_token}, sofa)

    def continued(tail: torch.Tensor) -> hf.Stream:
        stream = head.fork()
        if tail.numel():
            stream.step(tail)
        return stream

    listing = continued(tails[0][:, :-1])
    weights = _attend(runner.model, listing, tails[0][:, -1])
    image_ids = hf.find_spans(runner.model, inputs, runner.processor).image_ids[0, -len(weights) :].cpu()
    attention = [weights[image_ids == image].sum().item() for image in range(len(images))]
    if len(texts) == 1:
        return runner.finish([listing], runner.max_new_tokens * len(images)), attention
    return [runner.finish([continued(tail)], runner.max_new_tokens)[0] for tail in tails[1:]], attention


def _tails(runner: Runner, texts: list[str]) -> list[torch.Tensor]:
    """Each prompt's tokens from where they part. They end the same without the images, which saves processing those."""
    rows = [hf.chat_inputs(runner.model, runner.processor, _unmarked(text), [])["input_ids"] for text in texts]
    columns = zip(*(row[0, :-1].tolist() for row in rows), strict=False)
    common = sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))
    return [row[:, common:] for row in rows]


def _attend(model: Any, stream: hf.Stream, token: torch.Tensor) -> torch.Tensor:
    """Step by one token, and return its weights in the last layer, averaged over heads: one row, never N x N."""
    stock = model.config.get_text_config()._attn_implementation
    model.set_attn_implementation({"text_config": "eager"})
    try:
        stream.step(token, output_attentions=True)
    finally:
        model.set_attn_implementation({"text_config": stock})
    if not stream.attentions:
        raise ValueError(f"this {model.config.model_type!r} model does not return its attention weights")
    return stream.attentions[-1][0, :, -1].float().mean(0).cpu()


def _table(predictions: list[Row], columns: tuple[str, ...]) -> list[Row]:
    cells: defaultdict[tuple, list[Row]] = defaultdict(list)
    for row in predictions:
        cells[tuple(row[column] for column in columns)].append(row)
    table = []
    for key, rows in cells.items():
        hits, groups = [row["correct"] for row in rows], [row["group"] for row in rows]
        parsed = [row["prediction"] is not None for row in rows]
        causal = cells[key[0], "causal", *key[2:]]
        both = [ok and row["prediction"] is not None for ok, row in zip(parsed, causal, strict=True)]
        paired = [list(itertools.compress(v, both)) for v in (hits, [row["correct"] for row in causal], groups)]
        table.append(
            {
                **dict(zip(columns, key, strict=True)),
                "accuracy": share(hits, groups, among=parsed),
                "gain over causal": gain(*paired) if rows is not causal and any(both) else None,
                "answers": len(rows),
                "unparsable": parsed.count(False),
                "attention": mean([row["attention"] for row in rows], groups),
            }
        )
    return table
