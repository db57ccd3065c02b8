"""Installs as a user makes them, outside the checkout. pip fetches the build requirements, so these need an index."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.native_builds import CSRC, require, run

pytestmark = pytest.mark.slow

NO_COMPILER = {"CC": "false", "CXX": "false"}
MAIN_JOB = """
import torch, sofa_kernels as sk
from sofa_kernels import cli
logits, reference = torch.tensor([[2.0, 1, 0, -1]]), torch.tensor([[3.0, 0, -2, -9]])
assert sk.vdd_logits(logits, reference).tolist() == [[1, 2, 2, -torch.inf]]
assert sk.vdd_sample(logits, reference, temperature=0).tolist() == [1]
print(sk.__file__)
if not sk.native.unavailable_reason() and sk.native.function("sofa_vdd_check_cuda")():
    print(sk.native.text("sofa_last_error"))
raise SystemExit(cli.main(["check", "--device", "cpu"]))
"""


def python(*arguments, cwd, **variables):
    """Runs Python where it cannot find the checkout."""
    inherited = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "SOFA_KERNELS_LIBRARY")}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)


def output(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(requirement, folder, **variables):
    options = "--no-deps", "--target", folder / "site"
    return python("-m", "pip", "install", *options, requirement, cwd=folder, **variables)


def main_job(folder):
    printed = output(python("-c", MAIN_JOB, cwd=folder, PYTHONPATH=str(folder / "site")))
    assert printed.startswith(str(folder / "site"))
    return printed


def hiding_nvcc():
    folders = [*os.get_exec_path(), "/usr/local/cuda/bin"]
    hidden = ";".join(folder for folder in folders if Path(folder, "nvcc").exists())
    return {"CMAKE_ARGS": f"'-DCMAKE_IGNORE_PATH={hidden}'", "CUDA_HOME": "", "CUDA_PATH": ""}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the files that a build needs."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("csrc", "sofa_kernels"):
        shutil.copytree(CSRC.parent / name, folder / name, ignore=shutil.ignore_patterns("_native", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(CSRC.parent / name, folder)
    git = "git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Source"]):
        run(*git, *command)
    return folder


@pytest.fixture(scope="module")
def sdist(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    output(python("-m", "build", "--sdist", "--outdir", folder, source, cwd=folder))
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def full_install(sdist, tmp_path_factory):
    """The sdist, built into a wheel with every compiler here, and installed with none."""
    folder = tmp_path_factory.mktemp("wheel")
    output(python("-m", "pip", "wheel", "--no-deps", sdist, cwd=folder, CMAKE_ARGS="-DSOFA_WERROR=ON"))
    (wheel,) = folder.glob("sofa_kernels-*-py3-none-*.whl")
    assert not wheel.name.endswith("any.whl")
    output(install(wheel, folder, **NO_COMPILER))
    return folder


def test_a_wheel_from_the_sdist_runs_native_code(full_install):
    printed = main_job(full_install)
    assert "vdd_logits uses native" in printed and "vdd_sample uses native" in printed


def test_the_wheel_has_every_architecture_that_nvcc_lists(full_install):
    require("nvcc")
    cuobjdump = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    library = full_install / "site/sofa_kernels/_native/lib/libsofa_kernels.so"
    listed = {int(number) for number in re.findall(r"\d+", run("nvcc", "--list-gpu-code")) if int(number) >= 75}
    built = re.findall(r"sm_(\d+)\.cubin", run(cuobjdump, "--list-elf", library))
    assert set(map(int, built)) == listed
    assert "sm_90.ptx" in run(cuobjdump, "--list-ptx", library)

    spilled_bytes = re.findall(r"STACK:(\d+)", run(cuobjdump, "--dump-resource-usage", library))
    assert len(spilled_bytes) == 2 * len(listed) and max(map(int, spilled_bytes)) <= 64


def test_a_c_program_finds_links_and_calls_the_installed_library(full_install, tmp_path):
    require("cmake", "gcc")
    code = "from sofa_kernels import native; print(native.cmake_dir(), native.include_dir(), native.library_path())"
    paths = output(python("-c", code, cwd=tmp_path, PYTHONPATH=str(full_install / "site")))
    cmake_dir, include_dir, library = map(Path, paths.split())
    project = shutil.copytree(CSRC / "examples", tmp_path / "project")
    run("cmake", "-S", project, "-B", tmp_path / "build", f"-Dsofa_kernels_DIR={cmake_dir}")
    run("cmake", "--build", tmp_path / "build")
    strict = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"
    linking = library, f"-Wl,-rpath,{library.parent}"
    run("gcc", *strict, f"-I{include_dir}", project / "vdd.c", *linking, "-o", tmp_path / "by_hand")
    for program in (tmp_path / "build/vdd", tmp_path / "by_hand"):
        assert run(program).splitlines()[1:] == ["scores 1 2 2 -inf", "token 1"]


def test_a_git_url_with_gcc_but_no_nvcc(source, tmp_path):
    output(install(f"git+file://{source}", tmp_path, **hiding_nvcc()))
    printed = main_job(tmp_path)
    assert "vdd_sample uses native" in printed and "built without CUDA" in printed


@pytest.mark.parametrize("kind", ["sdist", "git"])
def test_without_a_compiler_the_portable_path_serves_and_check_says_so(source, sdist, kind, tmp_path):
    output(install(sdist if kind == "sdist" else f"git+file://{source}", tmp_path, **NO_COMPILER))
    printed = main_job(tmp_path)
    assert "vdd_sample uses portable" in printed and "install GCC or Clang" in printed


def test_an_error_in_our_source_fails_the_install(source, tmp_path):
    broken = shutil.copytree(source, tmp_path / "broken")
    (broken / "csrc/common/status.cpp").write_text("#error a fault of ours\n")
    result = install(broken, tmp_path, **hiding_nvcc())
    assert result.returncode != 0 and "a fault of ours" in result.stderr


def test_a_broken_nvcc_leaves_the_cpu_build(tmp_path, monkeypatch):
    require("cmake")
    monkeypatch.setenv("CUDACXX", shutil.which("false"))
    run("cmake", "-S", CSRC, "-B", tmp_path, "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON")
    assert "no_cuda.cpp" in (tmp_path / "compile_commands.json").read_text()
