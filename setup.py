"""Builds csrc/ with CMake into sofa_kernels/_native. Everything else is declared in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


def configure(source: Path, build: Path) -> list[str]:
    generator = ["-G", "Ninja"] if shutil.which("ninja") and "CMAKE_GENERATOR" not in os.environ else []
    return ["cmake", "-S", str(source), "-B", str(build), *generator, *shlex.split(os.environ.get("CMAKE_ARGS", ""))]


def missing_toolchain(build: Path) -> str | None:
    """Why not even a trivial program can be built, or None if it can."""
    if not shutil.which("cmake"):
        return "cmake is not on PATH"
    probe = subprocess.run(
        configure(ROOT / "csrc/cmake/probe", build), capture_output=True, text=True, errors="replace"
    )
    return probe.stderr if probe.returncode else None


class BuildLibrary(build_ext):
    def run(self) -> None:
        prefix = (ROOT if self.inplace else Path(self.build_lib).resolve()) / "sofa_kernels" / "_native"
        # A fresh folder each time, since CMake would remember an earlier install's compilers.
        with tempfile.TemporaryDirectory() as scratch:
            build = Path(scratch, "library")
            if reason := missing_toolchain(Path(scratch, "probe")):
                self.warn(f"no working C++ compiler, so the slower PyTorch paths will serve: {reason}")
            else:
                subprocess.run(configure(ROOT / "csrc", build), check=True)
                subprocess.run(["cmake", "--build", build], check=True)
            shutil.rmtree(prefix, ignore_errors=True)
            if not reason:
                subprocess.run(["cmake", "--install", build, "--prefix", prefix], check=True)


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    """The library has no Python in it, so one wheel serves every version."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(distclass=PlatformDistribution, cmdclass={"build_ext": BuildLibrary, "bdist_wheel": AnyPythonWheel})
