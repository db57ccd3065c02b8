"""What only a GPU can show."""

import pytest
import torch

import sofa_kernels as sk

from .support import NAN, ON_GPU, assert_same, assert_scores, random_logits

pytestmark = pytest.mark.parametrize("backend", ON_GPU)


@pytest.mark.parametrize("batch", [1, 3, 16, 17, 33, 66, 67, 129, 300])
@pytest.mark.parametrize("beta", [0.1, 0.0])
def test_every_team_size_agrees_with_the_cpu(backend, batch, beta):
    logits, reference = random_logits(batch, 131_075, torch.float16)
    assert_scores(backend.logits(logits, reference, beta=beta), logits, reference, beta=beta)
    on_cpu = backend._replace(name="auto", device="cpu")
    arguments = logits, reference, torch.rand(batch), 1.0, beta, 0.8, torch.arange(batch) % 2 * 50, 0.9
    assert_same(backend.draw(*arguments), on_cpu.draw(*arguments))


@pytest.mark.parametrize("name", ["alpha", "beta", "temperature", "top_k", "top_p"])
def test_a_bad_value_spoils_only_its_own_row(backend, name):
    logits, reference = random_logits(3, 40_000)
    for value in (-1,) if name == "top_k" else (-1, NAN):
        options = {name: torch.tensor([1, value, 1])}
        assert (backend.sample(logits, reference, **options) == -1).tolist() == [False, True, False]
        if name in ("alpha", "beta"):
            assert backend.logits(logits, reference, **options).isnan().sum(1).tolist() == [0, 40_000, 0]


def test_no_call_waits_for_the_gpu(backend):
    logits, reference = backend.move(list(random_logits(2, 40_000)))
    beta = torch.full((2,), 0.1, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        tokens = sk.vdd_sample(logits, reference, 1.0, beta, 0.7, 50, 0.9, backend=backend.name)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (tokens >= 0).all()


def test_graph_replay_follows_its_inputs_and_draws_afresh(backend):
    logits, reference = backend.move(list(random_logits(2, 152_064, spread=0.1)))
    alpha = torch.ones(2, device="cuda")

    def step():
        options = {"alpha": alpha, "backend": backend.name}
        return sk.vdd_logits(logits, reference, **options), sk.vdd_sample(logits, reference, top_p=0.9, **options)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scores, tokens = step()
    logits.copy_(logits.flip(1)), alpha.fill_(0.5)
    draws = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        draws.append(tokens.tolist())
    assert draws[0] == draws[2] != draws[1]
    assert_scores(scores.cpu(), logits, reference, 0.5)


def test_runs_on_the_current_stream(backend):
    logits, reference = backend.move(list(random_logits(1, 152_064)))
    late = torch.zeros_like(logits)
    backend.logits(late, reference)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert_scores(backend.logits(late.copy_(logits), reference), logits, reference)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(backend):
    logits, reference = random_logits(2, 152_064)
    other = backend._replace(device="cuda:1")
    assert_scores(other.logits(logits, reference), logits, reference)
    assert_same(other.sample(logits, reference, temperature=0), backend.sample(logits, reference, temperature=0))
    assert torch.cuda.current_device() == 0
