"""The CPU kernel at scale, and as a guest in torch's process."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sofa_kernels as sk
from sofa_kernels import native
from sofa_kernels.attention import backends, cpu
from sofa_kernels.attention.problem import Problem
from sofa_kernels.attention.reference import dense_attention, mask_weights
from tests.attention.support import check, inputs


def test_a_million_tokens_and_thousands_of_images():
    length, window = 2**20, 32
    spans = sk.ImageSpans.from_lists([[(start, start + 2) for start in range(5, length, 350)]], length)
    q, k, v = inputs("cpu", length, head_dim=8)
    out = sk.sofa_attention(q, k, v, spans, window=window, backend="cpu")
    rows, ids = torch.tensor([5, 6, 7, 700_005, length - 1]), spans.image_ids[0]
    mask = mask_weights(rows[:, None], torch.arange(length), ids[rows, None], ids, 0.5, window=window)
    expected, _ = dense_attention(q[:, :, rows].double(), k.double(), v.double(), mask)
    torch.testing.assert_close(out[:, :, rows], expected.float())


@pytest.mark.parametrize("queries", [1, 80])
def test_a_row_of_a_million_keys_keeps_its_accuracy(queries):
    q, k, v = inputs("cpu", 2**20, queries, head_dim=16)
    v += 1  # With terms of one sign, a plain running sum would drift.
    out = sk.sofa_attention(q, k, v, None, backend="cpu")
    expected, _ = dense_attention(q[:, :, -1:].double(), k.double(), v.double(), torch.ones(1, 1))
    torch.testing.assert_close(out[:, :, -1:], expected.float(), rtol=1e-5, atol=0)


def test_threaded_calls_from_several_threads(set_threads):
    set_threads(2)
    spans = sk.ImageSpans.from_lists([[(3, 90), (95, 190)]], 200)
    calls = [inputs("cpu", 200, heads=2, head_dim=head_dim) for head_dim in (16, 128, 40, 64)]
    expected = [check("cpu", *call, spans) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda call: sk.sofa_attention(*call, spans, backend="cpu"), calls * 5))
    torch.testing.assert_close(actual, expected * 5, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_it_runs_on_torchs_own_threads(set_threads):
    set_threads(3)
    q, k, v = inputs("cpu", 500, heads=4)
    torch.ones(2**20).exp_()
    before = set(os.listdir("/proc/self/task"))
    sk.sofa_attention(q, k, v, None, backend="cpu")
    assert set(os.listdir("/proc/self/task")) <= before


def test_denormals_still_work_afterwards(set_threads):
    set_threads(2)
    sk.sofa_attention(*inputs("cpu", 500, heads=4), None, backend="cpu")
    assert (torch.full((2**20,), 1e-30) * 1e-10).view(torch.int32).all()


@pytest.mark.parametrize("amx", [False, True])
def test_auto_leaves_only_plain_attention_to_torch(monkeypatch, level, amx):
    monkeypatch.setattr(cpu, "_has_amx_for", lambda dtype: amx)
    plain = Problem(*inputs("cpu", 8), torch.ones(1), None, None, None, None)
    sofa = plain._replace(plan=sk.ImageSpans.from_lists([[(0, 2), (4, 6)]], 8).plan)
    assert backends.choose(sofa, "auto")[0] == backends.choose(plain, "cpu")[0] == "cpu"
    assert backends.choose(plain, "auto")[0] == ("torch" if amx or level == "generic" else "cpu")


def test_the_fma_limit_is_a_plausible_rate(set_threads):
    set_threads(1)
    with native.forced_cpu_level("generic"):
        assert 1e8 < cpu.fma_limit(torch.float32) < 3e11  # Four lanes cannot pass this unless the loop was folded.
