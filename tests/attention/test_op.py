"""The custom op under torch's compiler, exporter and autograd."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import sofa_kernels as sk
from sofa_kernels.attention.problem import Problem

from .support import device_of, every_backend, inputs, reference


def two_images(length, device="cpu"):
    return sk.ImageSpans.from_lists([[(1, length // 2), (length // 2 + 1, length)]], length, device)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@every_backend
@pytest.mark.parametrize("packed", [False, True])
def test_opcheck(backend, packed):
    q, k, v = (x.requires_grad_() for x in inputs(backend, 12, heads=2, kv_heads=1))
    offsets = torch.tensor([0, 12], dtype=torch.int32, device=q.device) if packed else None
    plan = two_images(12, q.device).plan
    problem = Problem(q, k, v, q.new_tensor([0.5]), plan, None, offsets, offsets, return_lse=packed)
    assert set(torch.library.opcheck(torch.ops.sofa_kernels.attention, (*problem, backend)).values()) == {"SUCCESS"}


@every_backend
def test_lengths_spans_and_sigma_do_not_recompile(backend):
    def layer(q, k, v, spans, sigma):
        return sk.sofa_attention(q, k, v, spans, sigma, backend=backend) + 1

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for length, sigma in [(9, 0.5), (12, 0.3), (21, 0.9), (33, 0.1), (40, 0.0), (41, 1.0)]:
        arguments = (*inputs(backend, length, heads=2), two_images(length), sigma)
        assert torch.equal(compiled(*arguments), layer(*arguments))
    assert counter.frame_count <= 2


@pytest.mark.slow
def test_inductor_compiles_the_plan_and_the_call():
    def layer(q, k, v, table, sigma):
        spans = sk.ImageSpans(table, k.shape[1])
        return sk.flash_attn_func(q * 2, k, v, causal=True, spans=spans, sigma=sigma)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    device = device_of("auto")
    for length in (10, 13):
        q, k, v = (x.transpose(1, 2) for x in inputs("auto", length, heads=2))
        arguments = (q, k, v, torch.tensor([[[0, 4], [5, length]]], device=device), torch.rand(1).to(device))
        torch.testing.assert_close(compiled(*arguments), layer(*arguments))


def test_compiled_code_still_refuses_bad_cpu_spans():
    @torch.compile(fullgraph=True, backend="eager")
    def layer(q, ids):
        return sk.sofa_attention(q, q, q, sk.ImageSpans.from_image_ids(ids))

    with pytest.raises(ValueError, match="spans of row 0"):
        layer(torch.ones(1, 1, 3, 16), torch.tensor([[0, 1, 0]]))


def test_export_saves_and_loads():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, spans):
            return sk.sofa_attention(q, k, v, spans, 0.3)

    device, tokens = device_of("auto"), {2: torch.export.Dim("tokens")}
    example = (*inputs("auto", 10, heads=2), two_images(10, device))
    file = io.BytesIO()
    torch.export.save(torch.export.export(Layer(), example, dynamic_shapes=(tokens, tokens, tokens, [tokens])), file)
    other = (*inputs("auto", 23, heads=2), two_images(23, device))
    assert torch.equal(torch.export.load(file).module()(*other), Layer()(*other))


@every_backend
@pytest.mark.parametrize("options", [{}, {"within": "soft", "softcap": 2.0}, {"within": "full", "window": 7}])
def test_gradients(backend, options, monkeypatch):
    monkeypatch.setattr("sofa_kernels.attention.portable._CPU_BLOCK_SCORES", 1)
    q, k, v = inputs(backend, 40, queries=37, batch=2, heads=4, kv_heads=2)
    leaves = [x.requires_grad_() for x in (q, k, v, q.new_tensor([0.3, 0.8]))]
    key_mask = torch.arange(40, device=q.device) != q.new_tensor([[2], [30]])
    options = {"spans": two_images(40), "sigma": leaves[3], "key_mask": key_mask, **options}
    ours = sk.sofa_attention(q, k, v, return_lse=True, backend=backend, **options)
    upstream = [torch.randn_like(x) for x in ours]
    exact = [x.float() for x in reference(q, k, v, **options)]
    actual, expected = (torch.autograd.grad(x, leaves, upstream) for x in (ours, exact))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("options", [{}, {"blend": "outputs"}, {"isolate": True}, {"within": "soft"}])
def test_gradients_against_finite_differences(options):
    q, k, v = inputs("auto", 6, queries=7, head_dim=2, dtype=torch.float64)

    def attend(q, k, v):
        return sk.sofa_attention(q, k, v, two_images(6), 0.25, **options)

    assert torch.autograd.gradcheck(attend, [x.requires_grad_() for x in (q, k, v)])


def test_sigma_has_a_slope_at_zero():
    """Row 1 of T I I T I I with v[j] = j is (1 + 9 sigma) / (2 + 2 sigma), whose slope at 0 is 4."""
    q, v, sigma = torch.zeros(1, 1, 6, 1), torch.arange(6.0).view(1, 1, 6, 1), torch.zeros((), requires_grad=True)
    sk.sofa_attention(q, q, v, two_images(6), sigma)[0, 0, 1, 0].backward()
    assert sigma.grad.item() == pytest.approx(4)


def test_a_second_derivative_raises():
    q = torch.randn(1, 1, 6, 4, requires_grad=True)
    (grad,) = torch.autograd.grad(sk.sofa_attention(q, q, q, two_images(6)).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        grad.sum().backward()


def test_forward_mode_raises():
    q = torch.randn(1, 1, 6, 4)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        sk.sofa_attention(forward_ad.make_dual(q, q), q, q, two_images(6))


@every_backend
def test_autocast(backend):
    q, k, v = inputs(backend, 12)
    expected = sk.sofa_attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), two_images(12), backend=backend)
    with torch.autocast(q.device.type, torch.bfloat16):
        assert torch.equal(sk.sofa_attention(q, k, v.bfloat16(), two_images(12), backend=backend), expected)


def test_meta_tensors():
    q = torch.empty(2, 4, 12, 16, device="meta")
    assert sk.sofa_attention(q, q, q, two_images(12)).shape == q.shape


@every_backend
def test_a_compiled_function_still_works_after_an_error(backend):
    compiled = torch.compile(sk.sofa_attention, backend="eager")
    with pytest.raises(ValueError, match="sigma"):
        compiled(*inputs(backend, 9), two_images(9), 1.5, backend=backend)
    for length in (9, 12):
        arguments = (*inputs(backend, length), two_images(length), 0.5)
        assert torch.equal(compiled(*arguments, backend=backend), sk.sofa_attention(*arguments, backend=backend))
