"""Builds of the whole C library for the slow tests, each made once a session, and the programs in csrc/tests."""

import atexit
import functools
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

CSRC = Path(__file__).parents[1] / "csrc"
ARM_COMPILER = "aarch64-linux-gnu-g++"


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def require(*tools):
    if platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 host")
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")


class Build(NamedTuple):
    folder: Path
    compiler: tuple[str, ...]
    launcher: tuple[str, ...] = ()

    @property
    def library(self):
        return self.folder / "libsofa_kernels.so"

    def run_program(self, name, *arguments):
        """Compile csrc/tests/NAME.cpp against this build, run it, and return what it prints."""
        program = self.folder / name
        includes = (f"-I{CSRC}", f"-I{CSRC / 'include'}")
        linking = (self.library, f"-Wl,-rpath,{self.folder}", "-pthread")
        if not program.exists():
            run(*self.compiler, "-std=c++17", "-O1", *includes, CSRC / "tests" / f"{name}.cpp", *linking, "-o", program)
        return run(*self.launcher, program, *arguments)


def _build(compiler, *options):
    folder = Path(tempfile.mkdtemp(prefix="sofa-build-"))
    atexit.register(shutil.rmtree, folder)
    run("cmake", "-S", CSRC, "-B", folder, f"-DCMAKE_CXX_COMPILER={compiler}", "-DSOFA_CUDA=OFF", *options)
    run("cmake", "--build", folder)
    return folder


@functools.cache
def sanitized():
    """Under AddressSanitizer and UBSan. CUDA and any level that this CPU lacks are emulated, so every kernel runs."""
    require("cmake", "g++")
    options = ["-DSOFA_SANITIZE=address,undefined", "-DCMAKE_CXX_FLAGS_RELEASE=-O1"]
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        if not Path("/usr/include/simde").exists():
            pytest.skip("needs SIMDe (libsimde-dev)")
        options.append("-DSOFA_EMULATE_AVX512=ON")
    return Build(_build("g++", *options, "-DSOFA_EMULATE_CUDA=ON"), ("g++", "-fsanitize=address,undefined"))


@functools.cache
def thread_sanitized():
    """Under ThreadSanitizer, for the CUDA source. Without OpenMP, whose own synchronisation it cannot see."""
    require("cmake", "g++")
    options = ("-DSOFA_SANITIZE=thread", "-DSOFA_OPENMP=OFF", "-DCMAKE_CXX_FLAGS_RELEASE=-O1")
    return Build(_build("g++", *options, "-DSOFA_EMULATE_CUDA=ON"), ("g++", "-fsanitize=thread"))


@functools.cache
def arm():
    """For 64-bit Arm and without OpenMP, as on a Mac, run under qemu."""
    require("cmake", ARM_COMPILER, "qemu-aarch64")
    target = ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64")
    folder = _build(ARM_COMPILER, *target, "-DSOFA_OPENMP=OFF", "-DSOFA_WERROR=ON")
    return Build(folder, (ARM_COMPILER,), ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"))
