"""The kinds of fault that attention kernels are known for, on every back end."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sofa_kernels as sk
from sofa_kernels import plan as planning
from sofa_kernels.attention import backends
from sofa_kernels.attention.problem import Problem

from .support import CPU, DTYPES, GPU, TRITON, assert_as_good, check, device_of, every_backend, inputs, reference

WITHIN = ["causal", "soft", "full"]


@every_backend
def test_the_key_loop_goes_past_the_diagonal(backend):
    q, k, v = inputs(backend, 600)
    v[:, :, :520] = v[:, :, 590:] = 0
    out = check(backend, q, k, v, sk.ImageSpans.from_lists([[(5, 70), (520, 590)]], 600))
    assert out[0, 0, 5:70].abs().amax(1).min() > 0
    assert not out[0, 0, :5].any() and not out[0, 0, 70:520].any()


@every_backend
@pytest.mark.parametrize("within", WITHIN)
@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_spans_at_tile_edges(backend, within, shift):
    edges = [(0, 64 + shift), (64 + shift, 128 + shift), (128 + shift, 129 + shift), (192 + shift, 256 + shift)]
    spans = sk.ImageSpans.from_lists([[*edges, (256 + shift, 320 + shift)]], 320 + shift)
    check(backend, *inputs(backend, 320 + shift), spans, within=within)


@every_backend
@pytest.mark.parametrize("within", WITHIN)
def test_padding_never_comes_back(backend, within):
    q, k, v = inputs(backend, 266, batch=5)
    real = torch.ones(5, 266, dtype=torch.bool, device=q.device)
    real[0, :263] = real[1, 100:] = real[2, 40:45] = real[2, 200] = real[3] = real[4, :3] = False
    k, v = (x.masked_fill(~real[:, None, :, None], math.nan) for x in (k, v))
    spans = sk.ImageSpans.from_lists([[(3, 60), (62, 130), (130, 265)]], 266)
    out = check(backend, q, k, v, spans, key_mask=real, within=within)
    assert not out[3].any()
    for row in (0, 1, 2, 4):
        kept = real[row]
        alone = sk.ImageSpans.from_image_ids(spans.image_ids[:, kept.cpu()])
        expected = sk.sofa_attention(*(x[row, None][:, :, kept] for x in (q, k, v)), alone, within=within)
        torch.testing.assert_close(out[row, None][:, :, kept], expected)


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [32.0, 3000.0, 60000.0])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter reports the overflow that the kernel repairs.
def test_extreme_scores(backend, dtype, size, sign):
    """All visible scores are equal and huge, so the output is a plain mean. Hidden keys score far higher."""
    q, k, v = inputs(backend, 300, dtype=dtype)
    q, k = torch.full_like(q, size), torch.zeros_like(k)
    k[..., 0] = sign * size
    k[:, :, 290:] = size
    spans = sk.ImageSpans.from_lists([[(3, 100), (100, 290)]], 300)
    out = sk.sofa_attention(q, k, v, spans, 1.0, scale=0.3, backend=backend)
    mean = sk.sofa_attention(q * 0, k, v, spans, 1.0, backend=backend)
    assert out.isfinite().all()
    torch.testing.assert_close(out[:, :, :290], mean[:, :, :290], atol=4 * torch.finfo(dtype).eps, rtol=0)


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tiny_sigma_still_counts_against_a_high_score(backend, dtype):
    q, k, v = inputs(backend, 280, dtype=dtype)
    q[..., 0], k[..., 0], k[:, :, 140:, 0] = 16, 0, 17
    check(backend, q, k, v, sk.ImageSpans.from_lists([[(0, 140), (140, 280)]], 280), sigma=1e-30)


@pytest.mark.parametrize("backend", [TRITON, CPU])
@pytest.mark.parametrize("far", [0, 1, 2])
def test_offsets_past_32_bits(backend, far):
    q, k, v = inputs(backend, 700 if far == 2 else 20, batch=3 - far, heads=3 if far == 1 else 1, dtype=torch.float16)
    # Pages that are never touched cost no memory.
    arena = torch.empty(2**31 + 2**24, dtype=q.dtype, device=q.device)
    strides = list(q.stride())
    strides[far] = 2**31 // (q.shape[far] - 1) // 8 * 8 + 8
    views = [arena.as_strided(x.shape, strides, n * 2**20).copy_(x) for n, x in enumerate((q, k, v))]
    length = q.shape[2]
    spans = sk.ImageSpans.from_lists([[(1, 9), (length - 9, length)]], length)
    expected = sk.sofa_attention(q, k, v, spans, backend=backend)
    assert torch.equal(sk.sofa_attention(*views, spans, backend=backend), expected)


@pytest.mark.parametrize("backend", [pytest.param("triton", marks=pytest.mark.gpu), CPU, "portable"])
@pytest.mark.parametrize(("batch", "heads"), [(66_000, 1), (300, 300)])
def test_more_rows_than_a_grid_axis_holds(backend, batch, heads):
    check(backend, *inputs(backend, 3, batch=batch, heads=heads), sk.ImageSpans.from_lists([[(0, 1), (2, 3)]], 3))


def strided(x):
    return torch.stack([x, x], -1)[..., 1]


def unaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def sliced(x):
    return torch.cat([x, x[..., :3]], -1)[..., : x.shape[-1]]


def reversed_dims(x):
    order = list(range(x.dim()))[::-1]
    return x.permute(order).contiguous().permute(order)


def token_major(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2) if x.dim() == 4 else x


def expanded(x):
    return x[:1].expand_as(x)


@every_backend
@pytest.mark.parametrize("view", [strided, unaligned, sliced, reversed_dims, token_major, expanded])
def test_views(backend, view):
    device = device_of(backend)
    table = torch.tensor([[[1, 9, 0], [9, 30, 1]], [[0, 4, 0], [20, 33, 1]]], device=device)
    tensors = [
        *inputs(backend, 33, batch=2, heads=2),
        table,
        torch.rand(2).to(device),
        torch.rand(2, 33).to(device) < 0.9,
    ]
    views = [view(x) for x in tensors]
    copies = [x.clone(memory_format=torch.contiguous_format) for x in views]

    def run(q, k, v, table, sigma, key_mask):
        return sk.sofa_attention(q, k, v, sk.ImageSpans(table, 33), sigma, key_mask=key_mask, backend=backend)

    torch.testing.assert_close(run(*views), run(*copies))
    assert all(map(torch.equal, views, copies))


@pytest.mark.parametrize("view", [strided, unaligned, sliced, reversed_dims, token_major, expanded])
def test_views_where_auto_may_pick_torch(view):
    q, k, v = map(view, inputs("auto", 33, batch=2, heads=2, head_dim=64, dtype=torch.float16))
    exact, plain = (reference(q, k, v, None, dtype=dtype)[0] for dtype in (torch.float64, q.dtype))
    assert_as_good(sk.sofa_attention(q, k, v, None), plain, exact)


@pytest.mark.parametrize("backend", [TRITON, "portable"])
@pytest.mark.parametrize(
    ("sigma", "span"),
    [(1.5, (9, 20)), (-0.1, (9, 20)), (math.nan, (9, 20)), (0.5, (4, 20)), (0.5, (9, 2**31 - 1)), (0.5, (-(2**31), 1))],
)
def test_a_bad_value_on_the_device_spoils_only_its_row(backend, sigma, span):
    """Goes straight to the back end, since the op would raise for CPU tensors."""
    q, k, v = inputs(backend, 20, batch=2)
    table = torch.tensor([[(1, 8, 0), (*span, 1)], [(1, 8, 0), (9, 20, 1)]], device=q.device)
    plan = planning.build(planning.table_to_image_ids(table, 20))
    problem = Problem(q, k, v, q.new_tensor([sigma, 0.5]), plan, None, None, None, return_lse=True)
    out, lse = backends.MODULES[backend].attend(problem)
    assert out[0].isnan().all() and lse[0].isnan().all()
    torch.testing.assert_close(out[1:], sk.sofa_attention(q[1:], k[1:], v[1:], sk.ImageSpans(table[1:], 20)))


@pytest.mark.skipif(GPU, reason="it is the interpreter that sees a stray access")
@pytest.mark.parametrize("within", WITHIN)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_plan_of_garbage_stays_inside_the_tensors(within):
    q, k, v = inputs("triton", 150, batch=4)
    plan = torch.randint(-300, 300, (4, planning.FIELDS, 150), dtype=torch.int32)
    plan[2:] *= 7_000_000
    plan[:, planning.RANK, 0] = 0
    problem = Problem(q, k, v, torch.ones(1), plan, torch.rand(4, 150) < 0.9, None, None, within=within)
    assert backends.MODULES["triton"].attend(problem)[0].shape == q.shape


@pytest.mark.parametrize("backend", [pytest.param("triton", marks=pytest.mark.gpu), CPU, "portable"])
def test_calls_from_several_threads(backend):
    spans = sk.ImageSpans.from_lists([[(1, 90), (100, 200)]], 200)
    jobs = [inputs(backend, 200, heads=2) for _ in range(8)]

    def run(job):
        return sk.sofa_attention(*job, spans, backend=backend)

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, jobs), map(run, jobs)))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_portable_memory_at_40k_tokens():
    script = """
import torch, sofa_kernels as sk
from sofa_kernels.bench.meters import peak_memory
q = torch.randn(1, 1, 40_000, 64)
spans = sk.ImageSpans.from_lists([[(n, n + 576) for n in range(0, 39_000, 580)]], 40_000)
with peak_memory(q.device) as peak:
    sk.sofa_attention(q, q, q, spans, backend="portable")
print(peak.bytes)
"""
    assert 0 < int(subprocess.check_output([sys.executable, "-c", script])) < 400 * 2**20
