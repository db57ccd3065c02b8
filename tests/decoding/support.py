"""What the VDD tests share: back ends, and the definition written out with nothing from the package."""

import math
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pytest
import torch

import sofa_kernels as sk
from sofa_kernels import native

GPU = torch.cuda.is_available()
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
INF, NAN = math.inf, math.nan
ALMOST_ONE = 1 - 2**-24

needs_library = pytest.mark.skipif(bool(native.unavailable_reason()), reason="needs the C library")


class Backend(NamedTuple):
    """Takes tensors on the CPU or already on its device, and gives results on the CPU."""

    name: str
    device: str

    @property
    def interpreted(self):
        return self == ("triton", "cpu")

    def move(self, value):
        if isinstance(value, list):
            return [self.move(item) for item in value]
        return value.to(self.device) if isinstance(value, torch.Tensor) else value

    def call(self, function, *args, **kwargs):
        kwargs = {key: self.move(value) for key, value in kwargs.items()}
        return function(*map(self.move, args), **kwargs, backend=self.name).cpu()

    def logits(self, *args, **kwargs):
        return self.call(sk.vdd_logits, *args, **kwargs)

    def sample(self, *args, **kwargs):
        return self.call(sk.vdd_sample, *args, **kwargs)

    def draw(self, logits, reference, uniform, alpha=1.0, beta=0.1, temperature=1.0, top_k=0, top_p=1.0):
        """The token for each uniform number. A single row serves them all."""
        uniform = torch.as_tensor(uniform, dtype=torch.float32)
        logits, reference = (self.move(x).expand(len(uniform), -1) for x in (logits, reference))
        parameters = map(torch.as_tensor, (alpha, beta, temperature, top_k, top_p))
        return self.call(torch.ops.sofa_kernels.vdd_sample, logits, [reference], *parameters, uniform)


def _backend(name, device, *marks):
    return pytest.param(Backend(name, device), id=f"{name}-{device}", marks=marks)


_NO_CUDA_BUILD = bool(torch.version.hip or native.unavailable_reason())
ON_GPU = [
    _backend("native", "cuda", pytest.mark.gpu, pytest.mark.skipif(_NO_CUDA_BUILD, reason="needs the CUDA build")),
    _backend("triton", "cuda", pytest.mark.gpu),
    _backend("portable", "cuda", pytest.mark.gpu),
]
ON_CPU = [_backend("native", "cpu", needs_library), _backend("portable", "cpu")]
INTERPRETER = [_backend("triton", "cpu", pytest.mark.skipif(GPU or not find_spec("triton"), reason="no interpreter"))]

every_backend = pytest.mark.parametrize("backend", ON_CPU + INTERPRETER + ON_GPU)
# The interpreter takes milliseconds a row, and its draw is the portable one.
every_sampler = pytest.mark.parametrize("backend", ON_CPU + ON_GPU)


def expected_scores(logits, references, alpha=1.0, beta=0.1):
    """In float64, but for the cutoff, which the definition puts in float32."""
    references = references if isinstance(references, list) else [references]
    alpha, beta = (np.asarray(x, np.float32).reshape(-1, 1).astype(float) for x in (alpha, beta))
    narrow = logits.float().cpu().numpy()
    with np.errstate(all="ignore"):
        wide, mean = narrow.astype(float), np.mean([x.double().cpu().numpy() for x in references], axis=0)
        peak = narrow.max(1, keepdims=True)
        scores = np.where(np.isfinite(mean), (1 + alpha) * wide - alpha * mean, wide)
        scores = np.where(narrow >= peak + np.log(beta).astype(np.float32), scores, -INF)
    return torch.from_numpy(np.where(np.isfinite(peak), scores, NAN))


def assert_scores(actual, logits, references, alpha=1.0, beta=0.1):
    assert actual.dtype == torch.float32 and actual.is_contiguous()
    expected = expected_scores(logits, references, alpha, beta)
    rounding = 4 * torch.finfo(torch.float32).eps * expected.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=rounding, equal_nan=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def random_logits(batch, vocab, dtype=torch.float32, spread=2.0, count=2):
    return (spread * torch.randn(count, batch, vocab)).to(dtype).unbind()
