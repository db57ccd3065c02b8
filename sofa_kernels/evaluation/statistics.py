"""95% confidence intervals. Observations with the same `groups` label (one photo, one prompt) are not independent."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import NormalDist

from scipy.special import stdtrit

_QUANTILE = 0.975


@dataclass(frozen=True)
class Estimate:
    """A share, or a difference of shares, from `n` observations."""

    value: float
    low: float
    high: float
    n: int

    def __str__(self) -> str:
        digits = 2 if self.low >= 0 and self.high < 0.02 else 1  # Attention weights can be this small.
        value, low, high = (f"{100 * x:.{digits}f}" for x in (self.value, self.low, self.high))
        return f"{value} [{low}, {high}]"


def share(
    values: Sequence[bool], groups: Sequence[Hashable] | None = None, among: Sequence[bool] | None = None
) -> Estimate | None:
    """Wilson's interval, its sample size reduced by the groups' design effect. None if nothing is `among`."""
    if among is not None:
        values, groups = list(compress(values, among)), groups and list(compress(groups, among))
    if not values:
        return None
    n = len(values)
    mean = sum(values) / n
    variance, degrees = _variance_of_mean(values, groups)
    z = NormalDist().inv_cdf(_QUANTILE)
    size = float(n)
    if degrees + 1 < n:  # with no spread to go by, assume the worst: each group is one observation
        size = degrees + 1.0
        if degrees and 0 < mean < 1:
            size = max(size, mean * (1 - mean) / max(variance * (_t(degrees) / z) ** 2, mean * (1 - mean) / n))
    shrink = 1 + z * z / size
    centre = (mean + z * z / (2 * size)) / shrink
    half = z * math.sqrt(mean * (1 - mean) / size + (z / size) ** 2 / 4) / shrink
    return Estimate(mean, min(mean, max(0.0, centre - half)), max(mean, min(1.0, centre + half)), n)


def mean(values: Sequence[float], groups: Sequence[Hashable] | None = None) -> Estimate:
    """Student's interval for the mean of values in [0, 1], such as attention weights."""
    return _student(values, groups, 0.0, lowest=0.0)


def gain(new: Sequence[float], old: Sequence[float], groups: Sequence[Hashable] | None = None) -> Estimate:
    """The paired difference of two accuracies on the same examples.

    Half a win and half a loss are added to the variance (as Agresti and Min do), so that two methods that agree on a
    small sample are not declared equal with certainty.
    """
    return _student([a - b for a, b in zip(new, old, strict=True)], groups, 1 / len(new) ** 2, lowest=-1.0)


def f1(said_yes: Sequence[bool], is_yes: Sequence[bool], groups: Sequence[Hashable]) -> Estimate | None:
    """F1 is 2J / (1 + J), where J, the share of true positives among all but the true negatives, has an interval."""
    pairs = list(zip(said_yes, is_yes, strict=True))
    j = share(list(map(all, pairs)), groups, among=list(map(any, pairs)))
    if j is None:
        return None
    value, low, high = (2 * x / (1 + x) for x in (j.value, j.low, j.high))
    return Estimate(value, low, high, j.n)


def _student(values: Sequence[float], groups: Sequence[Hashable] | None, floor: float, lowest: float) -> Estimate:
    centre = sum(values) / len(values)
    variance, degrees = _variance_of_mean(values, groups)
    half = _t(degrees) * math.sqrt(variance + floor) if degrees else math.inf
    return Estimate(centre, max(lowest, centre - half), min(1.0, centre + half), len(values))


def _variance_of_mean(values: Sequence[float], groups: Sequence[Hashable] | None) -> tuple[float, int]:
    """The cluster-robust variance, and its degrees of freedom."""
    centre = sum(values) / len(values)
    residuals: defaultdict[Hashable, float] = defaultdict(float)
    for group, value in zip(range(len(values)) if groups is None else groups, values, strict=True):
        residuals[group] += value - centre
    degrees = len(residuals) - 1
    spread = sum(residual**2 for residual in residuals.values()) / len(values) ** 2
    return (spread * (degrees + 1) / degrees if degrees else 0.0), degrees


def _t(degrees: int) -> float:
    return float(stdtrit(degrees, _QUANTILE))
