"""`pope`: object hallucination on yes/no questions, with and without debiasing."""

import dataclasses
import functools
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from .. import hf
from ..checks import check_integer, check_number
from .decoding import Contrast
from .examples import Example, sample
from .report import Chart, Report, Row
from .runner import Runner
from .statistics import f1, gain, share

_LABELS = ("yes", "no")
_BANDS = ("50-60", "60-70", "70-80", "80-90", "90-100")
_TOP_ANSWERS = 5


def pope(
    runner: Runner,
    examples: Sequence[Example],
    *,
    contrast: Contrast | None = None,
    temperature: float = 0.0,
    prior_questions: int = 8,
    limit: int | None = None,
    seed: int = 0,
) -> Report:
    """Compare plain decoding, VCD, VDD and calibration. `contrast` sets the reference of the last two.

    Each method gives probabilities for "yes" and "no", and one rule then answers for all of them: the likelier label,
    or, above temperature 0, a draw with the same random number.
    """
    check_number("temperature", temperature, 0)
    check_integer("prior_questions", prior_questions, 1)
    contrast = contrast or Contrast()
    for example in examples:
        if example.kind != "yes/no":
            raise ValueError(
                f"{example.source}: pope needs yes or no and no choices, got the answer {example.answer!r}"
            )
    chosen = sample(examples, limit, seed)
    predictions, label_mass = [], 0.0
    for example in runner.track(chosen, "pope"):
        methods, mass = _probabilities_of_yes(runner, example, contrast, seed)
        draw = random.Random(runner.seed_for(seed, example.images, example.text)).random()
        label_mass += mass / len(chosen)
        for method, yes in methods.items():
            reply = "yes" if _says_yes(yes, temperature, draw) else "no"
            predictions.append({**example.grade(reply), "method": method, "probability of yes": yes})

    by_method = {method: predictions[index :: len(methods)] for index, method in enumerate(methods)}
    groups = [example.images for example in chosen]
    tables = {
        "methods": [_scores(method, rows, by_method["plain"], chosen) for method, rows in by_method.items()],
        "accuracy by the plain model's confidence": _by_confidence(by_method, groups),
        "top answers with no real image": _prior(runner, chosen, contrast, prior_questions, seed),
    }
    summary = {
        "questions": len(chosen),
        "images": len(set(groups)),
        "questions whose answer is yes": sum(example.expected == "yes" for example in chosen),
        "decoding": f"sampling at temperature {temperature:g}" if temperature else "greedy",
        "probability that the plain model starts with yes or no": round(label_mass, 3),
    }
    return Report(summary, tables, predictions, [Chart(list(tables)[1], "confidence (%)", "accuracy", series="method")])


def _probabilities_of_yes(runner: Runner, example: Example, contrast: Contrast, seed: int) -> tuple[Row, float]:
    """By method; and how much of the model's probability the two labels hold."""
    plain = _label_log_probs(runner, example, None, seed)[0]

    def weigh(reference: str, vdd: bool) -> hf.LabelProbs:
        references = _label_log_probs(runner, example, dataclasses.replace(contrast, reference=reference), seed)
        return hf.weigh_labels(plain, references, vdd, contrast.alpha, contrast.beta)

    vdd = weigh(contrast.reference, vdd=True)
    methods = {
        "plain": plain.softmax(1),
        "VCD": weigh("vcd", vdd=True).raw,
        "VDD": vdd.raw,
        "calibration": weigh(contrast.reference, vdd=False).calibrated,
        "VDD + calibration": vdd.calibrated,
    }
    return {method: probs[0, 0].item() for method, probs in methods.items()}, plain.exp().sum().item()


