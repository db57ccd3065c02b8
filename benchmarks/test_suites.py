"""The cases and peers of `sofa-kernels bench`, under pytest-benchmark: `pytest benchmarks`."""

import functools

import pytest
import torch

from sofa_kernels import bench
from sofa_kernels.bench import harness
from sofa_kernels.bench.meters import time_calls
from sofa_kernels.environment import best_device


def pytest_generate_tests(metafunc):
    settings = harness.Settings(best_device(), quick=metafunc.config.getoption("--quick"))
    entries = [
        pytest.param(case, contender.name, settings, id=f"{case.name}: {contender.name}")
        for case in bench.cases(metafunc.config.getoption("--suite") or bench.DEFAULT_SUITES, settings)
        for contender in case.contenders()
    ]
    metafunc.parametrize(("case", "name", "settings"), entries)


@functools.lru_cache(maxsize=1)
def contenders_of(case):
    """Only one case's tensors are kept at a time."""
    return {contender.name: contender for contender in case.contenders()}


class Clock:
    """Advances by the harness's own timing, which waits for the device and leaves out what a case excludes."""

    seconds = 0.0

    @classmethod
    def read(cls):
        return cls.seconds


@pytest.mark.benchmark(timer=Clock.read)
@torch.no_grad()
def test_speed(benchmark, case, name, settings):
    contender = contenders_of(case)[name]
    result = harness.Result(case.name, name, contender.role)
    call = harness.start(case, contender, settings, result)
    if result.status == "missing" or (call is None and contender.role != "ours"):
        pytest.skip(f"{result.status}: {result.reason}")
    assert call, result.reason
    estimate = time_calls(call, 1, settings.device)

    def timed():
        Clock.seconds += time_calls(call, max(1, int(0.01 / estimate)), settings.device) / case.steps

    benchmark.group = case.name
    benchmark.extra_info.update(role=contender.role, flops=contender.flops or case.flops, bytes=case.bytes)
    benchmark.pedantic(timed, rounds=max(3, min(20, int(0.5 / estimate))))
