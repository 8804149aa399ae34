"""Fewer columns for wide sparse data, with the same optimum.

The penalty does not change when columns are rotated. So the columns that only one row uses act as a single one,
which holds their length, and those that no row uses can go. In text and hashed features, that is most of them.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse

from thinwire.cluster.group import Group
from thinwire.kernels import kernel

# Narrower data has little to gain.
NARROWEST = 1 << 13


@dataclass(frozen=True)
class Narrowing:
    """The new columns are those that several rows use, and then one for each row of each rank."""

    group: Group
    shared: np.ndarray  # the old columns that stay
    # For each old column that one of this rank's rows has to itself: its new column, and its part of that one.
    places: np.ndarray
    parts: np.ndarray

    @classmethod
    def of(cls, X: Any, rows: list[int], group: Group) -> tuple[Any, Self | None]:
        """The data to fit on, and the way back unless it is X itself. All ranks call this, with everyone's `rows`."""
        width = X.shape[1]
        if not sparse.issparse(X) or width < max(NARROWEST, 2 * sum(rows)):
            return X, None
        # Only none, one and several matter, and so a byte mostly holds the sum.
        uses = np.zeros(width, np.uint8 if 2 * group.size < 256 else np.int32)
        _count_to_two(X.data, X.indices, uses)
        group.sum_(torch.from_numpy(uses))
        shared = np.flatnonzero(uses > 1)
        if len(shared) + sum(rows) > width / 2:
            return X, None
        places, parts = np.full(width, -1, X.indices.dtype), np.zeros(width)
        places[shared] = np.arange(len(shared))
        first = len(shared) + sum(rows[: group.rank])
        arrays = _merge(X.data, X.indices, X.indptr, first, places, parts)
        return sparse.csr_matrix(arrays, (X.shape[0], len(shared) + sum(rows))), cls(group, shared, places, parts)

    def widen(self, weight: np.ndarray) -> np.ndarray:
        """`[outputs, old columns]`, on every rank, from the same of the new columns."""
        wide = weight.take(self.places, axis=1)
        wide *= self.parts
        self.group.sum_(torch.from_numpy(wide))
        wide[:, self.shared] = weight[:, : len(self.shared)]
        return wide


@kernel
def _count_to_two(values: np.ndarray, columns: np.ndarray, uses: np.ndarray) -> None:
    """A value that is not finite counts twice, and so stays as it is for the problem to refuse."""
    for entry, column in enumerate(columns):
        uses[column] = min(uses[column] + 1, 2) if np.isfinite(values[entry]) else 2


@kernel
def _merge(
    values: np.ndarray, columns: np.ndarray, starts: np.ndarray, first: int, places: np.ndarray, parts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The new rows, whose own columns start at `first`. This fills in `parts`, and the `places` that are −1."""
    new_values, new_columns, new_starts = np.empty_like(values), np.empty_like(columns), np.zeros_like(starts)
    end = 0
    lone = np.empty(np.diff(starts).max(), np.int64)
    for row in range(len(starts) - 1):
        count, length = 0, 0.0
        for entry in range(starts[row], starts[row + 1]):
            # Written to both lists and kept in one, since a branch here could not be predicted.
            place = places[columns[entry]]
            new_values[end], new_columns[end], lone[count] = values[entry], place, entry
            end, count = end + (place >= 0), count + (place < 0)
        for entry in lone[:count]:
            length = np.hypot(length, values[entry])
        if length:
            for entry in lone[:count]:
                places[columns[entry]], parts[columns[entry]] = first + row, values[entry] / length
            new_values[end], new_columns[end] = length, first + row
            end += 1
        new_starts[row + 1] = end
    return new_values[:end], new_columns[:end], new_starts
