"""A column's cells as numbers or dates, in the notation that fits them all."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from thinwire.data.tables import notation
from thinwire.data.tables.notation import DATE, NUMBER, POINT, RIVALS
from thinwire.data.wording import quote
from thinwire.errors import InputError

if TYPE_CHECKING:
    from thinwire.data.tables.table import Table

_CELLS_AT_ONCE = 1 << 19
_NAN, _MISFIT = "'nan'::DOUBLE", "'inf'::DOUBLE"


def read_values(table: "Table", at: int, kind: str, hints: Iterable[str]) -> np.ndarray:
    shown = [way for way in RIVALS[kind] if way in table.notations]
    if kind == NUMBER and table.is_numeric(at):
        readings = {POINT: _quickly(table, at, POINT)}
    else:
        readings = {}
        for way in sorted(RIVALS[kind], key=lambda way: way not in shown):
            readings[way] = _reading(table, at, way)
            if shown == [way] and not np.isinf(readings[way]).any():
                return readings[way]
    misfits = {way: np.isinf(values) for way, values in readings.items()}
    fitting = [way for way in readings if not misfits[way].any()]
    if not fitting:
        raise _stray(table, at, kind, int(min(misfits.values(), key=np.count_nonzero).argmax()))
    first, last = readings[fitting[0]], readings[fitting[-1]]
    if not (differ := (first != last) & ~np.isnan(first)).any():
        return first
    row = int(differ.argmax())
    if settled := notation.settle(kind, table.cell(at, row), table.separator, hints):
        return readings[settled]
    raise _ambiguous(table, at, kind, row)


def _reading(table: "Table", at: int, way: str) -> np.ndarray:
    """NaN for a missing cell, and infinity for one that does not fit."""
    cell, unit = table.text(at), table.surveys[at].unit
    values = _quickly(table, at, way)
    if (hard := np.isinf(values)).any():
        thorough = notation.thorough(way, "clean", "bare", "$1")
        values[hard] = table.sql.execute(
            f"""SELECT CASE WHEN {notation.is_missing("clean")} THEN {_NAN}
                ELSE coalesce({thorough}, {_MISFIT}) END AS v
            FROM (SELECT clean, {notation.bare("clean", "$1")} AS bare FROM (
                SELECT {notation.cleaned(cell)} AS clean FROM t
                WHERE isinf({_quick(table, at, way, cell)})))""",
            [unit],
        ).fetchnumpy()["v"]
    return values


def _quick(table: "Table", at: int, way: str, cell: str) -> str:
    if way == POINT and table.is_numeric(at):
        return f"coalesce({cell}::DOUBLE, {_NAN})"
    survey = table.surveys[at]
    plain = "NULL" if survey.unit else notation.quick(way, f"{cell}::VARCHAR", has_flags=survey.values <= 2)
    return f"coalesce({plain}, CASE WHEN {cell} IS NULL THEN {_NAN} ELSE {_MISFIT} END)"


def _quickly(table: "Table", at: int, way: str) -> np.ndarray:
    """A query takes time for every column of the table, so one serves many neighbours that are alike."""
    if (at, way) not in table.read_early:
        reading = _quick(table, at, way, "cell")
        neighbours = range(at, min(len(table.names), at + 1 + _CELLS_AT_ONCE // max(table.rows, 500)))
        alike = [
            one
            for one in neighbours
            if (table.types[one], _quick(table, one, way, "cell")) == (table.types[at], reading)
        ]
        cells = f"unnest([{', '.join(f'c{one}' for one in alike)}])" if alike[1:] else f"c{at}"
        found = table.array(reading, f"(SELECT {cells} AS cell FROM t)").reshape(table.rows, len(alike))
        table.read_early.update({(one, way): values for one, values in zip(alike, found.T, strict=True)})
    return np.ascontiguousarray(table.read_early.pop((at, way)))


def _stray(table: "Table", at: int, kind: str, row: int) -> InputError:
    return InputError(
        f"{table.where(row)}: the column {quote(table.names[at])} needs {kind}s, but this cell is "
        f"{quote(table.cell(at, row))}. Correct it or empty it, or leave the column out with --ignore."
    )


def _ambiguous(table: "Table", at: int, kind: str, row: int) -> InputError:
    doubt, advice = {
        NUMBER: ("a decimal mark or a thousands separator", "Save the numbers without thousands separators"),
        DATE: ("the day or the month first", "Write the dates as YYYY-MM-DD"),
    }[kind]
    return InputError(
        f"{table.where(row)}: {quote(table.cell(at, row))} in the column {quote(table.names[at])} is "
        f"ambiguous. It may have {doubt}, and no other cell tells which. {advice}."
    )
