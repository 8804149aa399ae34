"""A table whose cells stay in DuckDB as they were written, and are read a column at a time."""

import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import duckdb
import numpy as np

from thinwire.data import limits
from thinwire.data.part import Cells, Part
from thinwire.data.spelling import fold, fold_value
from thinwire.data.tables import notation
from thinwire.data.tables.notation import NUMBER, RIVALS
from thinwire.data.tables.survey import Survey, take_survey
from thinwire.data.tables.values import read_values
from thinwire.data.wording import listing, quote
from thinwire.errors import InputError

_NUMERIC = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|BOOLEAN|DECIMAL\(.*")
_NESTED = re.compile(r"(STRUCT|MAP|UNION)\(.*|.*\]|BLOB")


class _Database:
    """One for all tables that are open at a time, since starting one takes longer than reading a small file."""

    current: Callable[[], "_Database | None"] = staticmethod(lambda: None)

    def __init__(self) -> None:
        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": "",
        }
        if threads := limits.threads():
            settings["threads"] = threads
        self.connection = duckdb.connect(config=settings)
        _Database.current = weakref.ref(self)


class Table(Part):
    """Columns are `c0`, `c1`, … in queries, so the names that users chose never enter one."""

    kind = "table"

    def __init__(self, name: str) -> None:
        self.name = name
        self._database = _Database.current() or _Database()
        self.sql = self._database.connection.cursor()
        self.sql.execute("SET enable_progress_bar = false")
        self.names: list[str] = []
        # False if the file has no header, and `names` are made up.
        self.named = True
        # What the reader found, for the user.
        self.notes: list[str] = []
        # What separates the file's cells, which says something about its decimal mark.
        self.separator = ","
        # A data frame's categories stay categories, even if they are called 1, 2 and 3.
        self.categorical: set[int] = set()
        # False if the file ends in the middle of a line, as many whole files do too.
        self.complete = True
        self.line_of: Callable[[int], int] | None = None
        self._read: dict[tuple[int, str], Any] = {}
        # Readings in one notation that came with a neighbour's, until they are asked for.
        self.read_early: dict[tuple[int, str], np.ndarray] = {}

    def fill(self, names: Sequence[str], select: str, parameters: Sequence[Any] = ()) -> None:
        """Take the rows of a query that gives the columns `c0`, `c1`, …"""
        (self.rows,) = self._one(f"CREATE TEMP TABLE t AS {select}", parameters)
        self.names = _distinct(names)
        self.types = [str(column[1]) for column in self.sql.execute("FROM t LIMIT 0").description]

    def add_constant(self, name: str, value: str) -> None:
        """A column that comes first, so that the last one is still the file's own."""
        if fold(name) not in map(fold, self.names):
            columns = "".join(f", c{at} AS c{at + 1}" for at in range(len(self.names)))
            self.sql.execute(f"CREATE OR REPLACE TEMP TABLE t AS SELECT ?::VARCHAR AS c0{columns} FROM t", [value])
            self.names, self.types = [name, *self.names], ["VARCHAR", *self.types]

    def release(self) -> None:
        """Free the cells. Only the columns that have been read can be had after this."""
        self.sql.close()
        del self._database

    def look_ahead(self) -> None:
        _ = self.surveys

    def where(self, row: int) -> str:
        return f"{self.name}, line {self.line_of(row)}" if self.line_of else super().where(row)

    def find(self, name: str) -> int | None:
        """The column of this name, in any letter case."""
        exact, folded = self._places
        return exact.get(name, folded.get(fold(name)))

    def column(self, name: str | None) -> int:
        at = self.find(name or "")
        if at is None:
            raise InputError(f"{self.name} lacks the column {quote(name)}. It has {listing(self.names)}.")
        if _NESTED.fullmatch(self.types[at]):
            raise InputError(
                f"{self.name}: the column {quote(name)} holds lists, records or bytes. Spread it over plain "
                "columns, or leave it out with --ignore."
            )
        return at

    def rename(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.__dict__.pop("_places", None)

    @cached_property
    def _places(self) -> tuple[dict[str, int], dict[str, int]]:
        spellings = Counter(map(fold, self.names))
        exact = {name: at for at, name in enumerate(self.names)}
        return exact, {fold(name): at for name, at in exact.items() if spellings[fold(name)] == 1}

    def cells(self, at: int) -> Cells:
        """The column's cells as they were written."""
        if (at, "cells") not in self._read:
            cell = self.text(at)
            self.sql.execute(f"CREATE TEMP TYPE e{at} AS ENUM (SELECT DISTINCT {cell} FROM t WHERE {cell} IS NOT NULL)")
            (values,) = self._one(f"SELECT enum_range(NULL::e{at})")
            kind = "SMALLINT" if len(values) < (1 << 15) - 1 else "INTEGER"
            codes = self.array(f"coalesce(enum_code({cell}::e{at})::{kind}, -1)" if values else "-1")
            self._read[at, "cells"] = Cells(values, codes)
        return self._read[at, "cells"]

    def hashes(self, at: int, share: float) -> list[int]:
        """The hashes of this share of the column's distinct cells. Every table picks the same cells."""
        cell = self.text(at)
        query = f"SELECT list(DISTINCT hash({cell})) FROM t WHERE hash({cell}) <= ? AND {cell} IS NOT NULL"
        return self._one(query, [min(int(share * 2**64), 2**64 - 1)])[0] or []

    def label_cells(self, column: str | None) -> Cells:
        cells = self.cells(self.column(column))
        if not self.complete and self.rows > 1 and self.column(column) == len(self.names) - 1:
            self._require_whole_last(cells)
        kept = [at for at, value in enumerate(cells.values) if fold(value) not in notation.MISSING]
        if len(kept) == len(cells.values):
            return cells
        numbers = dict(zip(kept, range(len(kept)), strict=True))
        return Cells(
            [cells.values[at] for at in kept], cells.translate([numbers.get(at, -1) for at in range(len(cells.values))])
        )

    def _require_whole_last(self, cells: Cells) -> None:
        if (code := cells.codes[-1]) < 0:
            return
        last = fold_value(cells.values[code])
        others = {fold_value(value) for at, value in enumerate(cells.values) if at != code}
        is_new = code not in cells.codes[:-1] and last not in others
        if is_new and last and not last.isdigit() and any(value.startswith(last) for value in others):
            raise InputError(
                f"{self.where(self.rows - 1)}: the file seems cut short, since its last label is only "
                f"{quote(cells.values[code])}. If that is right, end the line with a line break."
            )

    def label_numbers(self, column: str | None) -> np.ndarray:
        return self.values(self.column(column), NUMBER)

    def values(self, at: int, kind: str, hints: Iterable[str] = ()) -> np.ndarray:
        """The column's numbers or dates, with NaN where one is missing.

        If both notations fit, the file's other columns decide, and then `hints`, which other files gave.
        """
        if (at, kind) not in self._read:
            self._read[at, kind] = read_values(self, at, kind, hints)
        return self._read[at, kind]

    @cached_property
    def notations(self) -> set[str]:
        """The notations that some column of this file is certainly written in."""
        shown = set()
        for at, survey in enumerate(self.surveys):
            fits = survey._asdict()
            for one, other in () if self.is_numeric(at) else RIVALS.values():
                if fits[one] != fits[other] and max(fits[one], fits[other]) == survey.filled:
                    shown.add(one if fits[one] > fits[other] else other)
        return shown

    @cached_property
    def surveys(self) -> list[Survey]:
        found = take_survey(self.sql, self.rows, len(self.names))
        return [Survey(one.filled) if at in self.categorical else one for at, one in enumerate(found)]

    def is_numeric(self, at: int) -> bool:
        """Whether the column is stored as numbers, and so has no notation."""
        return bool(_NUMERIC.fullmatch(self.types[at]))

    def text(self, at: int) -> str:
        """The column as text, for a query."""
        return f"c{at}" if self.types[at] == "VARCHAR" else f"c{at}::VARCHAR"

    def cell(self, at: int, row: int) -> str:
        return self._one(f"SELECT {self.text(at)} FROM t LIMIT 1 OFFSET ?", [row])[0].strip()

    def array(self, expression: str, source: str = "t") -> np.ndarray:
        return np.asarray(self.sql.execute(f"SELECT {expression} AS v FROM {source}").fetchnumpy()["v"])

    def _one(self, query: str, parameters: Sequence[Any] = ()) -> tuple[Any, ...]:
        return self.sql.execute(query, list(parameters)).fetchall()[0]


def require_size(name: str, rows: int, columns: int) -> None:
    if columns > limits.COLUMNS:
        raise InputError(
            f"{name} has {columns:,} columns, past the limit of {limits.COLUMNS:,}. Save wider data as npz or LIBSVM."
        )
    what = f"{name}, with about {rows:,} rows of {columns:,} columns,"
    limits.require_memory(24 * rows * columns, what)


def made_up_name(at: int) -> str:
    return f"column{at + 1}"


def _distinct(names: Sequence[str]) -> list[str]:
    taken: dict[str, None] = {}
    for at, written in enumerate(names):
        name = " ".join(written.split()) or made_up_name(at)
        taken[f"{name} ({made_up_name(at)})" if name in taken else name] = None
    return list(taken) if len(taken) == len(names) else [f"{name} ({at + 1})" for at, name in enumerate(names)]
