"""Logged rows as charts, with the spread over seeds."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from thinwire.report.link import Link
from thinwire.report.parts import Axis, Chart, Line
from thinwire.report.wording import NAMES, capital
from thinwire.runs.comparison.results import Contender, Record

MOST_POINTS = 250
# An axis is logarithmic where its values are further apart than this.
WIDE = 20


def spread(name: str, style: int, runs: Sequence[tuple[np.ndarray, np.ndarray]], failed: Sequence[bool] = ()) -> Line:
    """The median of several runs' (x, y), row by row, within their lowest and highest.

    A run that ended early keeps its last value, unless it failed: then it ends in a cross.
    """
    length = max(len(x) for x, _ in runs)
    xs, ys = np.full((2, len(runs), length), np.nan)
    crosses = []
    for number, (x, y) in enumerate(runs):
        xs[number, : len(x)], ys[number, : len(y)] = x, y
        if failed and failed[number]:
            crosses += [(float(x[-1]), float(value)) for value in y[np.isfinite(y)][-1:]]
        else:
            xs[number, len(x) :], ys[number, len(y) :] = x[-1], y[-1]
    # Even steps and even ratios, so that either kind of axis has points all along.
    picks = np.concatenate([np.linspace(0, length - 1, MOST_POINTS), np.geomspace(1, length, MOST_POINTS // 3) - 1])
    kept = np.unique(picks.round().astype(int))
    xs, ys = xs[:, kept], ys[:, kept]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # rows at which every run has failed
        band = (np.nanmin(ys, 0), np.nanmax(ys, 0)) if len(runs) > 1 else None
        return Line(name, style, np.nanmedian(xs, 0), np.nanmedian(ys, 0), band, crosses)


@dataclass(frozen=True)
class Curves:
    """The charts of some contenders, each under the name that its line gets."""

    named: Mapping[str, Contender]
    link: Link
    # The names in the order of their styles, where other charts must match.
    order: Sequence[str] = ()

    def style(self, name: str) -> int:
        return list(self.order or self.named).index(name)

    def column(self, record: Record, key: str) -> np.ndarray:
        if key == "link_seconds":
            return np.array([self.link.seconds(row, record.settings) for row in record.rows])
        # The accuracy of weights that are not finite means nothing.
        cost = key not in ("step_size", "case") and not key.endswith(("accuracy", "loss", "norm"))
        return np.array([row.get(key) if cost or row["loss"] is not None else None for row in record.rows], dtype=float)

    def chart(self, measure: str, cost: str) -> Chart:
        lines = [
            spread(
                name,
                self.style(name),
                [(self.column(record, cost), self.column(record, measure)) for record in contender.records],
                [record.failed for record in contender.records],
            )
            for name, contender in self.named.items()
        ]
        ends = [line.x[-1] for line in lines if line.x[-1] > 0]
        wide = bool(ends) and max(ends) > WIDE * min(ends)
        across = Axis(NAMES[cost], log=wide, unit="B" if cost.startswith("bytes") else "")
        return Chart(f"{capital(NAMES[measure])} by {NAMES[cost]}", across, _measure_axis(measure, lines), lines)

    def choices(self, key: str) -> Chart | None:
        """What a Newton method chose in each iteration, as a dot for each value that any seed had."""
        lines = []
        for name, contender in self.named.items():
            dots = {(row["step"], row[key]) for one in contender.records for row in one.rows if row.get(key)}
            if dots:
                x, y = np.array(sorted(dots), dtype=float).T
                lines.append(Line(name, self.style(name), x, y, kind="dots"))
        # Side by side within an iteration, since most of them choose the same.
        for number, line in enumerate(lines):
            line.x[:] += 0.6 * (number - (len(lines) - 1) / 2) / len(lines)
        up = Axis("case", ticks=(1, 2, 3)) if key == "case" else Axis(NAMES[key], log=True)
        title = "DINGO's case by iteration" if key == "case" else "Step size by iteration"
        return Chart(title, Axis("iteration"), up, lines) if lines else None


def _measure_axis(measure: str, lines: Sequence[Line]) -> Axis:
    if measure.endswith("accuracy"):
        return Axis(NAMES[measure], unit="%")
    values = np.concatenate([line.y for line in lines])
    starts = [line.y[0] for line in lines if np.isfinite(line.y[0])]
    if not starts:
        return Axis(NAMES[measure])
    least, start = float(np.nanmin(values)), float(max(starts))
    if measure == "grad_norm" or (least > 0 and start > WIDE * least):
        return Axis(NAMES[measure], log=True, ceiling=(100 if measure == "grad_norm" else 3) * start or None)
    return Axis(NAMES[measure], ceiling=start + (start - least) / 2 if start > least else None)