def _label_log_probs(runner: Runner, example: Example, contrast: Contrast | None, seed: int) -> list[torch.Tensor]:
    """[1, labels] with the image, or one for each of the contrast's references."""
    images, text = example.images, runner.prompt(example)

    def compute() -> list[list[list[float]]]:
        inputs = runner.inputs(images, text)
        batches = runner.references(inputs, contrast, runner.seed_for(seed, images)) if contrast else [inputs]
        return [hf.label_log_probs(runner.model, batch, _LABELS, runner.processor).tolist() for batch in batches]

    reference = contrast and [contrast.reference, contrast.vcd_step, contrast.unk_token_id, seed]
    return list(torch.tensor(runner.remember(images, ["pope", text, reference], compute)))


def _says_yes(probability: float, temperature: float, draw: float) -> bool:
    if temperature == 0:
        return probability > 0.5
    return draw < (torch.tensor(probability, dtype=torch.float64).logit() / temperature).sigmoid().item()


def _scores(method: str, rows: list[Row], plain: list[Row], examples: list[Example]) -> Row:
    groups = [example.images for example in examples]
    said, truth = [row["prediction"] == "yes" for row in rows], [example.expected == "yes" for example in examples]
    hits = [row["correct"] for row in rows]
    return {
        "method": method,
        "accuracy": share(hits, groups),
        "gain over plain": None if rows is plain else gain(hits, [row["correct"] for row in plain], groups),
        "precision": share(hits, groups, among=said),
        "recall": share(hits, groups, among=truth),
        "F1": f1(said, truth, groups),
        "yes": share(said, groups),
    }


def _by_confidence(by_method: dict[str, list[Row]], groups: list[Any]) -> list[Row]:
    """The bands are the plain model's, so that every method is judged on the same questions."""
    bands = [min(int(abs(row["probability of yes"] - 0.5) * 10), len(_BANDS) - 1) for row in by_method["plain"]]
    return [
        {
            "confidence (%)": name,
            "questions": bands.count(band),
            "method": method,
            "accuracy": share([row["correct"] for row in rows], groups, among=[b == band for b in bands]),
        }
        for band, name in enumerate(_BANDS)
        for method, rows in by_method.items()
        if band in bands
    ]


def _prior(runner: Runner, examples: list[Example], contrast: Contrast, questions: int, seed: int) -> list[Row]:
    """The likeliest first tokens under each stand-in for the image, averaged over some distinct questions."""
    prompts = sample(list(dict.fromkeys(map(runner.prompt, examples))), questions, seed)
    # Only the size of these images matters, so one set serves for all prompts of its count.
    frames = {len(example.images): example.images for example in examples}
    images = {runner.prompt(example): frames[len(example.images)] for example in examples}
    tokenizer = runner.processor.tokenizer
    has_unk = contrast.unk_token_id is not None or tokenizer.unk_token_id is not None

    def top_answers(reference: str) -> list[tuple[str, float]]:
        stand_in = dataclasses.replace(contrast, reference=reference)
        batches = (runner.references(runner.inputs(images[text], text), stand_in, seed)[0] for text in prompts)
        probs = torch.cat([runner.prefill(batch).logits.float().softmax(1) for batch in batches]).mean(0)
        words: defaultdict[str, float] = defaultdict(float)
        for probability, token in zip(*probs.topk(min(100, len(probs))), strict=True):
            words[tokenizer.decode([token]).strip().casefold()] += probability.item()
        return sorted(words.items(), key=lambda word: -word[1])[:_TOP_ANSWERS]

    rows = []
    shown = [image for text in prompts for image in images[text]]
    for reference in runner.track(["none", *["unk"] * has_unk, "noise", "zeros", "ones"], "prior"):
        request = ["prior", prompts, reference, contrast.unk_token_id, seed]
        top = runner.remember(shown, request, functools.partial(top_answers, reference))
        rows.append({"in place of the image": reference, "first token (%)": TopAnswers(top)})
    return rows


class TopAnswers(dict[str, float]):
    def __str__(self) -> str:
        return ", ".join(f"{word!r} {100 * probability:.1f}" for word, probability in self.items())
