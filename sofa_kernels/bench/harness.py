"""How a case is measured: each contender is prepared, checked, and then timed in turns with the others."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from . import ceilings
from .meters import Call, Replay, peak_memory, time_calls, time_once

Role = Literal["ours", "peer", "scale"]

_MIN_ROUNDS, _MAX_ROUNDS = 3, 25
_LONG_CALL_SECONDS = 5  # A longer call is timed once, unless --seconds asks for more.


class Missing(Exception):
    """Raised by `prepare` when a contender is not installed, or cannot serve this case."""


@dataclass(frozen=True)
class Settings:
    device: torch.device
    quick: bool = False
    dtype: torch.dtype | None = None  # None leaves the choice to the suite.
    seconds: float | None = None  # For each contender.


@dataclass(frozen=True)
class Contender:
    """`prepare` builds whatever can be reused (a mask, a plan) and returns the call to time.

    A "scale" contender computes something else, and is shown for comparison without being checked or ranked.
    """

    name: str
    role: Role
    prepare: Callable[[], Call]
    verify: Callable[[Any], None] | None = None  # In place of the case's own.
    flops: float | None = None  # In place of the case's own.


@dataclass(frozen=True)
class Case:
    """One workload. Listing cases must be cheap, so tensors and models are made inside `contenders`."""

    name: str
    contenders: Callable[[], Sequence[Contender]]
    verify: Callable[[Any], None] | None = None  # Raises AssertionError on a wrong output.
    flops: float | None = None  # Useful work only.
    bytes: float | None = None
    dtype: torch.dtype = torch.float32  # Picks the ceiling for `flops`.
    steps: int = 1  # Times are divided by this, as for the tokens of one `generate`.


@dataclass
class Result:
    case: str
    contender: str
    role: Role
    status: Literal["ok", "missing", "wrong", "failed"] = "ok"
    reason: str | None = None
    median_seconds: float | None = None
    spread: float | None = None  # The interquartile range over the median.
    prepare_seconds: float | None = None
    first_call_seconds: float | None = None
    peak_bytes: int | None = None
    flops_per_second: float | None = None
    bytes_per_second: float | None = None
    share_of_ceiling: float | None = None
    speedup: float | None = None  # The best peer's time over this one's.


def measure(case: Case, settings: Settings) -> list[Result]:
    results, ready = [], []
    with torch.no_grad():
        for contender in case.contenders():
            results.append(result := Result(case.name, contender.name, contender.role))
            if call := start(case, contender, settings, result):
                ready.append((contender, call, result))
        samples = _sample([call for _, call, _ in ready], [result for *_, result in ready], settings)
    for (contender, _, result), seconds in zip(ready, samples, strict=True):
        _summarise(case, contender, seconds, settings, result)
    peers = [result.median_seconds for result in results if result.role == "peer" and result.median_seconds]
    for result in results:
        if peers and result.median_seconds:
            result.speedup = min(peers) / result.median_seconds
    return results


def start(case: Case, contender: Contender, settings: Settings, result: Result) -> Call | None:
    """Prepare a contender and check its first output. On a failure, say why in `result` and return None."""
    try:
        call, result.prepare_seconds = time_once(contender.prepare, settings.device)
        if result.prepare_seconds < 1:  # The first time pays for imports and lazy start-up.
            del call
            call, result.prepare_seconds = time_once(contender.prepare, settings.device)
        output, result.first_call_seconds = time_once(call, settings.device)
        verify = contender.verify or (case.verify if contender.role != "scale" else None)
        if verify:
            verify(output)
        return call
    except (Missing, ImportError) as error:
        result.status, result.reason = "missing", str(error)
    except AssertionError as error:
        result.status, result.reason = "wrong", str(error)
    except Exception as error:  # One contender's crash must not cost the others' figures.
        result.status, result.reason = "failed", f"{type(error).__name__}: {error}"
    return None


def _sample(calls: list[Call], results: list[Result], settings: Settings) -> list[list[float]]:
    """Seconds a call, sampled in turns so that a noisy moment hits every contender alike."""
    budget = settings.seconds or (0.1 if settings.quick else 0.5)
    estimates = []
    for call, result in zip(calls, results, strict=True):
        with peak_memory(settings.device) as peak:
            # A replay allocates nothing, so its memory is that of the call that it captured.
            estimates.append(time_calls(call.eager if isinstance(call, Replay) else call, 1, settings.device))
        result.peak_bytes = peak.bytes
        if estimates[-1] < budget / _MAX_ROUNDS or isinstance(call, Replay):
            estimates[-1] = time_calls(call, 3, settings.device)
    samples = [[estimate] if estimate > _LONG_CALL_SECONDS else [] for estimate in estimates]
    spent = [sum(seconds) for seconds in samples]
    gc.collect()
    for turn in range(_MAX_ROUNDS):
        for index, call in enumerate(calls):
            if (turn < _MIN_ROUNDS and estimates[index] <= _LONG_CALL_SECONDS) or spent[index] < budget:
                began = time.perf_counter()
                repeats = max(1, int(budget / _MAX_ROUNDS / estimates[index]))
                samples[index].append(time_calls(call, repeats, settings.device))
                spent[index] += time.perf_counter() - began
    return samples


def _summarise(case: Case, contender: Contender, seconds: list[float], settings: Settings, result: Result) -> None:
    median = statistics.median(seconds)
    result.median_seconds = median / case.steps
    if len(seconds) > 1:
        low, _, high = statistics.quantiles(seconds, n=4, method="inclusive")
        result.spread = (high - low) / median
    if flops := contender.flops or case.flops:
        result.flops_per_second = flops / median
        result.share_of_ceiling = flops / median / ceilings.flops(settings.device, case.dtype)
    elif case.bytes:
        result.bytes_per_second = case.bytes / median
        result.share_of_ceiling = case.bytes / median / ceilings.bandwidth(settings.device)
