import itertools

import pytest
import torch
from scipy import stats

from .support import (
    ALMOST_ONE,
    DTYPES,
    INF,
    assert_same,
    every_backend,
    every_sampler,
    expected_scores,
    random_logits,
)

SETTINGS = [
    {},
    {"temperature": 0.7, "top_k": 20},
    {"temperature": 1.5, "top_p": 0.8},
    {"temperature": 2.0, "top_k": 50, "top_p": 0.9},
]


def transformers_distribution(scores, temperature=1.0, top_k=0, top_p=1.0):
    transformers = pytest.importorskip("transformers")
    scores = transformers.TemperatureLogitsWarper(temperature)(None, scores)
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return transformers.TopPLogitsWarper(top_p)(None, scores).softmax(1)[0]


def survivors(backend, scores, **options):
    """The tokens that an even sweep of uniform numbers draws."""
    logits = torch.as_tensor(scores, dtype=torch.float32)[None]
    uniform = torch.linspace(0, ALMOST_ONE, 1000)
    return backend.draw(logits, logits, uniform, **{"beta": 0.0} | options).unique().tolist()


@every_sampler
@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_exactly_the_survivors_of_transformers(backend, options):
    logits, reference = random_logits(1, 300, spread=0.7)
    expected = transformers_distribution(expected_scores(logits, reference, 0.5, 0.2), **options)
    uniform = torch.linspace(0, ALMOST_ONE, 4000)
    counts = backend.draw(logits, reference, uniform, 0.5, 0.2, **options).bincount(minlength=300)
    assert_same(counts > 0, expected > 0)
    assert (counts - 4000 * expected).abs().max() < 2


@every_sampler
@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_chi_square_accepts_the_distribution_and_rejects_a_wrong_temperature(backend, options):
    draws = 20_000
    logits, reference = random_logits(1, 64, spread=1.0)
    scores = expected_scores(logits, reference, 0.5, 0.05)
    expected = transformers_distribution(scores, **options)
    common = expected * draws >= 5

    def p_value(**changed):
        rows = [backend.move(x).expand(draws, -1) for x in (logits, reference)]
        counts = backend.sample(*rows, 0.5, 0.05, **options | changed).bincount(minlength=64).double()
        observed, wanted = counts[common], expected[common]
        return stats.chisquare(observed, wanted / wanted.sum() * observed.sum()).pvalue

    assert p_value() > 1e-4
    assert p_value(temperature=1.1 * options.get("temperature", 1.0)) < 1e-6


@every_sampler
@pytest.mark.parametrize("options", [*SETTINGS, {"top_k": 100_000}], ids=str)
@pytest.mark.parametrize(("spread", "beta"), [(3.0, 0.1), (1.0, 0.1), (0.1, 0.1), (3.0, 0.0)])
def test_exact_however_many_tokens_survive(backend, options, spread, beta):
    logits, reference = random_logits(1, 152_064, spread=spread)
    expected = transformers_distribution(expected_scores(logits, reference, beta=beta), **options)
    uniform = torch.tensor([0.31, 0.86])
    tokens = backend.draw(logits, reference, uniform, beta=beta, **options)
    through = expected.cumsum(0)[tokens]
    assert (expected[tokens] > 0).all()
    assert ((through - expected[tokens] - 2e-6 <= uniform) & (uniform <= through + 2e-6)).all()


@every_sampler
def test_top_k_keeps_ties(backend):
    assert survivors(backend, [1, 3, 2, 2, 0, 2], top_k=2) == [1, 2, 3, 5]
    assert survivors(backend, [0.0, -0.0, -1], top_k=1) == [0, 1]
    assert survivors(backend, [1, 2, -INF], top_k=2**40) == [0, 1]


