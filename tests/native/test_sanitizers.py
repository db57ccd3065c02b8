"""csrc/tests/vdd_fuzz.cpp on every VDD kernel: each CPU level, Arm, and the CUDA source run on the CPU."""

import os
import subprocess

import pytest

from tests.native_builds import CSRC, arm, require, run, sanitized, thread_sanitized

pytestmark = pytest.mark.slow

TEAM_OF_8, TEAM_OF_4 = 140_000, 70_000  # The most tokens in a row.


def fuzz(build, device, first_seed, cases, most_tokens):
    """Returns what ran. Every row must agree with the oracle, and good and bad rows must both occur."""
    ran, counts = build().run_program("vdd_fuzz", device, first_seed, cases, most_tokens).splitlines()
    good_rows, bad_rows = map(int, counts.split())
    assert good_rows > cases and bad_rows > 0
    return ran.strip()


def test_every_cpu_level_under_address_sanitizer(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # It runs more threads than a small machine has cores.
    assert fuzz(sanitized, "cpu", 0, 100, TEAM_OF_4) == "generic avx2 avx512 avx512_bf16"


def test_arm():
    assert fuzz(arm, "cpu", 1000, 60, 40_000) == "generic"


@pytest.mark.parametrize(
    ("gpu", "first_seed", "cases"), [("clusters", 2000, 40), ("cooperative", 3000, 30), ("partitioned", 4000, 15)]
)
def test_cuda_source_under_address_sanitizer(monkeypatch, gpu, first_seed, cases):
    monkeypatch.setenv("SOFA_EMULATED_GPU", gpu)
    assert fuzz(sanitized, "cuda", first_seed, cases, TEAM_OF_8) == "cuda"


@pytest.mark.parametrize(("gpu", "first_seed"), [("cooperative", 0), ("clusters", 20)])
def test_cuda_source_under_thread_sanitizer(monkeypatch, gpu, first_seed):
    monkeypatch.setenv("SOFA_EMULATED_GPU", gpu)
    assert fuzz(thread_sanitized, "cuda", first_seed, 20, TEAM_OF_4) == "cuda"


def test_thread_sanitizer_sees_a_missing_barrier(tmp_path):
    """A canary: were the fibers ordered by accident, the test above would pass whatever the kernels did."""
    require("g++")
    source = (CSRC / "vdd/cuda/team.cuh").read_text()
    broken = source.replace("__syncthreads();", "", 1)
    assert broken != source
    (tmp_path / "vdd/cuda").mkdir(parents=True)
    (tmp_path / "vdd/cuda/team.cuh").write_text(broken)

    objects = [
        path for path in thread_sanitized().folder.glob("CMakeFiles/sofa_*/**/*.o") if path.stem != "kernels.cpp"
    ]
    includes = [f"-I{folder}" for folder in (tmp_path, CSRC, CSRC / "include", CSRC / "tests/emulated_cuda")]
    sources = CSRC / "tests/emulated_cuda/kernels.cpp", CSRC / "tests/vdd_fuzz.cpp"
    run("g++", "-std=c++17", "-fsanitize=thread", *includes, *sources, *objects, "-o", tmp_path / "fuzz")
    command = [tmp_path / "fuzz", "cuda", "0", "20", str(TEAM_OF_4)]
    result = subprocess.run(
        command, env=os.environ | {"TSAN_OPTIONS": "halt_on_error=1"}, capture_output=True, text=True
    )
    assert "ThreadSanitizer: data race" in result.stderr
