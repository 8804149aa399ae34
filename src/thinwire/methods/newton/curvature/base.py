"""The contract of a model of the Hessian, and the algebra that all forms share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from thinwire.cluster.cluster import Cluster
from thinwire.methods.newton.shards import Shards
from thinwire.problems.linear import Linear

# Values: enough for two threads to share, and few enough to stay in the cache.
PIECE = 1 << 16


class Model(NamedTuple):
    """Scaled to a unit diagonal, so that the features' units do not matter."""

    center: Tensor | None  # [features + 1, 1 or outputs]: the means that the Hessian is about, then zeros
    scale: Tensor  # one over the diagonal's root, [blocks, block size, 1]; with no factor, over the diagonal
    factor: Tensor | None  # the scaled blocks' Cholesky factors


class Curvature(ABC):
    def __init__(self, shards: Shards) -> None:
        self.shards, self.problem = shards, shards.oracle.problem

    def room(self) -> int:
        """How many values a message's `out` must hold beyond the loss and the gradient."""
        return 0

    def message(self, x: Tensor, summarise: bool, out: Tensor) -> Tensor:
        """This process's part of the loss, the gradient and, if asked for, what `build` needs.

        It is the start of `out`, or a tensor of its own.
        """
        head = self.shards.evaluate(x, out[: 1 + len(x)])
        return self.with_summary(x, out) if summarise else head

    @abstractmethod
    def with_summary(self, x: Tensor, out: Tensor) -> Tensor:
        """The loss and gradient in `out`, followed by sums over the local rows at x, the point last evaluated."""

    @abstractmethod
    def build(self, summary: Tensor, cluster: Cluster, last: Model | None, waited: int) -> Model:
        """From the summary of all workers, in which a model with no factor may live.

        `waited` counts the steps since a model was last factored.
        """

    def solve_(self, model: Model, vector: Tensor) -> None:
        """Multiply the vector by the model's inverse."""
        center, scale, factor = model
        problem = self.problem
        matrix = vector.view(-1, problem.outputs if isinstance(problem, Linear) else 1)
        if center is not None:
            intercepts = matrix[-1]
            matrix.addcmul_(center, intercepts.clone(), value=-1)
        if factor is None:
            matrix *= scale
        else:
            sides = matrix.view(scale.shape[1], len(scale), -1).transpose(0, 1) * scale
            half = torch.linalg.solve_triangular(factor, sides.to(factor.dtype), upper=False)
            solved = torch.linalg.solve_triangular(factor.mT, half, upper=True) * scale
            matrix.copy_(solved.transpose(0, 1).reshape(matrix.shape))
        if center is not None and matrix.shape[1] == 1:
            intercepts -= vector.dot(center.view(-1))
        elif center is not None:
            intercepts -= sum((left * right).sum(0) for left, right in in_pieces(center, matrix))
        if isinstance(problem, Linear) and problem.shift_invariant:
            matrix -= matrix.mean(1, keepdim=True)


def in_pieces(*matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same few rows of each at a time, so that temporary results stay small."""
    rows = max(1, PIECE // max(matrix.shape[1] for matrix in matrices))
    if matrices[0].shape[0] <= rows:
        return iter([matrices])
    return zip(*(matrix.split(rows) for matrix in matrices), strict=True)


def factorise(blocks: Tensor, damping: float, center: Tensor | None = None) -> Model:
    """Factor the blocks, which are overwritten, with at least this damping and no more than it takes."""
    diagonal = blocks.diagonal(dim1=1, dim2=2)
    scale = diagonal.rsqrt().nan_to_num_(0, 0, 0)[:, :, None]
    blocks.mul_(scale).mul_(scale.mT)
    while True:
        diagonal.fill_(1 + damping)
        factor, failed = torch.linalg.cholesky_ex(blocks)
        if not failed.any():
            return Model(center, scale.contiguous(), factor.contiguous())  # as a checkpoint restores them
        damping *= 30
        blocks.nan_to_num_(0, 0, 0).clamp_(-1, 1)


def pack(matrices: Tensor) -> Tensor:
    """The lower triangles, which are all that need be sent."""
    size = matrices.shape[-1]
    triangle = _triangle(size, matrices.device)
    return torch.cat([matrix.reshape(-1).index_select(0, triangle) for matrix in matrices])


def unpack(packed: Tensor, size: int) -> Tensor:
    index, triangles = places(size, packed.device).view(-1), packed.view(-1, size * (size + 1) // 2)
    matrices = packed.new_empty((len(triangles), size, size))
    for triangle, matrix in zip(triangles, matrices, strict=True):
        torch.index_select(triangle, 0, index, out=matrix.view(-1))
    return matrices


@lru_cache(maxsize=1)
def _triangle(size: int, device: torch.device) -> Tensor:
    rows, columns = torch.tril_indices(size, size, dtype=torch.int32, device=device)
    return rows * size + columns


@lru_cache(maxsize=2)
def places(size: int, device: torch.device) -> Tensor:
    """Where each entry of a symmetric matrix lies in its packed lower triangle."""
    index = torch.arange(size, dtype=torch.int32, device=device)
    far = torch.maximum(index[:, None], index)
    return far * (far + 1) // 2 + torch.minimum(index[:, None], index)
