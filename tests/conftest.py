import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from sofa_kernels import native

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU and importlib.util.find_spec("triton"):
    # Triton reads this when a kernel is defined, so it must come before any import of Triton.
    os.environ["TRITON_INTERPRET"] = "1"
    from . import interpreter

    interpreter.patch()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def photos():
    """Paths of scikit-image's public-domain and CC0 photos, by name."""
    import skimage.data

    folder = Path(skimage.data.__file__).parent
    return {Path(name).stem: folder / name for name in ("chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg")}


@pytest.fixture(scope="module")
def outside():
    """Calls a function in a process where Triton's interpreter is off."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


def runs_here(level):
    try:
        with native.forced_cpu_level(level):
            return True
    except NotImplementedError:
        return False


@pytest.fixture(params=[] if native.unavailable_reason() else list(filter(runs_here, native.CPU_LEVELS)))
def level(request):
    with native.forced_cpu_level(request.param):
        yield request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
