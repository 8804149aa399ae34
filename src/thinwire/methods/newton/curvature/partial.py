"""Part of a linear model's Hessian: its diagonal, or a features × features block for each class.

Both are taken about the features' means, which removes the coupling with the intercept.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from thinwire.cluster.cluster import Cluster
from thinwire.methods.newton.curvature.base import Curvature, Model, factorise, in_pieces, pack, unpack
from thinwire.methods.newton.shards import LinearShards
from thinwire.problems.linear import Linear

# A block is built from at least this many rows for each feature.
ROWS_PER_FEATURE = 5
# How many operations of a large matrix product take the time of one multiply-add in a pass over the data.
DENSE_ADVANTAGE = 12
# A constant Hessian is built from all rows up to this many entries in a row. That costs about as much as the ten
# steps which a sampled one would add, and saves their rounds.
EXACT_UP_TO = 64 * DENSE_ADVANTAGE
# A little above the rounding of the blocks, which travel in float32.
DAMPING = 2e-6


class Moments(NamedTuple):
    """Sums over all rows, weighted by each output's curvature, and two counts."""

    mass: Tensor  # [outputs]
    first: Tensor  # [features, outputs]
    second: Tensor  # [features, outputs]
    table: Tensor  # [2, features + 1, outputs]: the three above
    rows: float
    entries: float

    @classmethod
    def unpack(cls, summary: Tensor, problem: Linear) -> Self:
        """Views of the two counts, then `first`, a row of zeros, `second` and `mass`."""
        table, (rows, entries) = summary[2:].view(2, problem.features.width + 1, -1), summary[:2].tolist()
        return cls(table[1, -1], table[0, :-1], table[1, :-1], table, rows, entries)

    def centered_(self, problem: Linear) -> tuple[Tensor | None, Tensor]:
        """The center, and the diagonal of the loss's Hessian about it. They take the place of `first` and `second`."""
        if not problem.intercept:
            return None, self.second
        limits = torch.finfo(self.mass.dtype)
        mass = self.mass.clamp(min=limits.tiny)
        for first, second in in_pieces(self.first, self.second):
            # In a column that is nearly constant, the difference is mere rounding.
            means, least = first / mass, second * (100 * limits.eps)
            second.addcmul_(means, first, value=-1).clamp_(min=least)
            first.copy_(means)
        return self.table[0], self.table[1]

    def sample_size(self, problem: Linear) -> float:
        """Enough rows for a good block, and more where that costs no more than a few passes."""
        affordable = 4 * DENSE_ADVANTAGE * self.entries / (self.entries / self.rows) ** 2
        return max(ROWS_PER_FEATURE * problem.features.width, affordable)

    def price_of_blocks(self, problem: Linear) -> float:
        """In steps, and discounted, since blocks save rounds as well as time."""
        width = problem.features.width
        grams = min(self.rows, self.sample_size(problem)) * (self.entries / self.rows) ** 2
        work = len(self.mass) * (grams + width**3 + 200 * width**2)
        return work / (4 * DENSE_ADVANTAGE * (self.entries + 20 * self.rows + 1e5) * max(problem.outputs, 4))


def block_count(problem: Linear) -> int:
    return 1 if problem.quadratic else problem.outputs


class Partial(Curvature):
    shards: LinearShards
    problem: Linear

    def __init__(self, shards: LinearShards, form: str) -> None:
        super().__init__(shards)
        self.form = form
        self._weights: Tensor | None = None  # the rows' curvatures, from a summary until its model is built

    def room(self) -> int:
        return self._summary_size(block_count(self.problem))

    def with_summary(self, x: Tensor, out: Tensor) -> Tensor:
        """The `Moments`."""
        features, weights = self.problem.features, self.problem.diagonals(self.shards.take_curvature())
        self._weights = weights = weights.contiguous().mul_(self.shards.merged.shares[:, None])
        if not x.any():  # the usual start, where all classes have the same curvature and one block serves all
            weights = weights[:, :1].contiguous()
        self.shards.oracle.hessian_products += 2 * self.shards.rows
        message = out[: 1 + len(x) + self._summary_size(weights.shape[1])]
        summary = message[1 + len(x) :].zero_()
        summary[0], summary[1] = self.shards.rows, max(features.entries, 1)
        moments = Moments.unpack(summary, self.problem)
        moments.mass.copy_(weights.sum(0))
        features.moments(weights, moments.first, moments.second)
        return message

    def _summary_size(self, columns: int) -> int:
        return 2 + 2 * (self.problem.features.width + 1) * columns

    def build(self, summary: Tensor, cluster: Cluster, last: Model | None, waited: int) -> Model:
        problem, curvatures, self._weights = self.problem, self._weights, None
        assert curvatures is not None
        moments = Moments.unpack(summary, problem)
        # Like renting before buying: blocks are built once the steps without them have cost as much.
        if self.form == "blocks" or (self.form == "auto" and max(waited, 2) >= moments.price_of_blocks(problem)):
            return self._blocks(moments, curvatures, cluster)
        if last is not None and last.factor is not None:
            return last
        center, diagonal = moments.centered_(problem)
        weights = diagonal[: problem.features.width]
        weights += problem.l2
        if moments.rows < problem.features.width and problem.l2:
            # Most directions then have the penalty's curvature alone, and the diagonal would scatter that cluster.
            # So take the geometric mean of the two, but still even out the features that dwarf the penalty.
            for (piece,) in in_pieces(weights):
                piece *= (problem.l2 / piece).sqrt_().clamp_(min=0.01)
        # An empty column has no gradient either.
        return Model(center, diagonal.reciprocal_().nan_to_num_(0, 0, 0), None)

    def _blocks(self, moments: Moments, curvatures: Tensor, cluster: Cluster) -> Model:
        """By one more all-reduce."""
        shards, problem = self.shards, self.problem
        center, diagonal = moments.centered_(problem)
        center, diagonal = None if center is None else center.clone(), diagonal.T  # blocks outlive the summary
        exact = problem.quadratic and moments.entries <= EXACT_UP_TO * moments.rows
        spacings = (moments.mass / (np.inf if exact else moments.sample_size(problem))).tolist()
        packed = []
        for output, column in enumerate(curvatures.T[: len(spacings)]):
            rows, weights = _sample(column, spacings[output], shards.blocks.bounds)
            shards.oracle.hessian_products += len(rows) * diagonal.shape[1]
            shift = None if center is None else center[:-1, output]
            packed.append(pack(problem.features.grams(weights[:, None].float(), problem.intercept, shift, rows)))
        grams = unpack(cluster.total(torch.cat(packed)), diagonal.shape[1])
        sampled = grams.diagonal(dim1=1, dim2=2)
        # A sample can miss a rare feature, whose steps would then be far too long.
        sampled.copy_(torch.where(sampled < diagonal / 2, diagonal, sampled))
        sampled[:, : problem.features.width] += problem.l2
        return factorise(grams, DAMPING, center)


def _sample(weights: Tensor, spacing: float, bounds: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """Rows that stand for all: each heavier than `spacing`, and a light one for every `spacing` of the rest.

    The count starts anew with each worker, so the choice does not depend on the processes.
    """
    values = weights.cpu().numpy().astype(np.float64)
    spacing = max(spacing, 1e-300)
    running = np.concatenate([[0], (np.minimum(values, spacing) / spacing).cumsum()])
    offsets = np.repeat(running[bounds[:-1]] - 0.5, np.diff(bounds))
    rows = np.flatnonzero(np.floor(running[1:] - offsets) > np.floor(running[:-1] - offsets))
    return rows, torch.from_numpy(np.maximum(values[rows], spacing)).to(weights.device)
