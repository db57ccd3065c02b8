"""Hand-worked values, and seeded random layouts against the reference."""

import itertools
import random

import pytest
import torch

import sofa_kernels as sk
from sofa_kernels.attention.reference import dense_mask

from .support import DTYPES, check, device_of, every_backend, inputs, random_row, reference


def counting(backend, keys, queries=None):
    """q = 0 and v[j] = j, so that each output is the weighted mean of the visible positions."""
    q, k, v = inputs(backend, keys, queries)
    return q * 0, k, v * 0 + torch.arange(keys, device=v.device)[:, None]


@every_backend
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.5, 11 / 6, 2.5]),
        ({"within": "soft"}, [0.5, 13 / 7, 2.4]),
        ({"within": "full"}, [1.0, 1.875, 2.4]),
        ({"blend": "outputs"}, [0.5, 1.5, 2.5]),
    ],
)
def test_check_values(backend, options, expected):
    spans = sk.ImageSpans.from_lists([[(1, 3), (4, 6)]], 6)
    outs = [sk.sofa_attention(*counting(backend, 6), spans, s, backend=backend, **options) for s in (0, 0.5, 1)]
    assert [out[0, 0, 1, 0].item() for out in outs] == pytest.approx(expected, rel=1e-6)


@every_backend
def test_queries_are_the_last_positions(backend):
    out = sk.sofa_attention(*counting(backend, 5, queries=2), None, backend=backend)
    assert out[0, 0, :, 0].tolist() == pytest.approx([1.5, 2.0])


@pytest.mark.parametrize("within", ["causal", "soft", "full"])
@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("window", [None, 3])
def test_the_reference_follows_the_table_of_rules(within, isolate, window):
    ids, real, sigma = [-1, 0, 0, -1, 0, 1, 1, -1, 2, -1], [1, 1, 1, 1, 1, 1, 0, 1, 1, 1], 0.3

    def rule(i, j):
        images = ids[i] >= 0 and ids[j] >= 0
        if not real[j] or (window and i - j >= window) or (isolate and images and ids[i] != ids[j]):
            return 0
        if j <= i:
            return 1
        if not images:
            return 0
        return sigma if ids[i] != ids[j] else {"causal": 0, "soft": sigma, "full": 1}[within]

    spans, key_mask = sk.ImageSpans.from_image_ids(torch.tensor([ids])), torch.tensor([real]).bool()
    mask = dense_mask(spans, sigma, within=within, isolate=isolate, key_mask=key_mask, window=window)
    assert mask.flatten().tolist() == [rule(i, j) for i, j in itertools.product(range(10), repeat=2)]


@every_backend
@pytest.mark.parametrize("seed", range(36))
def test_random_layouts(backend, seed):
    rng, device = random.Random(seed), device_of(backend)
    keys, batch = rng.choice([1, 17, 129, 200, 333, 420]), rng.choice([1, 1, 2])
    queries = rng.choice([keys, keys, keys, 1, rng.randint(1, keys), keys + 40])
    heads, kv_heads = rng.choice([(1, 1), (1, 1), (2, 1), (2, 2)])
    q, k, v = inputs(backend, keys, queries, batch, heads, kv_heads, dtype=rng.choice([torch.float32, *DTYPES]))
    spans = sk.ImageSpans.from_lists([random_row(rng, keys) for _ in range(rng.choice([1, batch]))], keys)
    index, cuts = torch.arange(keys, device=device), torch.randint(keys, (batch, 1)).to(device)
    check(
        *(backend, q, k, v, spans),
        sigma=rng.choice([0, 0.25, 1, torch.rand(batch).to(device)]),
        within=rng.choice(["causal", "soft", "full"]),
        key_mask=rng.choice([None, None, index >= cuts, index <= cuts, torch.rand(batch, keys).to(device) < 0.8]),
        window=rng.choice([None, None, 1, 50, 200]),
        softcap=rng.choice([None, None, None, 1.5, 50.0]),
        scale=rng.choice([None, None, 0.4]),
    )


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("head_dim", [5, 16, 32, 64, 72, 80, 96, 128, 256])
def test_head_dims(backend, dtype, head_dim):
    spans = sk.ImageSpans.from_lists([[(2, 60), (62, 100), (130, 200)]], 203)
    check(backend, *inputs(backend, 203, head_dim=head_dim, dtype=dtype), spans)


@every_backend
@pytest.mark.parametrize("kv_heads", [1, 2, 6])
def test_grouped_heads_with_a_sigma_for_each_row(backend, kv_heads):
    spans = sk.ImageSpans.from_lists([[(1, 9), (9, 20)], [(0, 3), (5, 8), (12, 13)]], 20)
    sigma = torch.tensor([0.2, 0.9], device=device_of(backend))
    check(backend, *inputs(backend, 20, batch=2, heads=6, kv_heads=kv_heads), spans, sigma)


@every_backend
@pytest.mark.parametrize("options", [{"scale": -0.3}, {"scale": 0.0}, {"softcap": 1e4}, {"window": 2**40}])
def test_unusual_numbers(backend, options):
    check(backend, *inputs(backend, 270), sk.ImageSpans.from_lists([[(0, 130), (130, 270)]], 270), **options)


@every_backend
@pytest.mark.parametrize(("rows", "sigma"), [([(3, 20), (22, 40)], 0), ([(3, 20, 0), (22, 40, 0)], 0.7)])
def test_sigma_0_or_one_image_is_causal_attention(backend, rows, sigma):
    q, k, v = inputs(backend, 44)
    out = sk.sofa_attention(q, k, v, sk.ImageSpans.from_lists([rows], 44), sigma, backend=backend)
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True))


def test_isolate():
    check("auto", *inputs("auto", 50), sk.ImageSpans.from_lists([[(3, 20), (22, 40)]], 50), isolate=True)


@pytest.mark.parametrize(("queries", "keys"), [(30, 30), (1, 30), (4, 30), (30, 1)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_auto_on_plain_attention(queries, keys, dtype):
    q, k, v = inputs("auto", keys, queries, heads=4, kv_heads=2, dtype=dtype)
    expected = reference(q, k, v, None)[0].to(dtype)
    tolerance = {"atol": 2e-3, "rtol": 2e-3} if dtype == torch.float16 else {}
    torch.testing.assert_close(sk.sofa_attention(q, k, v, None), expected, **tolerance)


@every_backend
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_inputs(backend, batch, queries, keys):
    q, k, v = inputs(backend, keys, queries, batch)
    spans = sk.ImageSpans.from_lists([[]] * batch, keys)
    out, lse = sk.sofa_attention(q, k, v, spans, return_lse=True, backend=backend)
    assert torch.equal(out, torch.zeros_like(q))
    assert lse.shape == q.shape[:3] and lse.isneginf().all()
