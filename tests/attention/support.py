"""What the attention tests share: back ends, inputs, and the comparison with the float64 reference."""

import random

import pytest
import torch

import sofa_kernels as sk
from sofa_kernels import native
from sofa_kernels.attention.reference import dense_attention, dense_mask, error_and_bound

GPU = torch.cuda.is_available()
DTYPES = [torch.float32, torch.float16, torch.bfloat16]

TRITON = pytest.param("triton", marks=[pytest.mark.gpu] if GPU else [])
CPU = pytest.param("cpu", marks=pytest.mark.skipif(bool(native.unavailable_reason()), reason="needs the C library"))
BACKENDS = [TRITON, CPU, "portable"]
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def device_of(backend):
    return "cuda" if GPU and backend != "cpu" else "cpu"


def inputs(backend, keys, queries=None, batch=1, heads=1, kv_heads=None, head_dim=16, dtype=torch.float32):
    shapes = [(batch, heads, keys if queries is None else queries, head_dim)]
    shapes += [(batch, kv_heads or heads, keys, head_dim)] * 2
    return [torch.randn(shape).to(device_of(backend), dtype) for shape in shapes]


def no_images(length):
    return sk.ImageSpans.from_lists([[]], length)


def random_row(rng: random.Random, length):
    """Images of very different sizes, some tiled, some touching."""
    spans, at, image = [], rng.choice([0, 0, 3, 70]), 0
    while (end := at + rng.choice([1, 2, 7, 30, 64, 100, 150])) <= length:
        spans.append((at, end, image))
        at, image = end + rng.choice([0, 0, 1, 2, 20, 90]), image + (rng.random() < 0.7)
    return spans


def reference(q, k, v, spans, sigma=0.5, scale=None, softcap=None, dtype=torch.float64, **mask_options):
    spans = (spans or no_images(k.shape[2])).to(q.device)
    mask = dense_mask(spans, sigma, queries=q.shape[2], **mask_options)
    if (key_mask := mask_options.get("key_mask")) is not None:
        k, v = (x.masked_fill(~key_mask[:, None, :, None], 0) for x in (k, v))
    return dense_attention(q.to(dtype), k.to(dtype), v.to(dtype), mask, scale, softcap)


def assert_as_good(actual, plain, exact):
    finite = exact.isfinite()
    assert torch.equal(actual.double()[~finite], exact[~finite])
    if finite.any():
        error, bound = error_and_bound(actual[finite], plain[finite], exact[finite])
        assert error <= bound


def check(backend, q, k, v, spans, sigma=0.5, **options):
    """Run a back end, compare its output and log-sum-exp with the reference, and return the output."""
    out, lse = sk.sofa_attention(q, k, v, spans, sigma, return_lse=True, backend=backend, **options)
    assert (out.shape, out.dtype, lse.dtype) == (q.shape, q.dtype, torch.float32)
    exact, plain = (reference(q, k, v, spans, sigma, dtype=dtype, **options) for dtype in (torch.float64, q.dtype))
    assert_as_good(out, plain[0], exact[0])
    assert_as_good(lse, plain[1], exact[1])
    return out
