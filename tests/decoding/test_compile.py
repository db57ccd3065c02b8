"""The Triton kernel, compiled for real GPUs on a machine that needs none."""

import re

import pytest
import torch

targets = pytest.importorskip("tests.triton_targets")


def compile_contrast(architecture, batch, vocab, alpha, beta, references=1):
    from sofa_kernels.decoding.triton_kernel import launch

    logits, out = torch.empty(batch, vocab, dtype=torch.float16), torch.empty(batch, vocab)
    return targets.compiled_for(architecture, lambda: launch(out, logits, [logits] * references, alpha, beta))[0]


def machine_code(architecture, *arguments):
    kernel = compile_contrast(architecture, 2, 152_064, *arguments)
    if "amdgcn" in kernel.asm:
        return kernel.asm["amdgcn"]
    return targets.cuobjdump(kernel, "--dump-resource-usage") + targets.cuobjdump(kernel, "--dump-sass")


def count_variants():
    return len({compile_contrast("sm_90", 1 + n % 9, 2 + n, n % 20 / 4, n % 20 / 19).hash for n in range(200)})


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120", "gfx942"])
@pytest.mark.parametrize("arguments", [(1.0, 0.1, 1), (torch.ones(2), torch.ones(2), 2)], ids=["numbers", "per row"])
def test_it_compiles_with_wide_loads_and_no_spills(outside, architecture, arguments):
    code = outside(machine_code, architecture, *arguments)
    assert re.search(r"LDG\.E\.128|(global|buffer)_load_dwordx4", code)
    assert re.search(r"STACK:0\b|ScratchSize: 0\b", code)


@pytest.mark.slow
def test_sizes_and_values_need_few_compiles(outside):
    assert outside(count_variants) == 2  # Rows that are a multiple of 16 long, and the rest.
