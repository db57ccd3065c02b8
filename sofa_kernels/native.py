"""Finds and loads libsofa_kernels, the C library that holds the CPU and CUDA kernels."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Loaded before the library, whose OpenMP runtime then resolves to torch's: one thread pool, not two.
import torch

DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
CPU_LEVELS = ("generic", "avx2", "avx512", "avx512_bf16")

_PREFIX = Path(__file__).parent / "_native"
_EXCEPTIONS: dict[int, type[Exception]] = {1: ValueError, 2: NotImplementedError, 3: MemoryError}


def library_path() -> Path:
    """The shared library: the package's own, unless SOFA_KERNELS_LIBRARY names another build."""
    name = "libsofa_kernels.dylib" if sys.platform == "darwin" else "libsofa_kernels.so"
    return Path(os.environ.get("SOFA_KERNELS_LIBRARY") or _PREFIX / "lib" / name)


def include_dir() -> Path:
    """The folder that holds sofa_kernels.h."""
    return _installed(_PREFIX / "include")


def cmake_dir() -> Path:
    """The value of `sofa_kernels_DIR` for CMake's `find_package(sofa_kernels)`."""
    return _installed(_PREFIX / "lib" / "cmake" / "sofa_kernels")


def _installed(path: Path) -> Path:
    if not path.exists():
        raise FileNotFoundError(_not_built(path))
    return path


def _not_built(path: Path) -> str:
    return (
        f"the native library was not built ({path} is missing); install GCC or Clang 10 or later, and nvcc for CUDA, "
        "then run `pip install --force-reinstall --no-deps --no-cache-dir .` in the source folder"
    )


@functools.cache
def _load() -> ctypes.CDLL | str:
    path = library_path()
    if not path.exists():
        return _not_built(path)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        return f"the native library cannot be loaded: {error}"


def unavailable_reason() -> str | None:
    """None when the library loads; otherwise why not, and how to get it."""
    loaded = _load()
    return loaded if isinstance(loaded, str) else None


@functools.cache
def function(name: str, *argtypes: Any, restype: Any = ctypes.c_int32) -> Any:
    """A C function of the library, which releases the GIL while it runs. By default it returns a status."""
    loaded = _load()
    if isinstance(loaded, str):
        raise RuntimeError(loaded)
    return ctypes.CFUNCTYPE(restype, *argtypes)((name, loaded))


def text(name: str) -> str:
    """Calls a C function that takes nothing and returns a string."""
    return function(name, restype=ctypes.c_char_p)().decode()


def check(status: int) -> None:
    """Raises the exception for a failed call's status, with the library's message."""
    if status:
        raise _EXCEPTIONS.get(status, RuntimeError)(text("sofa_last_error"))


def cpu_level() -> str:
    """The instruction set that the CPU kernels use: one of CPU_LEVELS."""
    return text("sofa_cpu_level")


def has_wide_vectors() -> bool:
    """Whether the CPU kernels run on AVX2 or better, where they are known to beat torch's."""
    return unavailable_reason() is None and cpu_level() != "generic"


@contextmanager
def forced_cpu_level(level: str) -> Iterator[None]:
    """Runs the whole process's CPU kernels at another level. Raises NotImplementedError if this CPU lacks it."""
    set_level, previous = function("sofa_set_cpu_level", ctypes.c_char_p), cpu_level()
    check(set_level(level.encode()))
    try:
        yield
    finally:
        check(set_level(previous.encode()))
