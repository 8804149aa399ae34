"""How each column's cells are written, from a sample of evenly spaced rows."""

from collections.abc import Sequence
from typing import NamedTuple

from duckdb import DuckDBPyConnection

from thinwire.data.tables import notation
from thinwire.data.tables.notation import COMMA, DATE, NUMBER, POINT, RIVALS

_MOST_ROWS, _MOST_CELLS, _FEWEST_ROWS, _FEWEST_FILLED = 1000, 200_000, 20, 5


class Survey(NamedTuple):
    """How many of a column's cells are written in which way, estimated from a sample."""

    filled: float = 0
    number: float = 0
    point: float = 0
    comma: float = 0
    date: float = 0
    day_first: float = 0
    month_first: float = 0
    # How many different cells in the sample are numbers or dates, and how many are neither.
    values: int = 0
    words: int = 0
    unit: str = ""

    @classmethod
    def merge(cls, surveys: Sequence["Survey"]) -> "Survey":
        """Of one column in several files."""
        *counts, values, words, units = zip(*surveys, strict=True)
        return cls._make([*map(sum, counts), max(values), max(words), next(filter(None, units), "")])


def take_survey(sql: DuckDBPyConnection, rows: int, width: int) -> list[Survey]:
    """Of the table `t`. A column that is too empty for the sample is surveyed whole."""
    # Odd, so that it does not fall in step with rows that alternate.
    stride = rows // max(_FEWEST_ROWS, min(_MOST_ROWS, _MOST_CELLS // width)) | 1
    found = dict.fromkeys(range(width), Survey()) | _survey(sql, range(width), stride)
    if stride > 1 and (rare := [at for at, one in found.items() if one.filled < _FEWEST_FILLED * stride]):
        found |= _survey(sql, rare, 1)
    return list(found.values())


def _survey(sql: DuckDBPyConnection, columns: Sequence[int], stride: int) -> dict[int, Survey]:
    cells = ", ".join(f"c{at}::VARCHAR" for at in columns)
    readings = ", ".join(
        f"isfinite(coalesce({notation.thorough(way, 'clean', 'bare', 'unit')}, 'inf'::DOUBLE)) AS {way}"
        for way in (*RIVALS[NUMBER], *RIVALS[DATE])
    )
    number, date = (" OR ".join(RIVALS[kind]) for kind in (NUMBER, DATE))
    tests = ("true", number, POINT, COMMA, date, *RIVALS[DATE])
    query = f"""
        WITH cells AS (
            SELECT unnest({list(columns)}) AS place, unnest([{cells}]) AS cell
            FROM t WHERE rowid % {stride} = 0),
        counted AS (SELECT place, {notation.cleaned("cell")} AS clean, n FROM (
            SELECT place, cell, count(*) AS n FROM cells WHERE cell IS NOT NULL GROUP BY ALL)),
        filled AS (
            SELECT *, {notation.unit("clean")} AS own FROM counted WHERE NOT {notation.is_missing("clean")}),
        units AS (SELECT place, arg_max(own, (n, own)) AS unit FROM (
            SELECT place, own, sum(n) AS n FROM filled GROUP BY ALL) GROUP BY ALL),
        bared AS (SELECT *, {notation.bare("clean", "unit")} AS bare FROM filled JOIN units USING (place))
        SELECT place, {", ".join(f"sum(n * ({test})::INTEGER) * {stride}" for test in tests)},
            count_if({number} OR {date}), count_if(NOT ({number} OR {date})), any_value(unit)
        FROM (SELECT place, n, unit, {readings} FROM bared) GROUP BY place"""
    return {at: Survey(*found) for at, *found in sql.execute(query).fetchall()}
