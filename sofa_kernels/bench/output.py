"""Benchmark results as a table and as a plot."""

import textwrap
from pathlib import Path

from ..tables import format_table
from .harness import Result

_HEADER = ("", "median", "spread", "vs best peer", "useful rate", "of ceiling", "peak memory", "prepare", "first call")
_COLOURS = {"ours": "tab:orange", "peer": "tab:blue", "scale": "lightgrey"}


def table(results: list[Result]) -> str:
    """One case's results, with the contenders that gave no figure listed underneath."""
    rows = [
        (
            result.contender + (" (for scale)" if result.role == "scale" else ""),
            _duration(result.median_seconds),
            _format(result.spread, "{:.0%}"),
            _format(result.speedup, "{:.2f}x"),
            _rate(result.flops_per_second, "FLOP/s") or _rate(result.bytes_per_second, "B/s"),
            _format(result.share_of_ceiling, "{:.0%}"),
            _format(result.peak_bytes and result.peak_bytes / 2**20, "{:.1f} MiB"),
            _duration(result.prepare_seconds),
            _duration(result.first_call_seconds),
        )
        for result in results
        if result.status == "ok"
    ]
    absent = [
        f"{result.contender}: {result.status} ({textwrap.shorten(result.reason or '', 160)})"
        for result in results
        if result.status != "ok"
    ]
    return "\n".join([results[0].case, format_table(_HEADER, rows), *absent])


def plot(results: list[Result], device: str, path: Path) -> None:
    """A panel for each case, with a bar for each contender's time."""
    from matplotlib.figure import Figure

    cases: dict[str, list[Result]] = {}
    for result in results:
        if result.median_seconds:
            cases.setdefault(result.case, []).append(result)
    heights = [len(timed) + 2 for timed in cases.values()]
    figure = Figure(figsize=(9, 0.25 * sum(heights) + 0.6), layout="constrained")
    figure.suptitle(f"Time a call (shorter is better) on {device}")
    panels = figure.subplots(len(cases), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (name, timed) in zip(panels, cases.items(), strict=True):
        seconds = [result.median_seconds for result in timed]
        bars = panel.barh([r.contender for r in timed], seconds, color=[_COLOURS[r.role] for r in timed])
        panel.bar_label(bars, [_duration(value) for value in seconds], padding=3)
        panel.set_title(name, loc="left", fontsize="medium")
        panel.set_xticks([])
        panel.margins(x=0.15)
        panel.invert_yaxis()
    figure.savefig(path)


def _format(value: float | None, template: str) -> str | None:
    return None if value is None else template.format(value)


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    unit, name = (1, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "us")
    return f"{seconds / unit:.4g} {name}"


def _rate(value: float | None, unit: str) -> str | None:
    if value is None:
        return None
    return f"{value / 1e12:.1f} T{unit}" if value >= 1e12 else f"{value / 1e9:.1f} G{unit}"
