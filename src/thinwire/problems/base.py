"""The contract between an objective and the methods that minimise it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from thinwire.layout import Layout


@dataclass(frozen=True)
class Batch:
    """The rows that each local worker looks at.

    Worker i has `counts[i]` rows. They are `index[i, :counts[i]]`, where the rest of that line repeats valid
    rows; or, with no index, the workers' whole shards lie one after another from row 0.
    """

    counts: Sequence[int]
    index: np.ndarray | None = None
    # In training, dropout is on and draws from (seed, worker, draw). With None the objective is deterministic.
    noise: "Noise | None" = None

    def rows(self) -> list[slice] | list[np.ndarray]:
        if self.index is not None:
            return [line[:count] for line, count in zip(self.index, self.counts, strict=True)]
        stops = accumulate(self.counts)
        return [slice(stop - count, stop) for stop, count in zip(stops, self.counts, strict=True)]


class Noise(NamedTuple):
    seed: int
    workers: range
    draw: int
    # Each local worker's running statistics. Only the first pass over a batch moves them.
    buffers: Tensor | None = None
    first_pass: bool = True


class Derivatives(NamedTuple):
    """Stacks with a row for each local worker, of its mean loss plus the regulariser."""

    loss: Tensor
    gradient: Tensor
    product: Tensor | None = None


class Problem(ABC):
    """A loss that is a mean over rows of data, plus a regulariser, as a function of one flat vector."""

    x0: Tensor
    layout: Layout
    rows: int
    # Class numbers, for splits by label and for accuracy.
    labels: np.ndarray | None = None
    # Running statistics such as BatchNorm's, flat, as evaluation uses them.
    buffers: Tensor | None = None

    default_method = "hes"
    default_batch: int | None = None

    @abstractmethod
    def select(self, rows: np.ndarray) -> Self:
        """The same objective on these rows only, in this order."""

    @abstractmethod
    def to(self, device: torch.device) -> Self:
        """The same objective, computed on `device`."""

    @abstractmethod
    def derivatives(self, x: Tensor, batch: Batch, direction: Tensor | None = None) -> Derivatives:
        """Each worker's loss and gradient, and its Hessian times `direction` if there is one.

        `x` and `direction` are each shared, `[d]`, or one per worker, `[local workers, d]`.
        The caller may overwrite the results.
        """

    @abstractmethod
    def score(self, x: Tensor) -> dict[str, float]:
        """Means over all rows: `loss` without the regulariser, and `accuracy` for a classifier."""

    def mean_derivatives(self, x: Tensor, batch: Batch, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The sums over local workers of weight × loss and of weight × gradient."""
        loss, gradient, _ = self.derivatives(x, batch)
        return weights.to(loss) @ loss, weights.to(gradient) @ gradient

    def tensors(self, x: Tensor) -> dict[str, Tensor]:
        """The model at `x` as named tensors, for saving."""
        return {"x": x}
