"""The library as Python loads it, and its CPU kernels at each level and thread count."""

import os
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sofa_kernels as sk
from sofa_kernels import native
from tests.decoding.support import DTYPES, GPU, NAN, assert_same, assert_scores, needs_library, random_logits
from tests.native_builds import CSRC, run

pytestmark = needs_library


def decode(logits, reference, backend="native"):
    generator = torch.Generator().manual_seed(0)
    tokens = sk.vdd_sample(logits, reference, top_k=40, top_p=0.9, generator=generator, backend=backend)
    return sk.vdd_logits(logits, reference, 0.7, backend=backend), tokens


def test_its_version_is_the_packages():
    project = tomllib.loads((CSRC.parent / "pyproject.toml").read_text())["project"]
    assert native.text("sofa_version") == project["version"]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("nm"), reason="needs GNU nm")
def test_it_exports_only_its_c_interface():
    names = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", native.library_path()).split()
    assert "sofa_vdd_sample" in names
    assert [name for name in names if not name.startswith("sofa_")] == []


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_level_gives_the_portable_result(level, dtype):
    logits, reference = random_logits(5, 7777, dtype, spread=1.0)
    logits[1, 99] = NAN
    assert_same(decode(logits, reference), decode(logits, reference, "portable"))


@pytest.mark.parametrize("batch", [1, 2, 5])
@pytest.mark.parametrize("peak_at", [0, 60_000, 151_654])
def test_threads_that_share_a_row_agree(set_threads, batch, peak_at):
    logits, reference = random_logits(batch, 151_655, torch.float16)
    logits[0, peak_at], logits[1:2, peak_at] = 9, NAN
    set_threads(1)
    alone = decode(logits, reference)
    set_threads(4)
    assert_same(decode(logits, reference), alone)
    assert_scores(alone[0], logits, reference, 0.7)


def test_calls_from_several_threads_keep_their_own_results_and_errors():
    inputs = [random_logits(2, 30_000 + n) for n in range(8)]
    expected = [decode(*pair) for pair in inputs]

    def work(n):
        for _ in range(20):
            assert_same(decode(*inputs[n]), expected[n])
            with pytest.raises(ValueError, match=rf"got {n + 2}$"):
                sk.vdd_logits(*inputs[n], beta=torch.tensor([0, n + 2]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_an_unknown_level_is_named():
    with pytest.raises(ValueError, match="got 'sse'"), native.forced_cpu_level("sse"):
        pass


@pytest.mark.skipif(GPU, reason="needs a machine with no GPU")
def test_cuda_without_a_gpu_is_an_error_and_not_a_crash():
    with pytest.raises(RuntimeError, match="CUDA"):
        native.check(native.function("sofa_vdd_check_cuda")())


def test_a_damaged_library_leaves_the_portable_path_and_says_why(tmp_path):
    (tmp_path / "damaged.so").write_text("not a library")
    code = "import torch, sofa_kernels as sk; print(sk.decoding.choose_backend(torch.device('cpu')))"
    environment = os.environ | {"SOFA_KERNELS_LIBRARY": str(tmp_path / "damaged.so")}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.startswith("('portable'") and "cannot be loaded" in printed and "damaged.so" in printed
