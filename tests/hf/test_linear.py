"""The CPU kernel behind the linear layers of VDD's shared step."""

import pytest
import torch

from sofa_kernels import native
from sofa_kernels.hf import enable_sofa, enable_vdd, linear
from tests import native_builds

from .oracle import generate
from .tiny import tiny_example, tiny_model

pytestmark = pytest.mark.skipif(bool(native.unavailable_reason()), reason="needs the native library")


@pytest.mark.parametrize("dtype", native.DTYPE_CODES)
def test_against_float64(level, dtype):
    for rows, inputs, outputs in [(1, 1, 1), (2, 576, 192), (3, 33, 131), (5, 1000, 7), (16, 64, 66)]:
        x, weight = torch.randn(rows, 1, inputs).to(dtype), torch.randn(outputs, inputs).to(dtype)
        for bias in (None, torch.randn(outputs).to(dtype)):
            exact = torch.nn.functional.linear(x.double(), weight.double(), None if bias is None else bias.double())
            # One rounding of the result, and float32's of the sum.
            allowed = torch.finfo(dtype).eps / 2 * exact.abs() + 2e-7 * inputs
            assert ((linear.few_row_linear(x, weight, bias) - exact).abs() <= allowed).all()


def test_a_nan_stays_in_its_row():
    x = torch.randn(3, 20).index_fill(0, torch.tensor(1), torch.nan)
    assert linear.few_row_linear(x, torch.randn(5, 20), None).isnan().sum(1).tolist() == [0, 5, 0]


@pytest.fixture
def shapes(monkeypatch):
    """The shapes of the weights that reach the kernel."""
    seen, kernel = [], linear.few_row_linear
    monkeypatch.setattr(linear, "few_row_linear", lambda *args: seen.append(args[1].shape) or kernel(*args))
    return seen


def test_only_shared_steps_of_plain_layers_use_it(shapes, level):
    model, inputs = tiny_model("llava"), tiny_example("llava").inputs
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.T.contiguous().T)
    with enable_vdd(model), torch.no_grad():
        model(input_ids=inputs["input_ids"][:, -1:])
        generate(model, inputs, 1)
        with torch.autocast("cpu"):
            generate(model, inputs, 2)
        assert not shapes
        generate(model, inputs, 3)
    assert len(shapes) == (0 if level == "generic" else 2 * 4 * 7)
    assert model.lm_head.weight.shape not in shapes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_steps_are_as_close_as_separate_eager_passes(dtype):
    inputs, results = tiny_example("llava", (3,)).inputs, []
    force = {"prefix_allowed_tokens_fn": lambda _, tokens: [len(tokens)]}
    for model, options in [
        (tiny_model("llava"), {}),
        (tiny_model("llava").to(dtype), {}),
        (tiny_model("llava", "eager").to(dtype), {"output_hidden_states": True}),
    ]:
        with enable_sofa(model), enable_vdd(model, beta=0):
            results.append(generate(model, inputs, 6, **force, **options)[1])
    exact, shared, separate = results
    assert (shared - exact).abs().mean() <= 2 * (separate - exact).abs().mean()


@pytest.mark.slow
def test_under_the_sanitizers():
    assert native_builds.sanitized().run_program("linear_fuzz").split() == list(native.CPU_LEVELS)
