"""Working memory that is kept between calls."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

Array = TypeVar("Array", Tensor, np.ndarray)


class Scratch:
    """One buffer, which only grows: fresh memory would cost more in page faults than the work done in it."""

    def __init__(self) -> None:
        self._flat: Any = None
        self._matrix: Any = None

    def room(self, rows: int, columns: int, allocate: Callable[..., Array], *arguments: Any) -> Array:
        """A contiguous matrix, valid until the next call. `allocate(entries, *arguments)` must keep to one dtype."""
        if self._matrix is None or self._matrix.shape != (rows, columns):
            if self._flat is None or len(self._flat) < rows * columns:
                self._flat = allocate(rows * columns, *arguments)
            self._matrix = self._flat[: rows * columns].reshape(rows, columns)
        return self._matrix
