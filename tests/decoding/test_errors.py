import re

import numpy as np
import pytest
import torch

import sofa_kernels as sk
from sofa_kernels.decoding import choose_backend

from .support import INF, INTERPRETER, NAN, ON_CPU, needs_library

LOGITS = torch.zeros(3, 8)
BAD_VALUES = [
    *[("alpha", x) for x in (-1.0, INF, NAN)],
    *[("beta", x) for x in (-0.5, 1.5, NAN)],
    *[("temperature", x) for x in (-1.0, INF, NAN)],
    ("top_k", -1),
    *[("top_p", x) for x in (-0.5, 1.5, NAN)],
]


def calls_taking(name):
    return [sk.vdd_logits, sk.vdd_sample] if name in ("alpha", "beta") else [sk.vdd_sample]


@pytest.mark.parametrize("backend", ON_CPU + INTERPRETER)
@pytest.mark.parametrize(("name", "value"), BAD_VALUES)
def test_a_bad_value_is_named(backend, name, value):
    for call in calls_taking(name):
        with pytest.raises(ValueError, match=rf"^{name} must be .* got {value:g}"):
            backend.call(call, LOGITS, LOGITS, **{name: value})
        with pytest.raises(ValueError, match=rf"^{name}\[1\] must be .* got {value:g}"):
            backend.call(call, LOGITS, LOGITS, **{name: torch.tensor([1, value, 1])})


@pytest.mark.parametrize("backend", ON_CPU)
@pytest.mark.parametrize("value", [1.0, -0.25, NAN])
def test_the_op_refuses_a_bad_uniform_number(backend, value):
    with pytest.raises(ValueError, match=rf"uniform.* got {value:g}"):
        backend.draw(LOGITS, LOGITS, [0, value, 0])


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"logits": [[0.0]]}, TypeError, "logits must be a tensor, got list"),
        ({"logits": torch.zeros(3, 1, 8)}, ValueError, "logits must have shape [batch, vocab], got [3, 1, 8]"),
        ({"logits": LOGITS.long()}, TypeError, "logits must hold floating-point numbers, got torch.int64"),
        ({"logits": torch.zeros(3, 0)}, ValueError, "got [3, 0]"),
        ({"logits": torch.zeros(1).expand(1, 2**24 + 1)}, ValueError, "1 to 16777216 tokens, got [1, 16777217]"),
        ({"logits": torch.zeros(1).expand(2**24 + 1, 1)}, ValueError, "at most 16777216 rows"),
        ({"ref_logits": None}, TypeError, "ref_logits must be a tensor or a list of tensors, got NoneType"),
        ({"ref_logits": []}, ValueError, "ref_logits must hold at least one tensor"),
        ({"ref_logits": [LOGITS, None]}, TypeError, "got a list of NoneType"),
        ({"ref_logits": LOGITS[:1]}, ValueError, "ref_logits has shape [1, 8] but logits has [3, 8]"),
        ({"ref_logits": (LOGITS, LOGITS[:, :7])}, ValueError, "ref_logits has shape [3, 7]"),
        ({"ref_logits": LOGITS.to("meta")}, ValueError, "ref_logits is on meta but logits is on cpu"),
        ({"alpha": "1"}, TypeError, "alpha must be a number, got '1'"),
        ({"alpha": 1e300}, ValueError, "got 1e+300"),
        ({"beta": torch.zeros(2)}, ValueError, "beta must be a number or have shape [3]"),
        ({"beta": torch.zeros(3, device="meta")}, ValueError, "beta is on meta"),
        ({"top_k": 2.5}, TypeError, "top_k must be an integer, got 2.5"),
        ({"top_k": torch.ones(3)}, TypeError, "top_k must hold integers, got torch.float32"),
        ({"backend": "cuda"}, ValueError, "backend must be one of 'auto', 'native', 'triton', 'portable', got 'cuda'"),
    ],
)
def test_a_bad_argument_is_named(changed, error, message):
    for call in [sk.vdd_sample] if "top_k" in changed else [sk.vdd_logits, sk.vdd_sample]:
        with pytest.raises(error, match=re.escape(message)):
            call(**{"logits": LOGITS, "ref_logits": LOGITS} | changed)


def test_numpy_numbers_are_numbers():
    logits = torch.tensor([[0.0, 1.0]])
    assert sk.vdd_sample(logits, logits, np.float32(1), np.float64(0), top_k=np.int32(1)).tolist() == [1]


@needs_library
def test_the_largest_vocabulary():
    logits = torch.zeros(1, 2**24, dtype=torch.float16)
    logits[0, -2:] = 9
    assert sk.vdd_logits(logits, logits)[0].isfinite().nonzero().flatten().tolist() == [2**24 - 2, 2**24 - 1]
    assert sk.vdd_sample(logits, logits, top_p=0.5).tolist() == [2**24 - 2]


@needs_library
def test_auto_takes_native_code_on_a_cpu():
    assert choose_backend(torch.device("cpu")) == ("native", {})


def test_auto_explains_itself_and_a_named_back_end_never_falls_back():
    name, passed_over = choose_backend(torch.device("mps"))
    assert name == "portable" and list(passed_over) == ["native", "triton"]
    for backend, reason in passed_over.items():
        with pytest.raises(ValueError, match=re.escape(reason)):
            choose_backend(torch.device("mps"), backend)
