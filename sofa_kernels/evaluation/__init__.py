"""Measure what SoFA and VDD do on your own task. Needs the `hf` extra."""

from .decoding import Contrast
from .examples import Example, read_examples
from .hallucination import pope
from .orders import robustness, tune
from .positions import pqa
from .report import Report
from .runner import Runner
from .settings import sweep
from .statistics import Estimate

__all__ = [
    "Contrast",
    "Estimate",
    "Example",
    "Report",
    "Runner",
    "pope",
    "pqa",
    "read_examples",
    "robustness",
    "sweep",
    "tune",
]
