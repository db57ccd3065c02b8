import json

import pytest
import torch
from PIL import Image

from sofa_kernels import bench, evaluation
from sofa_kernels.bench import harness
from sofa_kernels.cli import main, model_options


@pytest.fixture
def examples(pictures, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = [
        {"images": pictures[i : i + count], "question": "Is it?", "answer": "yes"} for i, count in enumerate([1, 1, 2])
    ]
    return str(write(*records))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("tune --sigmas 0 1", {"sigmas": [0, 1]}),
        ("robustness --orders 2", {"orders": 2}),
        ("pqa --sizes 2 --shuffles 0 --sigma 0.25", {"sizes": [2], "shuffles": 0, "sigma": 0.25}),
        ("pope --reference unk --alpha 2 --prior-questions 1", {"contrast": ("unk", 2), "prior_questions": 1}),
        ("sweep --vdd none --beta 0.5 --seed 3 --limit 2", {"contrast": ("none", 1, 0.5), "seed": 3, "limit": 2}),
    ],
)
def test_a_command_prints_and_plots_what_its_function_returns(smolvlm, examples, monkeypatch, capsys, flags, options):
    monkeypatch.setattr(model_options, "load", lambda arguments: smolvlm)
    name, *flags = flags.split()
    flags += [] if name == "pope" else ["--max-new-tokens", "2"]
    if "contrast" in options:
        options = options | {"contrast": evaluation.Contrast(*options["contrast"])}
    runner = evaluation.Runner(*smolvlm, max_new_tokens=2, progress=False)
    report = getattr(evaluation, name)(runner, evaluation.read_examples(examples), **options)

    assert main([name, examples, *flags, "--json", "--plot", "plot.png"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out) == json.loads(report.to_json()) and f"{name}: 100%" in output.err
    assert Image.open("plot.png").convert("L").getextrema() == (0, 255)
    assert main([name, examples, *flags]) == 0
    assert capsys.readouterr().out == f"{report}\n"


def test_a_checkpoint_folder(checkpoint, examples, capsys):
    assert main(["tune", examples, "--model", str(checkpoint), "--device", "cpu", "--max-new-tokens", "1"]) == 0
    assert "best sigma: 0.0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("tune --image-root . --plot gone/a.png", "--plot must be"),
        ("tune --plot a.txt", "--plot must be"),
        ("tune --store gone/store", "cannot keep results"),
        ("tune --max-new-tokens 0", "max_new_tokens must be"),
        ("pope --reference blank", "reference must be one of"),
        ("sweep --alpha 2", "act only with --vdd"),
        ("pqa", "sizes has 5"),
    ],
)
def test_mistakes_are_reported_before_the_model_loads(examples, monkeypatch, capsys, flags, message):
    monkeypatch.setattr(model_options, "load", pytest.fail)
    name, *flags = flags.split()
    assert main([name, examples, *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_benchmark_agrees_with_its_plain_loops():
    settings = harness.Settings(torch.device("cpu"), quick=True)
    results = [result for case in bench.cases(["evaluation"], settings) for result in harness.measure(case, settings)]
    assert [(result.status, result.reason) for result in results] == [("ok", None)] * 6
