import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import sofa_kernels as sk

from .support import INF, ON_CPU, ON_GPU, assert_same, every_backend, random_logits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, inside Triton's interpreter
one_backend_a_device = pytest.mark.parametrize("backend", [ON_CPU[0], ON_GPU[0]])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@every_backend
def test_opcheck(backend):
    logits, *references = backend.move(list(random_logits(2, 70, torch.float16, count=3)))
    logits = logits.T.contiguous().T.requires_grad_()
    alpha, beta, top_k, uniform = backend.move(list(map(torch.tensor, ([0.5, 1], 0.0, [0, 3], [0.2, 0.7]))))
    contrast = logits, references, alpha, beta
    torch.library.opcheck(torch.ops.sofa_kernels.vdd_logits.default, (*contrast, backend.name))
    sampling = alpha, top_k, alpha, uniform
    torch.library.opcheck(torch.ops.sofa_kernels.vdd_sample.default, (*contrast, *sampling, backend.name))


def decode(logits, reference, alpha, beta, temperature, top_k, top_p):
    scores = sk.vdd_logits(logits, reference, alpha, beta)
    return scores, sk.vdd_sample(logits, [reference, logits], alpha, beta, temperature, top_k, top_p)


@one_backend_a_device
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_every_shape_and_value(backend, compiler):
    counter, graphs = CompileCounterWithBackend(compiler), set()
    compiled = torch.compile(decode, backend=counter, fullgraph=True, dynamic=True)
    with torch._inductor.config.patch(fallback_random=True):  # Inductor's own generator gives other numbers.
        for n in range(200):
            step = n % 20
            inputs = [torch.randn(2 + n % 7, 50 + n, device=backend.device) for _ in range(2)]
            arguments = *inputs, 0.1 + step / 7, 0.01 + step / 40, 0.6 + step / 10, 23 + step, 0.95 - step / 30
            torch.manual_seed(n)
            expected = decode(*arguments)
            torch.manual_seed(n)
            assert_same(compiled(*arguments), expected)
            graphs.add(counter.frame_count)
    assert len(graphs) == 1


def test_compiled_calls_still_refuse_bad_values():
    compiled = torch.compile(sk.vdd_logits, backend="aot_eager", dynamic=True)
    logits, reference = random_logits(2, 9)
    compiled(logits, reference, 1.0, 0.5)
    for beta in (1.5, torch.tensor([0.5, 1.5])):
        with pytest.raises(ValueError, match="beta"):
            compiled(logits, reference, 1.0, beta)


def test_tracers_and_transforms_see_the_op():
    logits, reference = random_logits(2, 9)
    expected = sk.vdd_logits(reference, logits)
    assert_same(make_fx(lambda x, y: sk.vdd_logits(x, y))(logits, reference)(reference, logits), expected)
    assert sk.vdd_sample(logits.to("meta"), reference.to("meta")).shape == (2,)


@every_backend
def test_gradients(backend):
    logits, first, second = random_logits(3, 40, count=3)
    first[:, 0], logits[:, 0], logits[:, 1] = -INF, 5, -INF
    inputs = [x.requires_grad_() for x in (logits, first, second, torch.tensor([0.0, 0.5, 2.0]))]
    alpha, weights = inputs[3], torch.randn(3, 40)
    scores = backend.logits(logits, [first, second], alpha, 0.05)

    kept, mean = scores.isfinite(), (first + second) / 2
    finite_logits = logits.where(kept, 0)
    expected = (1 + alpha[:, None]) * finite_logits - alpha[:, None] * mean.where(mean.isfinite(), finite_logits)
    actual, wanted = (torch.autograd.grad((x * weights)[kept].sum(), inputs) for x in (scores, expected))
    torch.testing.assert_close(actual, wanted)
    assert backend.sample(logits, first).shape == (3,)


def test_the_default_dtype_does_not_matter():
    logits, reference = random_logits(4, 50)
    expected = decode(logits, reference, 0.3, 0.1, 0.0, 0, 1.0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert_same(decode(logits, reference, 0.3, 0.1, 0.0, 0, 1.0), expected)
        assert_same(sk.vdd_logits(logits, reference, 0.3, backend="portable"), expected[0])
    finally:
        torch.set_default_dtype(torch.float32)
