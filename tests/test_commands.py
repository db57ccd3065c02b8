"""`sofa-kernels check` and `bench`, and the machinery of the GPU report."""

import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks import gpu_report
from sofa_kernels import decoding, native
from sofa_kernels.attention.reference import dense_mask
from sofa_kernels.bench import attention, harness, layouts
from sofa_kernels.bench.meters import Lap
from sofa_kernels.cli import main

CPU = harness.Settings(torch.device("cpu"), quick=True, seconds=0.001)


def test_check_passes_and_notices_a_wrong_op(capsys, monkeypatch):
    assert main(["check"]) == 0
    assert capsys.readouterr().out.count("  ok") == 9
    right = decoding.vdd_logits
    monkeypatch.setattr(decoding, "vdd_logits", lambda *logits: right(*logits, alpha=0.99))
    assert main(["check"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 3


def test_check_says_how_to_get_the_missing_library():
    command = [sys.executable, "-m", "sofa_kernels", "check", "--device", "cpu"]
    output = subprocess.check_output(command, env=os.environ | {"SOFA_KERNELS_LIBRARY": "absent"}, text=True)
    assert output.count("uses portable") == 3 and "pip install" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--device", "cuda:99"], "'cuda:99' is not available"),
        (["check", "--device", "gpu"], "got 'gpu'"),
        (["bench", "vision"], "suite must be one of"),
        (["bench", "--quick", "--only", "nothing"], "nothing"),
        (["bench", "--seconds", "-1"], "--seconds"),
        (["bench", "--plot", "absent/plot.png"], "absent"),
    ],
)
def test_bad_arguments_get_a_message(capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_bench_gives_json_and_a_plot(capsys, tmp_path):
    options = ["--quick", "--only", "padded", "--seconds", "0.001", "--json", "--plot", str(tmp_path / "plot.png")]
    assert main(["bench", "attention", "--device", "cpu", *options]) == 0
    results = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert {result["status"] for result in results} == {"ok"}
    assert max(result["speedup"] for result in results if result["role"] == "peer") == 1
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_bench_runs_at_a_chosen_cpu_level(capsys, level):
    options = ["--quick", "--only", "2x56", "--seconds", "0.001", "--json", "--cpu-level", level]
    with native.forced_cpu_level("generic"):
        assert main(["bench", "attention", "--device", "cpu", *options]) == 0
        assert native.cpu_level() == "generic"
    assert {json.loads(line)["machine"]["cpu_level"] for line in capsys.readouterr().out.splitlines()} == {level}


def test_a_cpu_level_that_cannot_run_gets_a_message(capsys, monkeypatch):
    monkeypatch.setattr(native, "_load", lambda: "the native library was not built")
    monkeypatch.setattr(native, "function", native.function.__wrapped__)
    assert main(["bench", "--cpu-level", "avx2"]) == 2
    assert "--cpu-level: the native library was not built" in capsys.readouterr().err


def test_only_right_contenders_are_timed_and_ranked():
    def absent():
        raise harness.Missing("not installed")

    def verify(lap):
        assert lap.output == "right"

    contenders = [
        harness.Contender("ours", "ours", lambda: lambda: Lap(0.001, "right")),
        harness.Contender("slow", "peer", lambda: lambda: Lap(0.003, "right")),
        harness.Contender("quick but wrong", "peer", lambda: lambda: Lap(0.0001, "wrong")),
        harness.Contender("absent", "peer", absent),
        harness.Contender("crashing", "peer", lambda: lambda: 1 / 0),
    ]
    results = harness.measure(harness.Case("case", lambda: contenders, verify), CPU)
    assert [result.status for result in results] == ["ok", "ok", "wrong", "missing", "failed"]
    assert [result.speedup for result in results] == [pytest.approx(3), 1, None, None, None]


def test_useful_work_is_the_count_of_visible_pairs():
    layout = layouts.prompt("", [3, 2], 5, tiles=2)
    assert layout.visible_pairs() == dense_mask(layout.spans("cpu"), key_mask=layout.key_mask("cpu")).count_nonzero()


def test_the_attention_check_sees_a_wrong_sigma():
    work = attention.workload(layouts.SHORT, (1, 1, 150, 64), torch.bfloat16, CPU.device)
    wrong = attention.sofa_attention(work.q, work.k, work.v, work.layout.spans(CPU.device), 0.4)
    with pytest.raises(AssertionError, match="off by"):
        attention.verify(work, wrong)


def test_the_report_carries_on_past_failures_and_keeps_partial_results(tmp_path):
    scripts = {"crash": "1 / 0", "hang": "print('{\"a\": 1}'); import time; time.sleep(60)", "fine": "print('hello')"}
    steps = [gpu_report.Step(name, [sys.executable, "-c", script], 1) for name, script in scripts.items()]
    gpu_report.report([*steps, gpu_report.Step("absent", ["no-such-tool"], 1)], tmp_path / "report.json", 6)
    crash, hang, fine, absent = json.loads((tmp_path / "report.json").read_text())
    assert crash["status"] == "failed" and "ZeroDivisionError" in crash["log"]
    assert (hang["status"], hang["results"]) == ("out of time", [{"a": 1}])
    assert (fine["status"], fine["log"], absent["status"]) == ("ok", "hello", "missing")
