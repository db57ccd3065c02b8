import math

import pytest
import torch

from .support import DTYPES, INF, NAN, assert_same, assert_scores, every_backend, every_sampler, random_logits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, inside Triton's interpreter


@every_backend
def test_the_definitions_example(backend):
    scores = backend.logits(torch.tensor([[2.0, 1, 0, -1]]), torch.tensor([[3.0, 0, -2, -9]]))
    assert scores.tolist() == [[1, 2, 2, -INF]]


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("batch", "vocab"), [(1, 1), (3, 63), (2, 4097), (2, 50257), (1, 300_001)])
def test_matches_the_definition(backend, dtype, batch, vocab):
    logits, *references = random_logits(batch, vocab, dtype, count=3)
    assert_scores(backend.logits(logits, references[0]), logits, references[0])
    assert_scores(backend.logits(logits, references, 0.3, 0.0), logits, references, 0.3, 0.0)


@every_backend
def test_gives_the_same_bits_as_the_portable_path(backend):
    logits, *references = random_logits(3, 5001, count=3)
    portable = backend._replace(name="portable", device="cpu")
    assert_same(backend.logits(logits, references, 0.7, 1e-3), portable.logits(logits, references, 0.7, 1e-3))


@every_backend
@pytest.mark.parametrize("count", [2, 3, 5])
def test_references_are_averaged_whatever_their_dtypes(backend, count):
    logits, *references = random_logits(2, 300, torch.float64, count=count + 1)
    references = [x.to(dtype) for x, dtype in zip(references, [*DTYPES[::-1], torch.float64] * 2, strict=False)]
    assert_scores(backend.logits(logits, references), logits, references)


@every_backend
def test_parameters_per_row(backend):
    logits, reference = random_logits(4, 700)
    alpha, beta = torch.tensor([0, 1, 2, 3]), torch.tensor([[0, 0.1, 0.5, 1]] * 2, dtype=torch.float64).T[:, 0]
    assert_scores(backend.logits(logits, reference, alpha, beta), logits, reference, alpha, beta)
    for one in (torch.tensor(0.5), torch.tensor([0.5], dtype=torch.float16)):
        assert_scores(backend.logits(logits, reference, one, one), logits, reference, 0.5, 0.5)


@every_backend
def test_alpha_and_beta_of_zero_change_nothing(backend):
    logits, reference = random_logits(2, 300, torch.float16)
    assert_same(backend.logits(logits, reference, 0, 0), logits.float())


@every_backend
def test_the_cutoff_is_inclusive_and_in_float32(backend):
    logits = torch.tensor([[20, 18.375, 18.5]], dtype=torch.bfloat16)  # In bfloat16 the cutoff would round to 18.375.
    assert backend.logits(logits, logits, beta=0.2).tolist() == [[20, -INF, 18.5]]
    edge = torch.tensor(math.log(0.5))
    logits = torch.tensor([[0, edge, edge.nextafter(torch.tensor(-1.0)), 0]])
    assert backend.logits(logits, logits, beta=0.5).isfinite().tolist() == [[True, True, False, True]]
    assert backend.logits(logits, logits, beta=1).isfinite().tolist() == [[True, False, False, True]]


@every_backend
@pytest.mark.parametrize("alpha", [0.0, 1.0, 2.0])
def test_masked_tokens_and_missing_references(backend, alpha):
    lowest = torch.finfo(torch.float32).min
    logits = torch.tensor([[1, 2, 3, -INF, -INF, lowest]])
    reference = torch.tensor([[-INF, INF, NAN, -INF, 0, lowest]])
    assert_same(backend.logits(logits, reference, alpha, 0), logits)
    assert_same(backend.logits(logits, [reference, reference.nan_to_num(0, 0, 0)], alpha, 0)[:, :5], logits[:, :5])


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_bad_row_harms_no_other(backend, dtype):
    logits, reference = random_logits(6, 9001, dtype)
    logits[0, -1], logits[2, 4000], logits[3, 0], logits[4] = NAN, INF, -NAN, -INF
    scores = backend.logits(logits, reference)
    assert scores.isnan().all(1).tolist() == [True, False, True, True, True, False]
    assert_scores(scores, logits, reference)
    assert (backend.sample(logits, reference) == -1).tolist() == [True, False, True, True, True, False]


@every_backend
@pytest.mark.parametrize("survivor", [0, 50_000, 99_999])
def test_one_survivor_after_blocks_of_minus_infinity(backend, survivor):
    logits, reference = torch.full((1, 100_000), -INF), torch.zeros(1, 100_000)
    logits[0, survivor] = -3
    assert_scores(backend.logits(logits, reference), logits, reference)
    assert backend.sample(logits, reference, beta=0, top_k=5, top_p=0.9).tolist() == [survivor]


VIEWS = {
    "last position": lambda x: x.unsqueeze(1).repeat(1, 3, 1)[:, -1],
    "unaligned": lambda x: torch.nn.functional.pad(x, (1, 2), value=NAN)[:, 1:-2],
    "transposed": lambda x: x.T.contiguous().T,
    "every other": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "expanded": lambda x: x[:1].expand_as(x),
}


@every_backend
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("argument", range(3))
def test_views(backend, view, argument):
    inputs = backend.move(list(random_logits(3, 333, torch.float16, count=3)))
    inputs[argument] = VIEWS[view](inputs[argument])
    copies = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
    for call in (backend.logits, backend.sample):
        results = []
        for logits, *references in (inputs, copies):
            torch.manual_seed(1)
            results.append(call(logits, references))
        assert_same(*results)
        assert results[0].is_contiguous()
    assert all(map(torch.equal, inputs, copies))


@every_backend
def test_offsets_past_32_bits(backend):
    logits, reference = random_logits(3, 200, torch.float16)
    storage = torch.empty(2**31 + 400, dtype=torch.float16, device=backend.device)  # Its pages are never touched.
    far_logits, far_reference = (storage.as_strided((3, 200), (2**30, 1), start) for start in (0, 200))
    far_logits.copy_(logits), far_reference.copy_(reference)
    assert_scores(backend.logits(far_logits, far_reference), logits, reference)
    assert_same(backend.sample(far_logits, far_reference, temperature=0), backend.logits(logits, reference).argmax(1))


@every_sampler
def test_more_rows_than_a_grid_dimension_holds(backend):
    logits, reference = random_logits(70_001, 5)
    scores = backend.logits(logits, reference)
    assert_scores(scores, logits, reference)
    assert_same(backend.sample(logits, reference, top_k=1), scores.argmax(1))


@every_sampler
def test_an_output_too_large_for_the_caches(backend):
    logits, reference = random_logits(3, 50_257, torch.float16)
    logits[1, 7] = NAN
    beta = torch.tensor([0.1, 0.1, 0])
    scores = backend.logits(logits.repeat(57, 1), reference.repeat(57, 1), beta=beta.repeat(57))
    assert_scores(scores[:3], logits, reference, beta=beta)
    assert (scores.nan_to_num(7).view(57, -1) == scores[:3].nan_to_num(7).flatten()).all()


@every_backend
def test_an_empty_batch(backend):
    empty = torch.empty(0, 9)
    assert backend.logits(empty, empty, torch.empty(0)).shape == (0, 9)
    assert backend.sample(empty, empty, top_k=2, top_p=0.5).shape == (0,)
