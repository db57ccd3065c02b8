import pytest

from sofa_kernels import native


@pytest.fixture(autouse=True)
def _library():
    if reason := native.unavailable_reason():
        pytest.skip(reason)
