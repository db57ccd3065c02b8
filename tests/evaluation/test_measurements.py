"""The arithmetic of each measurement, against scripted models whose right figures are known."""

import json
import math
import random

import pytest

from sofa_kernels.evaluation import Example, Runner, pope, pqa, robustness, sweep, tune
from sofa_kernels.evaluation.orders import distinct_orders
from sofa_kernels.evaluation.settings import SETTINGS


class Scripted(Runner):
    """`script(picture numbers, *request)` stands in for the model."""

    def __init__(self, smolvlm, script):
        super().__init__(*smolvlm, progress=False)
        self.script = script

    def remember(self, images, request, compute):
        return self.script([int(image.stem) for image in images], *request)


def values(rows, column):
    return [row[column] and row[column].value for row in rows]


def test_tune_picks_the_smallest_of_the_best_sigmas(smolvlm, pictures):
    def script(shown, _, text, variants, *rest):
        return ["Yes." if sigma >= 0.5 else "No." if shown[0] % 2 else "Hm." for _, sigma in variants]

    examples = [Example((pictures[i % 8], pictures[0]), f"Q{i}?", "yes") for i in range(40)]
    report = tune(Scripted(smolvlm, script), [*examples, Example((pictures[0],), "Q?", "yes")])
    assert report.summary == {"best sigma": 0.5, "examples": 32, "skipped (one image)": 1}
    assert values(report.tables["accuracy by sigma"], "gain over 0") == [None, 0, 1, 1, 1]
    assert (
        report.tables["accuracy by sigma"][0]["unparsable"] == sum(p["reply"] == "Hm." for p in report.predictions) / 2
    )


def test_robustness_of_a_model_that_reads_only_the_last_image(smolvlm, pictures):
    def script(shown, _, text, variants, *rest):
        return ["yes" if 0 in (shown if sigma else [shown[order[-1]]]) else "no" for order, sigma in variants]

    pairs = [((1, 0), "yes"), ((2, 0), "yes"), ((0, 3), "yes"), ((4, 5), "no")]
    examples = [Example(tuple(pictures[i] for i in pair), "Is 0 there?", answer) for pair, answer in pairs]
    examples += [
        Example(tuple(pictures[:2]), "Which image?", "1", order_matters=True),
        Example(tuple(pictures[:2]), "Which?", "A", choices=("<image> left", "<image> right")),
        Example((pictures[0],), "Is it?", "yes"),
    ]
    report = robustness(Scripted(smolvlm, script), examples, orders=2)
    rows = report.tables["accuracy over orders"]
    columns = ("minimum", "mean", "maximum", "best and worst differ", "gain over 0")
    assert [values(rows, column) for column in columns] == [[0.5, 1], [0.625, 1], [0.75, 1], [0.75, 0], [None, 0.375]]
    assert report.summary == {"examples": 4, "orders": 2, "skipped (order matters)": 2, "skipped (one image)": 1}


def test_orders_repeat_only_when_all_are_used():
    orders = distinct_orders(3, 8, random.Random(0))
    assert (orders[0], len(set(orders[:6])), orders[6:]) == ((0, 1, 2), 6, orders[:2])


@pytest.mark.parametrize("one_at_a_time", [False, True])
def test_pqa_scores_each_position_and_counts_unparsable_apart(smolvlm, pictures, one_at_a_time, tmp_path):
    asked = []

    def script(shown, _, texts, sofa, *rest):
        """Causal attention gets the first image wrong, and isolated attention babbles."""
        asked.append(sofa)
        replies = [str(number + (position == 0 and sofa is None)) for position, number in enumerate(shown)]
        replies = ["what"] * len(shown) if sofa and sofa.get("isolate") else replies
        return (replies if len(texts) > 1 else [f"[{', '.join(replies)}]"]), [0.1, 0.2, 0.3]

    examples = [Example((picture,), "Which number?", picture.stem) for picture in pictures]
    examples += [Example((pictures[0],), "Another?", "1"), Example(tuple(pictures[:2]), "Which number?", "1")]
    report = pqa(Scripted(smolvlm, script), examples, sizes=[3], one_at_a_time=one_at_a_time)
    rows = report.tables["by position"]
    assert values(rows, "accuracy") == [0, 1, 1, None, None, None, *[1] * 6]
    assert values(rows, "gain over causal") == [*[None] * 6, 1, 0, 0, 1, 0, 0]
    assert [(row["answers"], row["unparsable"]) for row in rows[2:4]] == [(10, 0), (10, 10)]
    assert values(rows, "attention") == pytest.approx([0.1, 0.2, 0.3] * 4)
    assert asked[:4] == [
        None,
        {"sigma": 0, "isolate": True, "layers": "all"},
        {"sigma": 1, "layers": "all"},
        {"sigma": 0.5},
    ]
    report.plot(tmp_path / "plot.svg")
    assert "bidirectional" in (tmp_path / "plot.svg").read_text()


