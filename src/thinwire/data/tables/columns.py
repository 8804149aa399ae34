"""A table's columns as features: numbers and dates standardised, and a feature for each category."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from thinwire.data import limits
from thinwire.data.features import Features
from thinwire.data.part import IN_MEMORY, Part
from thinwire.data.pool import Pool
from thinwire.data.tables import readers
from thinwire.data.tables.column import Column, classify
from thinwire.data.tables.notation import DATE, NUMBER, TEXT
from thinwire.data.tables.survey import Survey
from thinwire.data.tables.table import Table, made_up_name
from thinwire.data.wording import count, joined, listing, quote
from thinwire.errors import InputError

_BLOCK = 1 << 15


@dataclass
class Columns(Features):
    kind = "table"
    # All of the training table's columns, by which a file without a header is read.
    header: list[str]
    label: str | None
    columns: list[Column]
    # How the training files wrote numbers and dates, for a file that is too short to show it.
    notations: list[str]
    dtype: str = "float64"

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Columns":
        fields: dict[str, Any] = stored | {"columns": [Column(**one) for one in stored["columns"]]}
        return cls(**fields)

    @classmethod
    def fit(
        cls,
        pool: Pool,
        training: Sequence[np.ndarray],
        header: list[str],
        label: str | None,
        ignored: Sequence[str],
        notes: list[str],
    ) -> "Columns":
        """Three exchanges of summaries: how cells are written, how varied text is, and moments and counts."""
        names = [name for name in header if name != label and name not in ignored]
        found = pool.ask(lambda table: [table.named, sorted(table.notations), _surveys(table, names)])
        named, shown, by_table = zip(*found, strict=True)
        surveys = {name: Survey.merge([Survey(*one[at]) for one in by_table]) for at, name in enumerate(names)}
        columns, ids = classify(pool, surveys)
        fitted = cls(header, label, columns, sorted(set().union(*shown)))

        summaries = pool.ask(
            lambda table, kept: [one.summary(table, kept, fitted.notations) for one in columns], training
        )
        total = sum(pool.ask(lambda table, kept: len(kept), training))
        gaps, constant, numbering = {}, [], []
        for column, parts in zip(columns, zip(*summaries, strict=True), strict=True):
            filled, varies = column.learn(parts)
            if not varies:
                constant.append(column.name)
            elif (
                any(named)
                and column.name == header[0]
                and column.name in (made_up_name(0), "Unnamed: 0")
                and column.kind == NUMBER
            ):
                numbering.append(column.name)
            elif filled < total:
                gaps[column.name] = total - filled
        fitted.columns = [column for column in columns if column.name not in {*constant, *numbering}]

        reasons = {
            "Left out as ids, with a new value in nearly every row": ids,
            "Left out, being empty or always the same": constant,
            "Left out as row numbers, being first and without a name": numbering,
            "Read as categories, since many cells are words among the numbers": [
                one.name
                for one in fitted.columns
                if one.kind == TEXT and 2 * surveys[one.name].number > surveys[one.name].filled
            ],
        }
        remarks = [f"{reason}: {listing(some)}." for reason, some in reasons.items() if some]
        if not fitted.columns:
            raise InputError(
                " ".join([f"{pool.ask(lambda table: table.name)[0]} has no column to learn from.", *remarks])
            )
        notes += [*fitted._describe(), *remarks, *fitted._describe_gaps(gaps, "")]
        return fitted

    def _describe(self) -> list[str]:
        titles = {NUMBER: "Numbers, standardised", DATE: "Dates, as standardised days", TEXT: "Categories"}
        shown = defaultdict(list)
        for one in self.columns:
            shown[one.kind].append(f"{quote(one.name)} ({one.width:,})" if one.kind == TEXT else quote(one.name))
        return [f"{title}: {joined(shown[kind])}." for kind, title in titles.items() if shown[kind]]

    def _describe_gaps(self, gaps: dict[str, int], origin: str) -> list[str]:
        notes = []
        for is_text, treatment in ((False, "filled in with the training mean"), (True, "taken as a category")):
            names = [one.name for one in self.columns if gaps.get(one.name) and (one.kind == TEXT) == is_text]
            if names:
                cells = joined(f"{gaps[name]:,} in {quote(name)}" for name in names)
                notes.append(f"Missing cells{origin}, {treatment}: {cells}.")
        return notes

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(column.width for column in self.columns)]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._starts[-1],)

    @property
    def is_sparse(self) -> bool:
        return self.shape[0] > max(32, 3 * len(self.columns))

    @property
    def known_columns(self) -> Sequence[str]:
        return self.header

    def name_of(self, feature: int) -> str:
        at = bisect_right(self._starts, feature) - 1
        column = self.columns[at]
        if column.kind != TEXT:
            return column.name
        return f"{column.name} = {column.categories[feature - self._starts[at]] or '(missing)'}"

    def adopt(self, data: Any) -> Part:
        return readers.from_memory(IN_MEMORY, data)

    def admit(self, part: Part, notes: list[str]) -> None:
        """Columns are matched by name, or by position where either table has no header."""
        super().admit(part, notes)
        assert isinstance(part, Table)
        notes += [f"{part.name} {note}." for note in part.notes]
        if part.named and (
            self.header[-1] != made_up_name(len(self.header) - 1) or part.find(self.columns[0].name) is not None
        ):
            return
        unlabelled = [name for name in self.header if name != self.label]
        layouts = {len(names): names for names in ([one.name for one in self.columns], unlabelled, self.header)}
        if len(part.names) not in layouts:
            raise InputError(
                f"{part.name} has {count(len(part.names), 'column')}, and the training table has "
                f"{len(self.header)}. Without a header in both, they are matched by position, so give the same "
                "columns, with or without the label."
            )
        part.rename(layouts[len(part.names)])

    def encode(self, part: Table, rows: np.ndarray, notes: list[str], sparse: bool | None = None) -> Any:
        gaps, unseen, sources = {}, {}, []
        for column in self.columns:
            if column.kind == TEXT:
                sources.append(places := column.places(part))
                unseen[column.name] = int(np.count_nonzero(places < 0))
            else:
                sources.append(values := column.values(part, self.notations))
                gaps[column.name] = int(np.count_nonzero(np.isnan(values)))
        notes += self._describe_gaps(gaps, f" of {part.name}")
        if new := [f"{cells:,} in {quote(name)}" for name, cells in unseen.items() if cells]:
            notes.append(f"New categories of {part.name}, counted as none: {joined(new)}.")
        return self._matrix(part.name, sources, rows, self.is_sparse if sparse is None else sparse)

    def encode_densely(self, part: Table, rows: np.ndarray, notes: list[str]) -> np.ndarray:
        return self.encode(part, rows, notes, sparse=False)  # which spares SciPy's import

    def _matrix(self, name: str, sources: list[np.ndarray], rows: np.ndarray, sparse: bool) -> Any:
        """Each row has one entry for each column, so its sparse form is known in advance."""
        shape, width = (len(rows), len(self.columns)), self.shape[0]
        size = np.dtype(self.dtype).itemsize
        needed = len(rows) * ((size + 4) * shape[1] if sparse else size * width)
        limits.require_memory(2 * needed, f"{name}, as {width:,} features,")
        dense = None if sparse else np.zeros((len(rows), width), self.dtype)
        values, indices = (np.empty(shape if dense is None else 0, dtype) for dtype in (self.dtype, np.int32))

        def write(start: int) -> None:
            # A block at a time, so that turning columns into rows happens inside the processor's cache.
            block = slice(start, start + _BLOCK)
            entries, places = self._entries(sources, rows[block])
            if dense is None:
                values[block], indices[block] = entries.T, places.T
            else:
                np.put_along_axis(dense[block], places.T, entries.T, axis=1)

        # Not PyTorch's threads, since a linear model predicts without it.
        with ThreadPoolExecutor(limits.threads() or 4) as pool:
            list(pool.map(write, range(0, len(rows), _BLOCK)))
        if dense is not None:
            return dense
        from scipy.sparse import csr_matrix

        starts = np.arange(len(rows) + 1) * shape[1]
        return csr_matrix((values.ravel(), indices.ravel(), starts), (len(rows), width))

    def _entries(self, sources: list[np.ndarray], rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Values and their features, each as [columns, rows]."""
        entries = np.empty((len(sources), len(rows)), self.dtype)
        places = np.empty(entries.shape, np.int32)
        for at, (column, source, start) in enumerate(zip(self.columns, sources, self._starts, strict=False)):
            cells = source.take(rows)
            if column.kind == TEXT:
                entries[at], places[at] = cells >= 0, np.maximum(cells, 0, dtype=np.int32) + start
            else:
                entries[at], places[at] = (cells - column.mean) / column.scale, start
        entries[np.isnan(entries)] = 0
        return entries, places


def _surveys(table: Table, names: list[str]) -> list[Survey]:
    return [table.surveys[table.column(name)] for name in names]
