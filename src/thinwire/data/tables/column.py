"""One column: whether it holds numbers, dates, categories or ids, and what training learns of it."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from thinwire.data import limits
from thinwire.data.moments import Moments
from thinwire.data.pool import Pool
from thinwire.data.spelling import commonest, fold_value
from thinwire.data.tables.notation import DATE, MISSING, NUMBER, TEXT
from thinwire.data.tables.survey import Survey
from thinwire.data.tables.table import Table
from thinwire.data.wording import quote
from thinwire.errors import InputError

# Up to this share of words among numbers are mistakes, to be refused. More make a column of categories.
_STRAY_SHARE = 0.05
# A text column is an id if it has this many different values for each filled cell.
_ID_SHARE = 0.8
_ID_SAMPLE, _FEWEST_IDS = 4096, 6


@dataclass
class Column:
    name: str
    kind: str
    mean: float = 0.0
    scale: float = 1.0
    unit: str = ""
    # Each in its commonest spelling. The empty one stands for a missing cell.
    categories: list[str] = field(default_factory=list)

    @property
    def width(self) -> int:
        return len(self.categories) if self.kind == TEXT else 1

    def summary(self, table: Table, rows: np.ndarray, hints: Sequence[str]) -> Moments | dict[str, int]:
        if self.kind != TEXT:
            values = self.values(table, hints)[rows]
            with np.errstate(over="ignore", invalid="ignore"):
                return Moments.of(values[~np.isnan(values)])
        counts = table.cells(table.column(self.name)).counts(rows)
        return counts | {"": counts.get("", 0) + len(rows) - sum(counts.values())}

    def learn(self, summaries: Sequence[Any]) -> tuple[int, bool]:
        """Fill the column in from all files' summaries. Gives its filled cells, and whether it varies."""
        if self.kind != TEXT:
            moments = Moments.merge(summaries)
            if not np.isfinite(moments.squares):
                raise InputError(f"The column {quote(self.name)} has numbers too large to square. Correct them.")
            self.mean, self.scale = moments.mean, moments.deviation
            return moments.size, moments.deviation > 0
        spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for counts in summaries:
            for spelling, cells in counts.items():
                if cells:
                    spellings[_category(spelling)][spelling.strip()] += cells
        self.unit = ""
        self.categories = [key and commonest(seen) for key, seen in sorted(spellings.items())]
        return sum(seen.total() for key, seen in spellings.items() if key), len(spellings) > 1

    def values(self, table: Table, hints: Sequence[str]) -> np.ndarray:
        at = table.column(self.name)
        unit = table.surveys[at].unit
        if unit and self.unit and unit != self.unit:
            raise InputError(
                f"{table.name} has the column {quote(self.name)} in {quote(unit)}, but the training data has "
                f"it in {quote(self.unit)}. Use one unit."
            )
        return table.values(at, self.kind, hints)

    def places(self, table: Table) -> np.ndarray:
        """Each row's category, or -1 for one that training did not see."""
        cells = table.cells(table.column(self.name))
        place_of = {_category(category): at for at, category in enumerate(self.categories)}
        return cells.translate([place_of.get(_category(value), -1) for value in cells.values], place_of.get("", -1))


def classify(pool: Pool, surveys: dict[str, Survey]) -> tuple[list[Column], list[str]]:
    """The columns that are features, each with its kind, and the names of those that are ids."""
    ids = _ids(pool, {name: one.filled for name, one in surveys.items() if _kind(one) == TEXT})
    return [Column(name, _kind(one), unit=one.unit) for name, one in surveys.items() if name not in ids], ids


def _kind(survey: Survey) -> str:
    """Numbers with a few words among them count as numbers, so that reading them names the words."""
    kind, fitting = max((NUMBER, survey.number), (DATE, survey.date), key=lambda pair: pair[1])
    strays = survey.filled - fitting
    are_rare = strays < fitting and strays <= max(2, _STRAY_SHARE * survey.filled)
    stand_for_gaps = survey.words <= 3 and survey.values > 20
    return kind if are_rare or stand_for_gaps else TEXT


def _ids(pool: Pool, filled: dict[str, float]) -> list[str]:
    """Different values are counted by a sample of their hashes, so that no id leaves its file."""
    shares = {name: min(1, _ID_SAMPLE / cells) for name, cells in filled.items() if cells >= _FEWEST_IDS}
    found = pool.ask(lambda table: [table.hashes(table.column(name), share) for name, share in shares.items()])
    ids = []
    for (name, share), hashes in zip(shares.items(), zip(*found, strict=True), strict=True):
        different = len(set().union(*hashes)) / share
        if different >= _ID_SHARE * filled[name]:
            ids.append(name)
        elif different > limits.CATEGORIES:
            raise InputError(
                f"The column {quote(name)} has about {different:,.0f} categories, past the limit of "
                f"{limits.CATEGORIES:,}. Leave it out with --ignore."
            )
    return ids


def _category(spelling: str) -> str:
    """pandas writes 3 as 3.0 in a column with gaps."""
    key = fold_value(spelling)
    return "" if key in MISSING else key[:-2] if re.fullmatch(r"-?[0-9]+\.0", key) else key