def yes_sayer(shown, kind, text, reference, *rest):
    """Its prior is 0.9 for yes. The evidence is in the picture's number; VCD's noise leaves it no opinion."""
    if kind == "prior":
        return [["yes", 0.9]]
    yes = [0.99, 0.95, 0.8, 0.3][shown[0] % 4] if reference is None else 0.5 if reference[0] == "vcd" else 0.9
    return [[[math.log(yes / 2), math.log((1 - yes) / 2)]]]


def test_pope_scores(smolvlm, pictures):
    examples = [Example((pictures[i],), "Is it?", answer) for i, answer in enumerate(["yes", "yes", "no", "no"])]
    report = pope(Scripted(smolvlm, yes_sayer), examples)
    rows = {row["method"]: row for row in report.tables["methods"]}
    scores = {m: [rows[m][c].value for c in ("accuracy", "precision", "recall", "F1", "yes")] for m in rows}
    assert scores["plain"] == scores["VCD"] == scores["VDD"] == pytest.approx([0.75, 2 / 3, 1, 0.8, 0.75])
    assert scores["calibration"] == [1, 1, 1, 1, 0.5]
    third = {p["method"]: p["probability of yes"] for p in report.predictions[10:15]}
    assert [third[m] for m in ("plain", "VCD", "VDD", "calibration")] == pytest.approx(
        [0.8, 16 / 17, 16 / 25, 0.248], abs=5e-4
    )
    bands = [row for row in report.tables["accuracy by the plain model's confidence"] if row["method"] == "plain"]
    assert (bands[-1]["confidence (%)"], bands[-1]["questions"], bands[-1]["accuracy"].value) == ("90-100", 2, 1)
    assert report.summary["probability that the plain model starts with yes or no"] == 0.5
    prior = json.loads(report.to_json())["tables"]["top answers with no real image"]
    assert prior[0] == {"in place of the image": "none", "first token (%)": {"yes": 0.9}}


def test_pope_samples_every_method_with_one_random_number(smolvlm, pictures):
    examples = [Example((pictures[2],), f"Is it {i}?", "yes") for i in range(300)]
    report = pope(Scripted(smolvlm, yes_sayer), examples, temperature=2)
    assert report.tables["methods"][0]["yes"].value == pytest.approx(2 / 3, abs=0.07)
    said = {m: [p["correct"] for p in report.predictions if p["method"] == m] for m in ("VDD", "plain", "VCD")}
    assert all(vdd <= plain <= vcd for vdd, plain, vcd in zip(*said.values(), strict=True))


def test_sweep_reports_on_examples_that_it_did_not_choose_on(smolvlm, pictures):
    examples = [Example((picture,), question, "yes") for picture in pictures for question in ("A?", "B?")]
    splits = sweep(Scripted(smolvlm, lambda *request: ["yes"] * 50), examples).predictions[::50]
    assert [row["split"] for row in splits[::2]] == [row["split"] for row in splits[1::2]]

    def script(shown, _, text, settings, *rest):
        right = "top_k=5" if splits[2 * shown[0]]["split"] == "choose" else "top_p=0.3"
        return ["yes" if setting == SETTINGS[right] else "no" for setting in settings]

    report = sweep(Scripted(smolvlm, script), examples)
    outcome = {row["decoding"]: row["accuracy"].value for row in report.tables["on the reporting split"]}
    assert outcome == {"greedy": 0, "plain sampling": 0, "chosen: top_k=5": 0, "upper bound (uses the labels)": 1}
    assert len(report.tables["accuracy by setting"]) == 49


@pytest.mark.parametrize(
    ("measure", "options", "message"),
    [
        (tune, {}, "every example has one image"),
        (tune, {"sigmas": [2]}, "sigma must be in"),
        (robustness, {}, "no example has images that can be reordered"),
        (robustness, {"orders": 1}, "orders must be"),
        (pqa, {}, "sizes has 5, but at most 2"),
        (pqa, {"sizes": [2], "limit": 0}, "limit must be"),
        (pope, {}, "f:1: pope needs yes or no"),
        (sweep, {}, "at least two different images"),
    ],
)
def test_unusable_requests_fail_before_the_model_loads(pictures, measure, options, message):
    with pytest.raises(ValueError, match=message):
        measure(Runner(pytest.fail), [Example((pictures[0],), "What?", "cat", source="f:1")] * 2, **options)