@every_sampler
def test_top_p_takes_the_lowest_indices_on_a_tie(backend):
    for tenths in range(1, 11):
        assert survivors(backend, [0.0] * 10, top_p=tenths / 10) == list(range(tenths))
    assert survivors(backend, [-0.0, 0.0], top_p=0.5) == [0]
    assert survivors(backend, [0, 1, 0, 0], top_p=0.6) == [0, 1]


@every_sampler
def test_top_p_among_many_equal_tokens(backend):
    flat = torch.zeros(1, 262_144, dtype=torch.float16)
    assert backend.draw(flat, flat, [0, 0.5, ALMOST_ONE], top_k=50, top_p=0.25).tolist() == [0, 32768, 65535]


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_greedy_takes_the_contrasts_best_and_the_lowest_index(backend, dtype):
    logits, reference = torch.zeros(2, 1, 40_000, dtype=dtype)
    logits[0, 5] = 0.5
    reference[0, [39_999, 20_001, 30_000]] = -2
    assert backend.sample(logits, reference, temperature=0, top_k=9, top_p=0.5).tolist() == [20_001]


@every_sampler
@pytest.mark.parametrize("options", [{"temperature": 1e-5}, {"temperature": 1e-44}, {"top_p": 1e-9}, {"top_p": 0.0}])
def test_tiny_parameters_give_the_best_token(backend, options):
    logits, reference = random_logits(1, 3000)
    best = expected_scores(logits, reference, beta=0).argmax().item()
    assert backend.draw(logits, reference, [0, 0.5, ALMOST_ONE], beta=0.0, **options).tolist() == [best] * 3


@every_sampler
def test_huge_temperatures_and_gaps(backend):
    assert survivors(backend, [5, -INF, -1e4], temperature=1e38) == [0, 2]
    assert survivors(backend, [-3e38, 3e38, -3e38]) == [1]
    extremes = torch.tensor(
        [[-3e38, 3e38]]
    )  # At this temperature the first has the probability 1 / (1 + e^2) = 0.1192.
    assert backend.draw(extremes, extremes, [0.119, 0.12], beta=0.0, temperature=3e38).tolist() == [0, 1]


@every_sampler
@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_the_ends_of_the_uniform_give_the_first_and_last_survivor(backend, options):
    logits, reference = random_logits(1, 5000, spread=1.0)
    kept = transformers_distribution(expected_scores(logits, reference), **options).nonzero().flatten()
    assert_same(backend.draw(logits, reference, [0, ALMOST_ONE], **options), kept[[0, -1]])


@every_sampler
def test_parameters_per_row(backend):
    rows = list(itertools.product([0.0, 2.0], [0.0, 0.3], [0.0, 1.5], [0, 4], [0.6, 1.0]))
    logits, reference = random_logits(len(rows), 500, spread=1.0)
    uniform = torch.rand(len(rows))
    alone = [backend.draw(logits[[i]], reference[[i]], uniform[[i]], *row) for i, row in enumerate(rows)]
    assert_same(backend.draw(logits, reference, uniform, *zip(*rows, strict=True)), torch.cat(alone))


@every_sampler
@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_numbers_and_tensors_agree(backend, options):
    logits, reference = random_logits(50, 200, torch.bfloat16)
    torch.manual_seed(3)
    uniform = torch.rand(50, device=backend.device)
    torch.manual_seed(3)
    assert_same(backend.sample(logits, reference, **options), backend.draw(logits, reference, uniform, **options))


@every_backend
def test_draws_differ_and_a_seed_repeats_them(backend):
    flat = torch.zeros(8, 1000)
    first, second = backend.sample(flat, flat), backend.sample(flat, flat)
    assert len(first.unique()) > 4 and not torch.equal(first, second)
    torch.manual_seed(0)
    assert_same(backend.sample(flat, flat), first)

    own = [backend.sample(flat, flat, generator=torch.Generator(backend.device).manual_seed(5)) for _ in range(2)]
    assert_same(*own)
    assert_same(backend.sample(flat, flat), second)  # The default generator was left alone.
