"""What every measurement returns: tables that print, serialise and plot."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import offset_copy

from ..tables import format_table
from .statistics import Estimate

Row = dict[str, Any]


@dataclass(frozen=True)
class Chart:
    """Column `y` of a table against column `x`: a line for each value of `series`, a panel for each of `panel`."""

    table: str
    x: str
    y: str
    series: str | None = None
    panel: str | None = None
    log_x: tuple[str, ...] = ()  # The panels with a logarithmic axis.


@dataclass(frozen=True)
class Report:
    """`summary` holds the conclusions and counts, `tables` the figures, and `predictions` every answer behind them."""

    summary: Row
    tables: dict[str, list[Row]]
    predictions: list[Row]
    charts: list[Chart] = field(default_factory=list)

    def __str__(self) -> str:
        parts = [
            f"{title}\n{format_table(list(rows[0]), ([*row.values()] for row in rows))}"
            for title, rows in self.tables.items()
        ]
        summary = "\n".join(f"{name}: {value}" for name, value in self.summary.items())
        return "\n\n".join([*parts, summary, "Shares are percentages, with 95% confidence intervals in brackets."])

    def to_json(self) -> str:
        """Shares are fractions here, each with its `value`, `low`, `high` and `n`."""
        return json.dumps({name: value for name, value in asdict(self).items() if name != "charts"}, indent=1)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the charts to an image file, whose extension gives the format."""
        grid = [_group(self.tables[chart.table], chart.panel) for chart in self.charts]
        columns = max(map(len, grid))
        figure = Figure(figsize=(max(7.0, 4.2 * columns), 3.4 * len(grid)), dpi=120, layout="constrained")
        rows = figure.subplots(len(grid), columns, squeeze=False, sharey="row")
        for chart, panels, row in zip(self.charts, grid, rows, strict=True):
            for axes, (name, points) in zip(row, panels.items(), strict=False):
                _draw(figure, axes, chart, points)
                if name in chart.log_x:
                    axes.set_xscale("log")
                axes.set_title(chart.table if chart.panel is None else f"{chart.panel}: {name}", fontsize=10)
            row[0].set_ylabel(f"{chart.y} (%)")
            if chart.series and row[0].lines:
                row[-1].legend(
                    *row[0].get_legend_handles_labels(), title=chart.series, bbox_to_anchor=(1, 1), loc="upper left"
                )
        figure.savefig(path)


def _group(rows: list[Row], column: str | None) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[column] if column else None, []).append(row)
    return groups


def _draw(figure: Figure, axes: Axes, chart: Chart, rows: list[Row]) -> None:
    series = _group(rows, chart.series)
    for index, (name, line) in enumerate(series.items()):
        points: dict[Any, Estimate] = {row[chart.x]: row[chart.y] for row in line if row[chart.y] is not None}
        if points:
            value, low, high = 100 * np.array([(y.value, y.low, y.high) for y in points.values()]).T
            style: Row = {"marker": "o", "markersize": 4, "elinewidth": 0.6, "color": f"C{index}", "label": str(name)}
            drawn = axes.errorbar(list(points), value, [value - low, high - value], **style)
            # Side by side, or methods that agree would hide each other.
            shift = offset_copy(axes.transData, figure, 4 * index - 2 * len(series) + 2, 0, "points")
            for artist in drawn.get_children():
                artist.set_transform(shift)
    if not axes.lines:
        axes.text(0.5, 0.5, "no answer could be parsed", ha="center", transform=axes.transAxes)
    if all(isinstance(row[chart.x], int) for row in rows):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel(chart.x)
    axes.grid(alpha=0.25)
