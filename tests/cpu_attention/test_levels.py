"""The CPU kernel's own paths, at every instruction-set level that this machine runs."""

import random

import pytest
import torch

import sofa_kernels as sk
from tests.attention.support import DTYPES, check, inputs, random_row

pytestmark = pytest.mark.usefixtures("level")
every_dtype = pytest.mark.parametrize("dtype", DTYPES)


@every_dtype
@pytest.mark.parametrize("within", ["causal", "soft", "full"])
@pytest.mark.parametrize("head_dim", [7, 64, 72])
def test_tiles_and_blocks(dtype, within, head_dim):
    rng = random.Random(head_dim)
    q, k, v = inputs("cpu", 301, batch=2, heads=3, kv_heads=1, head_dim=head_dim, dtype=dtype)
    spans = sk.ImageSpans.from_lists([random_row(rng, 301) for _ in range(2)], 301)
    check("cpu", q, k, v, spans, torch.tensor([0.3, 1.0]), within=within)
    check("cpu", q, k, v, spans, within=within, key_mask=torch.rand(2, 301) > 0.2, window=150, softcap=3.0)


@every_dtype
@pytest.mark.parametrize("keys", [130, 4200])
@pytest.mark.parametrize(("queries", "group"), [(1, 1), (1, 3), (3, 2), (4, 3), (7, 1), (13, 5)])
def test_few_queries(dtype, keys, queries, group):
    """Streamed and tiled, with the keys whole and split among tasks."""
    q, k, v = inputs("cpu", keys, queries, batch=2, heads=group, kv_heads=1, head_dim=32, dtype=dtype)
    spans = sk.ImageSpans.from_lists([[(5, 90), (keys - 6, keys - 2), (keys - 2, keys)]], keys)
    key_mask = torch.arange(keys) >= torch.tensor([[3], [keys]])
    check("cpu", q, k, v, spans, within="full")
    check("cpu", q, k, v, spans, key_mask=key_mask, window=keys - 20, softcap=3.0)


@pytest.mark.parametrize("queries", [1, 20])
def test_split_keys_that_tie_at_a_huge_score_share_evenly(queries):
    q, k, v = torch.full((1, 1, queries, 16), 1e9), torch.zeros(1, 1, 5000, 16), torch.zeros(1, 1, 5000, 16)
    k[0, 0, [10, 20, 4000], 0] = 1
    v[0, 0, 4000] = 3
    torch.testing.assert_close(sk.sofa_attention(q, k, v, None, backend="cpu"), torch.ones_like(q))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("queries", [1, 16])
def test_every_16_bit_value_passes_unchanged(dtype, queries):
    v = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).reshape(1, -1, 1, 256)
    v = v.nan_to_num()  # Infinity times a masked key's zero weight is NaN, here as in torch.
    q = torch.zeros(1, queries * v.shape[1], 1, 256, dtype=dtype)
    out = sk.sofa_attention(q, torch.zeros_like(v), v, None, backend="cpu")
    torch.testing.assert_close(out[:, ::queries], v, rtol=0, atol=torch.finfo(torch.float32).tiny)


@every_dtype
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("tensor", range(3))
def test_a_nan_reaches_the_output(dtype, queries, tensor):
    qkv = inputs("cpu", 300, queries, dtype=dtype)
    qkv[tensor][0, 0, -1 if tensor == 0 else 7, 3] = torch.nan
    assert sk.sofa_attention(*qkv, None, backend="cpu")[0, 0, -1, 3].isnan()


@every_dtype
@pytest.mark.parametrize(("queries", "keys"), [(403, 403), (1, 5000), (9, 5000)])
def test_the_bits_do_not_depend_on_the_thread_count(set_threads, dtype, queries, keys):
    q, k, v = inputs("cpu", keys, queries, heads=4, kv_heads=2, head_dim=32, dtype=dtype)
    spans = sk.ImageSpans.from_lists([random_row(random.Random(0), keys)], keys)
    results = []
    for threads in (1, 2, 7):
        set_threads(threads)
        results.append(sk.sofa_attention(q, k, v, spans, window=keys - 77, return_lse=True, backend="cpu"))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
