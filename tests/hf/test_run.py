"""`sofa-kernels run` and the whole-model benchmark."""

import json

import pytest
import torch

from sofa_kernels import hf
from sofa_kernels.bench import harness
from sofa_kernels.bench import model as suite
from sofa_kernels.cli import main
from sofa_kernels.cli.run import side_by_side
from sofa_kernels.environment import best_device

from .oracle import generate


@pytest.mark.parametrize("tiles", [False, True])
def test_run_gives_the_answers_of_the_python_calls(smolvlm, photos, capsys, tiles):
    model, processor = smolvlm
    command = [
        "run",
        "Which?",
        "sample:chelsea",
        str(photos["coffee"]),
        "--model",
        model.name_or_path,
        "--device",
        "cpu",
    ]
    command += ["--max-new-tokens", "6", "--sigma", "1", "--vdd", "both", "--alpha", "2"] + ["--tiles"] * tiles
    images = [hf.open_image(photos[name]) for name in ("chelsea", "coffee")]
    inputs = hf.chat_inputs(model, processor, "Which?", images, do_image_splitting=tiles)

    def answer():
        return processor.decode(generate(model, inputs, 6)[0][0], skip_special_tokens=True).strip()

    expected = {"plain": answer()}
    with hf.enable_sofa(model, 1.0), hf.enable_vdd(model, "both", alpha=2.0):
        expected["SoFA 1 + VDD both"] = answer()
    assert len(set(expected.values())) == 2
    assert main([*command, "--compare", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == expected
    assert main(command) == 0
    assert capsys.readouterr().out.strip() == expected["SoFA 1 + VDD both"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi", "absent.jpg"], "absent.jpg"),
        (["Hi", "sample:dog"], "chelsea"),
        (["<image> or <image>", "sample:coffee"], "2 <image> marks for 1 images"),
        (["Hi", "sample:coffee", "--sigma", "2"], "--sigma"),
        (["Hi", "sample:coffee", "--seed", str(2**64)], "--seed"),
        (["Hi", "sample:coffee", "--vdd", "blank"], "--vdd"),
        (["Hi", "sample:coffee", "--alpha", "2"], "need --vdd"),
        (["Hi", "sample:coffee", "--device", "abacus"], "abacus"),
    ],
)
def test_bad_arguments_are_reported_before_the_model_loads(arguments, message, tmp_path, capsys):
    assert main(["run", *arguments, "--model", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_an_overflow_is_an_error_and_not_an_answer(smolvlm_folder, tmp_path, capsys):
    model, processor = hf.load_model(smolvlm_folder, "cpu")
    model.get_decoder().norm.weight.data *= 1e6
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    assert main(["run", "Hi", "sample:coffee", "--model", str(tmp_path), "--dtype", "float16"]) == 2
    assert "--dtype bfloat16" in capsys.readouterr().err


def test_side_by_side():
    lines = side_by_side({"plain": "A cat.", "SoFA": "A cat and a cup of coffee.\nNo dog."}, 43).splitlines()
    assert [[cell.strip() for cell in line.split("|")] for line in lines[2:]] == [
        ["A cat.", "A cat and a cup of"],
        ["", "coffee."],
        ["", "No dog."],
    ]


def test_the_quick_benchmark_checks_every_contender():
    settings = harness.Settings(best_device(), quick=True, seconds=0.01)
    results = [result for case in suite.cases(settings) for result in harness.measure(case, settings)]
    assert [(result.status, result.reason) for result in results] == [("ok", None)] * 10


def test_the_benchmark_notices_a_wrong_sofa(monkeypatch):
    settings = harness.Settings(torch.device("cpu"), quick=True, seconds=0.01)
    real = hf.enable_sofa
    monkeypatch.setattr(hf, "enable_sofa", lambda model, sigma: real(model, 0.0))
    results = harness.measure(next(suite.cases(settings)), settings)
    assert [result.contender for result in results if result.status == "wrong"] == ["SoFA"]
