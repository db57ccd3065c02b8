"""Other builds of the kernel: under sanitizers, for processors that this machine is not, and as machine code."""

import re

import pytest

from tests import native_builds
from tests.native_builds import ARM_COMPILER, CSRC, require, run

pytestmark = pytest.mark.slow

AVX2 = ("g++", "-mavx2", "-mfma", "-mf16c")
AVX512_BF16 = (*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512bf16")


@pytest.mark.parametrize(
    ("build", "levels", "cases"),
    [(native_builds.sanitized, "generic avx2 avx512 avx512_bf16", 600), (native_builds.arm, "generic", 150)],
    ids=["sanitized", "arm"],
)
def test_fuzz(monkeypatch, build, levels, cases):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # It runs more threads than a small machine has cores.
    ran, counts = build().run_program("attention_fuzz", 0, cases).splitlines()
    valid, bad_tables, bad_arguments = map(int, re.findall(r"\d+", counts))
    assert ran.strip() == levels
    assert valid > cases / 2 and bad_tables > cases / 20 and bad_arguments > cases


@pytest.mark.parametrize(
    ("compiler", "objdump", "formats", "sums"),
    [
        (AVX2, "objdump", 1, 12),
        (AVX512_BF16, "objdump", 2, 24),
        ((ARM_COMPILER, "-fno-schedule-insns"), "aarch64-linux-gnu-objdump", 1, 24),
    ],
    ids=["avx2", "avx512_bf16", "neon"],
)
def test_the_products_stay_in_registers(tmp_path, compiler, objdump, formats, sums):
    require(compiler[0], objdump)
    flags = ("-std=c++17", "-O3", "-fPIC", "-DSOFA_ISA=level", f"-I{CSRC}", f"-I{CSRC / 'include'}")
    run(*compiler, *flags, "-c", CSRC / "attention" / "kernel.cpp", "-o", tmp_path / "kernel.o")
    listing = run(objdump, "-d", "-C", "--no-show-raw-insn", tmp_path / "kernel.o")
    products = re.findall(r"^\w+ <void [\w:]+multiply_(?:keys|values)<[\w:]+, 3>.*?\n\n", listing, re.M | re.S)
    assert len(products) == 2 * formats
    for product in products:
        loop = shortest_loop(product)
        assert sum(line.startswith(("vfmadd", "vdpbf16ps", "fmla")) for line in loop) == sums
        assert not [line for line in loop if re.search(r"%rsp|\[sp|^st[rp]|^vmov.*\)$", line)]
        assert len(loop) <= 2 * sums


def shortest_loop(function):
    lines = [(int(address, 16), text) for address, text in re.findall(r"^\s+(\w+):\t(.*)", function, re.M)]
    jumps = [(re.match(r"(?:j\w+|b\.\w+)\s+(\w+) <", text), address) for address, text in lines]
    loops = [[text for at, text in lines if int(jump[1], 16) <= at <= end] for jump, end in jumps if jump]
    return min((loop for loop in loops if any(re.match("vfmadd|vdpbf16ps|fmla", text) for text in loop)), key=len)
