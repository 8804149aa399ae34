"""Each contender's result, and what it spent to reach a common target."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from thinwire.errors import InputError, unknown
from thinwire.runs.comparison.results import Contender, Record, Results, spelled

MEASURES = ("test_accuracy", "validation_accuracy", "test_loss", "validation_loss", "loss", "grad_norm")
COSTS = ("step", "rounds", "bytes_wire", "bytes_up", "gradients", "seconds")
# The default target gives away this share of the way from the start, so that rounding does not decide it.
SLACK = 1e-3


@dataclass(frozen=True)
class Target:
    measure: str
    value: float

    @classmethod
    def of(cls, results: Results, given: Mapping[str, float] | None = None) -> Self:
        """By default, what the median contender ends at on its worst seed. So at least half of them get there."""
        logged = logged_measures(results.records)
        if given:
            return cls.given(given, logged)
        # Methods on whole shards all end at one accuracy, and differ in how fast they get to the minimum.
        on_batches = all(record.settings["batch"] is not None for record in results.records)
        measure = logged[0] if on_batches and logged[0].endswith("accuracy") else "loss"
        sign = _sign(measure)
        ends = [[sign * value for value in finals(one, measure)] for one in results.contenders]
        starts = [sign * value for one in results.records if (value := one.rows[0].get(measure)) is not None]
        middle = statistics.median_high([max(values) for values in ends if values] or starts or [0.0])
        if sign < 0:
            return cls(measure, math.floor(-1000 * middle) / 1000)
        return cls(measure, middle + SLACK * max(0.0, min(starts, default=middle) - middle))

    @classmethod
    def given(cls, given: Mapping[str, float], measures: Sequence[str]) -> Self:
        (measure, value), *others = given.items()
        if others or isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise InputError(f"A target is one measure and a number, such as loss=0.3, not {spelled(given)}.")
        if measure not in measures:
            raise unknown("measure for a target", measure, measures)
        if measure.endswith("accuracy") and not 0 <= value <= 1:
            raise InputError(f"An accuracy is a share between 0 and 1, such as 0.9, not {value:g}.")
        return cls(measure, float(value))

    def reached(self, record: Record) -> dict[str, Any] | None:
        """The first logged row that meets the target."""
        sign = _sign(self.measure)
        rows = (row for row in record.rows if row.get(self.measure) is not None and row["loss"] is not None)
        return next((row for row in rows if sign * row[self.measure] <= sign * self.value), None)


def logged_measures(records: Sequence[Record]) -> list[str]:
    return [name for name in MEASURES if all(name in record.summary for record in records)]


def finals(contender: Contender, measure: str) -> list[float]:
    """The last values of the runs that did not fail."""
    values = (record.summary.get(measure) for record in contender.records if not record.failed)
    return [value for value in values if value is not None]


def mean_and_deviation(values: Sequence[float]) -> tuple[float | None, float | None]:
    return statistics.mean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None


def median_cost(costs: Sequence[float | None]) -> float | None:
    """A run that never got there counts as infinitely dear, so dropping out cannot flatter a method."""
    middle = statistics.median_low(math.inf if cost is None else cost for cost in costs)
    return middle if math.isfinite(middle) else None


def standing(contender: Contender, target: Target) -> dict[str, Any]:
    records = contender.records
    statuses = Counter(record.summary["status"] for record in records)
    row: dict[str, Any] = {
        "method": contender.name,
        "varied": spelled(contender.varied),
        "tuned": spelled(contender.tuned),
        "on_edge": ", ".join(contender.on_edge),
        "runs": len(records),
        "failed": sum(record.failed for record in records),
        "status": ", ".join(status if len(statuses) == 1 else f"{n} {status}" for status, n in statuses.items()),
    }
    for measure in logged_measures(records):
        row[measure], row[f"{measure}_sd"] = mean_and_deviation(finals(contender, measure))
    row |= {cost: median_cost([record.summary[cost] for record in records]) for cost in COSTS}
    arrivals = [target.reached(record) for record in records]
    row |= {"target_measure": target.measure, "target": target.value, "reached": sum(map(bool, arrivals))}
    return row | {f"{cost}_to_target": median_cost([one[cost] if one else None for one in arrivals]) for cost in COSTS}


def _sign(measure: str) -> int:
    """Times this, lower is better."""
    return -1 if measure.endswith("accuracy") else 1
