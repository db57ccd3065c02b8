"""What only a real GPU can show. The rest of the suite also runs on one when it is there."""

import random

import pytest
import torch

import sofa_kernels as sk

from .support import DTYPES, check, inputs, random_row

pytestmark = pytest.mark.gpu


def layout(seed, length):
    return sk.ImageSpans.from_lists([random_row(random.Random(seed), length)], length, "cuda")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_long_prompt_matches_the_reference_and_repeats_bit_for_bit(dtype, head_dim):
    q, k, v = inputs("triton", 4100, heads=4, kv_heads=2, head_dim=head_dim, dtype=dtype)
    spans = layout(0, 4100)
    first = check("triton", q, k, v, spans)
    assert all(torch.equal(sk.sofa_attention(q, k, v, spans, backend="triton"), first) for _ in range(20))


def test_under_the_sanitizer():
    """Small enough for compute-sanitizer, with clear, masked and ragged tiles in both walks."""
    q, k, v = inputs("triton", 777, heads=2, head_dim=128, dtype=torch.float16)
    for key_mask in (None, torch.arange(777, device="cuda")[None] >= 5):
        check("triton", q, k, v, layout(0, 777), key_mask=key_mask)


def test_graph_replay_sees_new_inputs_spans_and_sigma():
    q, k, v = inputs("triton", 900, heads=2, head_dim=64, dtype=torch.float16)
    spans, sigma = layout(0, 900), torch.tensor([0.5], device="cuda")
    sk.sofa_attention(q, k, v, spans, sigma)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sk.sofa_attention(q, k, v, spans, sigma)
    for seed, value in enumerate([0.1, 0.0, 1.0], 1):
        k.normal_()
        spans.copy_(layout(seed, 900))
        sigma.fill_(value)
        graph.replay()
        assert torch.equal(out, sk.sofa_attention(q, k, v, layout(seed, 900), value))


def test_a_device_table_costs_no_sync_and_a_bad_row_is_nan():
    q, k, v = inputs("triton", 300, batch=2, dtype=torch.float16)
    table = torch.tensor([[(0, 100), (100, 300)], [(0, 100), (50, 9000)]], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = sk.sofa_attention(q, k, v, sk.ImageSpans(table, 300))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out[0].isfinite().all() and out[1].isnan().all()


def test_a_side_stream():
    q, k, v = inputs("triton", 900, dtype=torch.float16)
    spans, stream = layout(0, 900), torch.cuda.Stream()
    expected = sk.sofa_attention(q, k, v * 2, spans)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # A kernel on the wrong stream would now read v before it is doubled.
        out = sk.sofa_attention(q, k, v.mul_(2), spans)
    stream.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_current():
    check("triton", *(x.to("cuda:1") for x in inputs("triton", 300)), layout(0, 300))
