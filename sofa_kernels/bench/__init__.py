"""Benchmark cases and peers, shared by `sofa-kernels bench`, the pytest-benchmark suite and the GPU report."""

import importlib
from collections.abc import Iterator, Sequence

from ..checks import check_choice
from .harness import Case, Settings

SUITES = ("attention", "decoding", "model", "evaluation")
DEFAULT_SUITES = SUITES[:2]  # The others load models.


def cases(suites: Sequence[str], settings: Settings) -> Iterator[Case]:
    for suite in suites:
        check_choice("suite", suite, SUITES)
    for suite in suites:
        yield from importlib.import_module(f".{suite}", __name__).cases(settings)
