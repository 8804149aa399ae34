"""One file's rows, before anything is learnt from them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from thinwire.errors import InputError

IN_MEMORY = "The data"


class Cells(NamedTuple):
    """A column as its distinct values. Row i holds `values[codes[i]]`, or nothing if that code is -1."""

    values: list[str]
    codes: np.ndarray

    def counts(self, rows: np.ndarray | slice = slice(None)) -> dict[str, int]:
        totals = np.bincount(self.codes[rows] + 1, minlength=len(self.values) + 1)[1:].tolist()
        return {value: total for value, total in zip(self.values, totals, strict=True) if total}

    def translate(self, numbers: list[int], missing: int = -1) -> np.ndarray:
        """For each row, the number that stands for its value."""
        return np.array([*numbers, missing], np.int16 if max([*numbers, missing]) < 1 << 15 else np.int32)[self.codes]


class Part(ABC):
    name: str
    rows: int
    # "table", "libsvm", "vectors" or "images".
    kind: str
    digest: str = ""
    # The test set, where the same file holds one.
    test: "Part | None" = None

    @abstractmethod
    def label_cells(self, column: str | None) -> Cells: ...

    @abstractmethod
    def label_numbers(self, column: str | None) -> np.ndarray:
        """The labels as float64, with NaN where one is missing."""

    def look_ahead(self) -> None:  # noqa: B027
        """Work out now what training will ask whatever its settings, since a core is free."""

    def where(self, row: int) -> str:
        return f"{self.name}, row {row + 1}"


@dataclass
class Arrays(Part):
    """Rows that are numbers already: vectors, images as [rows, channels, height, width], or SciPy CSR."""

    name: str
    kind: str
    X: Any
    y: np.ndarray | None
    # The file's line of each row, for text formats.
    lines: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.rows = self.X.shape[0]

    def label_cells(self, column: str | None) -> Cells:
        values, codes = np.unique(self._labels(), return_inverse=True)
        if values.dtype.kind == "S":
            values = np.char.decode(values, errors="replace")
        return Cells([str(value) for value in values.tolist()], codes)

    def label_numbers(self, column: str | None) -> np.ndarray:
        if self._labels().dtype.kind in "SU":
            raise InputError(f"The labels of {self.name} are words, and --task regression needs numbers.")
        return self._labels().astype(np.float64)

    def where(self, row: int) -> str:
        return super().where(row) if self.lines is None else f"{self.name}, line {self.lines[row]}"

    def _labels(self) -> np.ndarray:
        if self.y is None:
            raise InputError(
                f"{self.name} has no labels. An npz file needs an array `y` or `labels`, an IDX images file "
                "needs its labels file beside it, and a LIBSVM line starts with its label."
            )
        return self.y
