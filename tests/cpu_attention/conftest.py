import pytest
import torch

from sofa_kernels import native


@pytest.fixture(autouse=True)
def _library():
    if reason := native.unavailable_reason():
        pytest.skip(reason)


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
