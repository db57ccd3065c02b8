"""The tile table, compiled for real GPUs on a machine that needs none."""

import pytest
import torch

from sofa_kernels.attention.gpu.tiles import HEAD_DIMS, SHARED_MEMORY_KIB

compiler = pytest.importorskip("tests.attention.compiler")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY_KIB)
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_every_entry_compiles_and_fits(outside, architecture, head_dim, dtype):
    # Padding adds loads to the pipeline, so it is the variant that needs the most shared memory.
    binary = outside(compiler.compile_attention, architecture, dtype, head_dim, padded=True)
    assert 0 < binary.shared_bytes <= SHARED_MEMORY_KIB[architecture] * 1024
    assert "tt.dot" in binary.ttir and "tf32" not in binary.ttir


@pytest.mark.parametrize("architecture", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"])
@pytest.mark.parametrize("head_dim", [pytest.param(64, marks=pytest.mark.slow), 128])
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_the_clear_loops_are_tight(outside, architecture, head_dim, dtype):
    binary = outside(compiler.compile_attention, architecture, dtype, head_dim)
    causal, image, *masked = binary.loops
    assert binary.stack_bytes == 0 and len(masked) == 2
    for loop in (causal, image):
        assert {"sm_80": "HMMA", "sm_90": "HGMMA"}[architecture] in loop
        assert "LDGSTS" in loop and "LDG" not in loop
    assert len(image) <= 1.1 * len(causal)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head_dim", "options"),
    [
        (72, {"within": "soft"}),
        (96, {"within": "full", "softcap": 30.0, "window": 9}),
        (16, {"packed": True}),
        (80, {"packed": True, "plain": True, "causal": False}),
    ],
)
def test_other_variants_keep_their_prefetch(outside, head_dim, options):
    binary = outside(compiler.compile_attention, "sm_90", torch.bfloat16, head_dim, **options)
    assert binary.loops and all("LDGSTS" in loop for loop in binary.loops)


def test_lengths_spans_and_numbers_share_one_binary_for_each_kernel(outside):
    assert outside(compiler.count_variants, "sm_90") == 3
