"""Canaries: each fails if its patch in interpreter.py stops working."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off")


@triton.jit
def copy(source, target, count, read, written):
    for index in range(count):
        value = tl.load(source + index, index < read)
        tl.store(target + index, value.to(target.dtype.element_ty), index < written)


def test_runtime_loop_bounds_and_rounding_to_bfloat16():
    source, target = torch.randn(50), torch.empty(50, dtype=torch.bfloat16)
    copy[(1,)](source, target, 50, 50, 50)
    assert torch.equal(target, source.bfloat16())


@pytest.mark.parametrize(("read", "written"), [(5, 4), (4, 5)])
def test_a_stray_access_is_caught(read, written):
    with pytest.raises(Exception, match="reached outside"):
        copy[(1,)](torch.ones(4), torch.ones(4), 5, read, written)


def test_a_masked_load_without_a_default_is_garbage():
    target = torch.ones(2)
    copy[(1,)](torch.ones(2), target, 2, 1, 2)
    assert target.isnan().tolist() == [False, True]
