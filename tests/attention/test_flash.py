"""The functions with flash-attn's signatures."""

import inspect
import itertools
import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import sofa_kernels as sk
from sofa_kernels.attention import backends, values
from sofa_kernels.attention.problem import Problem

from .support import TRITON, device_of, every_backend, inputs, random_row, reference


def offsets(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def packed(tensors):
    return torch.cat([x[0].transpose(0, 1) for x in tensors])


def varlen(sequences, **options):
    q, k, v = map(packed, zip(*sequences, strict=True))
    lengths = [[sequence[side].shape[2] for sequence in sequences] for side in (0, 1)]
    return sk.flash_attn_varlen_func(q, k, v, *(offsets(x, q.device) for x in lengths), *map(max, lengths), **options)


@every_backend
def test_flash_attn_func(backend):
    q, k, v = inputs(backend, 40, queries=35, batch=2, heads=2, kv_heads=1)
    spans = sk.ImageSpans.from_lists([[(1, 20), (22, 38)]], 40)
    out, lse, _ = sk.flash_attn_func(
        *(x.transpose(1, 2) for x in (q, k, v)),
        *(0.0, 0.3, True, (9, -1), 5.0, None, False, True),
        spans=spans,
        sigma=0.2,
        backend=backend,
    )
    expected, expected_lse = reference(q, k, v, spans, 0.2, scale=0.3, softcap=5.0, window=10)
    assert out.is_contiguous()
    torch.testing.assert_close((out, lse), (expected.transpose(1, 2).float(), expected_lse.float()))


def test_the_default_is_not_causal_and_a_right_window_of_0_is():
    q, k, v = inputs("auto", 20, heads=2)
    for causal, options in [(False, {}), (True, {"window_size": (-1, 0)})]:
        out = sk.flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), **options)
        torch.testing.assert_close(out.transpose(1, 2), scaled_dot_product_attention(q, k, v, is_causal=causal))


@every_backend
@pytest.mark.parametrize("seed", range(4))
def test_varlen_equals_each_sequence_alone(backend, seed):
    rng = random.Random(seed)
    keys = rng.sample([0, 1, 30, 128, 131, 270], 5)
    sequences = [inputs(backend, n, rng.choice([n, n, n // 2, 3]), heads=2, kv_heads=1) for n in keys]
    rows, sigma = [random_row(rng, n) for n in keys], torch.rand(5).to(device_of(backend))
    within = rng.choice(["causal", "soft", "full"])
    spans = sk.ImageSpans.from_lists(rows, max(keys) + seed)
    out, lse, _ = varlen(
        sequences, causal=True, return_attn_probs=True, spans=spans, sigma=sigma, within=within, backend=backend
    )
    alone = [
        reference(*sequence, sk.ImageSpans.from_lists([row], n), s, within=within)
        for sequence, row, n, s in zip(sequences, rows, keys, sigma, strict=True)
    ]
    torch.testing.assert_close(out, packed([x for x, _ in alone]).float())
    torch.testing.assert_close(lse, torch.cat([x[0] for _, x in alone], 1).float())


@every_backend
def test_varlen_without_causality_and_its_gradients(backend):
    sequences = [[x.requires_grad_() for x in inputs(backend, k, q)] for k, q in [(5, 9), (140, 131), (70, 1)]]
    out, expected = (
        varlen(sequences, backend=backend),
        packed(itertools.starmap(scaled_dot_product_attention, sequences)),
    )
    torch.testing.assert_close(out, expected)
    leaves, upstream = list(itertools.chain(*sequences)), torch.randn_like(out)
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves, upstream) for x in (out, expected)))


@every_backend
def test_tokens_after_the_last_sequence_give_zeros(backend):
    q, k, v = (packed([x]) for x in inputs(backend, 9))
    cuts = offsets([2, 4], q.device)
    out = sk.flash_attn_varlen_func(q, k, v, cuts, cuts, 4, 4, causal=True, backend=backend)
    assert out[:6].all() and not out[6:].any()


@pytest.mark.parametrize("backend", [TRITON, "portable"])
@pytest.mark.parametrize(
    ("cuts", "first_row", "message", "spoilt"),
    [
        ([0, 12, 9], [], "cu_seqlens_q", 10),
        ([0, 4, 2**31 - 1], [], "cu_seqlens_q", 10),
        ([-9, 4, 10], [], "cu_seqlens_q", 10),
        ([0, 4, 10], [(2, 5)], "sequence 0 of 4 keys", 4),
        ([0, 8, 10], [], "sequence 0 of 8 keys", 8),
    ],
)
def test_bad_packing_raises_on_the_cpu_and_gives_nan_on_a_device(backend, cuts, first_row, message, spoilt):
    spans, cuts = sk.ImageSpans.from_lists([first_row, [(0, 1), (1, 2)]], 6), torch.tensor(cuts, dtype=torch.int32)
    with pytest.raises(ValueError, match=message):
        sk.flash_attn_varlen_func(*torch.ones(3, 10, 1, 16), cuts, cuts, 6, 6, causal=True, spans=spans)
    q, k, v = inputs(backend, 10)
    problem = Problem(q, k, v, q.new_ones(1), spans.to(q.device).plan, None, cuts.to(q.device), cuts.to(q.device))
    out, _ = backends.MODULES[backend].attend(values.with_safe_packing(problem))
    assert out[0, 0, :spoilt].isnan().all() and out[0, 0, spoilt:].isfinite().all()


@pytest.mark.parametrize(
    "options",
    [
        {"dropout_p": 0.1},
        {"alibi_slopes": torch.ones(1)},
        {"block_table": torch.ones(1, 1)},
        {"window_size": (2, 2)},
        {"softcap": -1.0},
        {"spans": sk.ImageSpans.from_lists([[]], 0), "causal": True},
        {"spans": sk.ImageSpans.from_lists([[]], 4)},
    ],
)
def test_unsupported_arguments_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        varlen([inputs("auto", 4)], **options)


@pytest.mark.gpu
def test_against_flash_attn_itself():
    flash_attn = pytest.importorskip("flash_attn")
    for name in ("flash_attn_func", "flash_attn_varlen_func"):
        theirs, ours = (list(inspect.signature(getattr(module, name)).parameters) for module in (flash_attn, sk))
        assert ours[: len(theirs)] == theirs
    q, k, v = (x.transpose(1, 2) for x in inputs("triton", 700, 600, heads=4, head_dim=64, dtype=torch.float16))
    options = {"causal": True, "window_size": (200, 0)}
    expected = flash_attn.flash_attn_func(q, k, v, **options)
    torch.testing.assert_close(sk.flash_attn_func(q, k, v, **options), expected, atol=2e-3, rtol=2e-3)
