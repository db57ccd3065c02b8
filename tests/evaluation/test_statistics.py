import numpy as np
import pytest
from scipy import stats

from sofa_kernels.evaluation.statistics import f1, gain, mean, share


@pytest.mark.parametrize(("hits", "n"), [(0, 10), (7, 20), (32, 32), (1, 1)])
def test_independent_hits_get_wilsons_interval(hits, n):
    estimate = share([True] * hits + [False] * (n - hits))
    assert (estimate.low, estimate.high) == pytest.approx(stats.binomtest(hits, n).proportion_ci(method="wilson"))


def test_mean_gets_students_interval():
    values = [0.2, 0.5, 0.4, 0.45]
    estimate = mean(values)
    assert (estimate.low, estimate.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


def test_copies_of_an_example_add_no_certainty():
    hits = [True] * 14 + [False] * 6
    once, copied = share(hits), share(hits * 5, list(range(20)) * 5)
    assert (copied.value, copied.low, copied.high) == pytest.approx((once.value, once.low, once.high))


def test_intervals_cover_the_truth_when_groups_are_correlated():
    rng = np.random.default_rng(0)
    groups, trials = np.repeat(np.arange(20), 6).tolist(), 400
    covered = np.zeros(3)
    for _ in range(trials):
        new, old = ((rng.random(120) < rng.beta(a, 1, 20)[groups]).tolist() for a in (3, 1))
        estimates = [(share(new, groups), 0.75), (gain(new, old, groups), 0.25), (share(new), 0.75)]
        covered += [e.low <= truth <= e.high for e, truth in estimates]
    grouped, paired, ungrouped = covered / trials
    assert ungrouped < 0.92 < min(grouped, paired)
    assert max(grouped, paired) < 0.99


def test_agreement_on_a_small_sample_is_not_certainty():
    estimate = gain([True] * 32, [True] * 32)
    assert estimate.low < -0.05 < estimate.value == 0 < 0.05 < estimate.high


def test_f1_and_empty_shares():
    said, truth = [True, True, True, False, False], [True, True, False, True, False]
    assert f1(said, truth, range(5)).value == pytest.approx(2 / 3)
    assert f1([False], [False], [0]) is None
    assert share([True], among=[False]) is None
