import pytest
import torch

import sofa_kernels as sk

from .support import NAN

PROBS, PRIOR = torch.tensor([0.8, 0.2]), torch.tensor([0.9, 0.1])


@pytest.mark.parametrize(("normalize", "expected"), [("softmax", [0.248, 0.752]), ("linear", [0.308, 0.692])])
def test_the_definitions_example(normalize, expected):
    assert sk.calibrate(PROBS, PRIOR, normalize).tolist() == pytest.approx(expected, abs=5e-4)


def test_each_vector_is_normalised_before_the_references_are_averaged():
    probs, first, second = torch.rand(3, 5, 4, dtype=torch.float64)
    p, q, r = (x / x.sum(1, keepdim=True) for x in (probs, first, second))
    torch.testing.assert_close(sk.calibrate(probs * 1e-60, [first * 1e-70, second]), (2 * p / (q + r)).softmax(1))


@pytest.mark.parametrize("normalize", ["softmax", "linear"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_zero_probabilities_stay_finite(normalize, dtype):
    probs, prior = torch.tensor([[[0.5, 0.5, 0]], [[1, 0, 0]]], dtype=dtype)
    out = sk.calibrate(probs, prior, normalize)
    torch.testing.assert_close(out, torch.tensor([[0.0, 1, 0]]))


@pytest.mark.parametrize("normalize", ["softmax", "linear"])
def test_gradients(normalize):
    inputs = [x.requires_grad_() for x in torch.rand(2, 3, 4, dtype=torch.float64) + 0.1]
    assert torch.autograd.gradcheck(lambda *x: sk.calibrate(*x, normalize), inputs)


@pytest.mark.parametrize("row", [[-0.1, 0.5], [NAN, 0.5], [0.0, 0.0]])
def test_a_bad_row_raises_or_is_nan_where_it_cannot_be_read(row):
    bad = torch.tensor([[0.8, 0.2], row])
    with pytest.raises(ValueError, match=r"^probs must be finite"):
        sk.calibrate(bad, PRIOR.expand(2, 2))
    with pytest.raises(ValueError, match=r"^ref_probs must be finite"):
        sk.calibrate(PROBS, bad[1])
    compiled = torch.compile(sk.calibrate, backend="eager", fullgraph=True)
    assert compiled(bad, PRIOR.expand(2, 2)).isnan().tolist() == [[False, False], [True, True]]


def test_a_bad_argument_is_named():
    with pytest.raises(ValueError, match=r"normalize must be one of .* got 'sum'"):
        sk.calibrate(PROBS, PRIOR, "sum")
    with pytest.raises(ValueError, match=r"ref_probs has shape \[1\] but probs has \[2\]"):
        sk.calibrate(PROBS, PRIOR[:1])
    with pytest.raises(TypeError, match="probs must be a tensor, got list"):
        sk.calibrate([0.8, 0.2], PRIOR)
