"""A request for data and a model, as the problems that a run minimises and scores."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from thinwire.cluster.group import Group
from thinwire.data import dataset, limits
from thinwire.data.dataset import Dataset, Rows
from thinwire.data.request import Request
from thinwire.problems.base import Problem
from thinwire.runs.trained.inspection import inspect_linear
from thinwire.runs.trained.model_file import LINEAR, Blueprint

# A dense matrix with more entries than this, a gigabyte in float64, is kept in float32.
LARGE = 1 << 27


@dataclass
class Task:
    # This process's workers' shards, one after another.
    problem: Problem
    # The rows of every worker, in all processes.
    sizes: list[int]
    # This process's part of the "test" and "validation" rows, or None if that part is empty.
    held_out: dict[str, Problem | None]
    notes: list[str]
    # The same for any number of processes. A key that differs names what changed.
    fingerprint: dict[str, Any]
    blueprint: Blueprint
    group: Group
    # The name of the set that a linear model is judged on, and this process's part of it.
    judged_on: tuple[str, Rows | None] | None

    def save(self, path: Path, tensors: dict[str, Tensor]) -> None:
        self.blueprint.save(path, tensors)

    def inspect(self, tensors: dict[str, Tensor]) -> dict[str, Any] | None:
        """What a linear model has learnt, and how well. Call this in every process."""
        if self.judged_on is None:
            return None
        return inspect_linear(self.blueprint, tensors, *self.judged_on, self.group)


def prepare(request: Request, *, workers: int | None, split: str | None, seed: int, group: Group) -> Task:
    """Call this in every process."""
    data = dataset.load(request, workers, split, seed, group)
    blueprint = Blueprint(data.model, data.features, data.target)
    linear = data.model == LINEAR
    l2 = request.l2 if request.l2 is not None else 1 / sum(data.sizes) if linear else 0.0
    sets = {"training": data.train, **data.held_out}
    if linear:
        sets = group.together(lambda: _as_matrices(sets, data, blueprint))
    problems = group.together(lambda: _problems(sets, blueprint, l2, seed))
    problem = problems.pop("training")
    assert problem is not None
    judge = next(name for name in ("test", "validation", "training") if name in sets)
    fingerprint = {
        **data.digests,
        "label": data.target.column,
        "ignore": sorted(request.ignore),
        "task": "regression" if data.target.classes is None else "classification",
        "model": data.model,
        "l2": l2,
        "validation": request.validation,
        "split": data.split,
        "workers": len(data.sizes),
    }
    judged_on = (judge, sets[judge]) if linear else None
    return Task(problem, data.sizes, problems, data.notes, fingerprint, blueprint, group, judged_on)


def _as_matrices(sets: dict[str, Rows | None], data: Dataset, blueprint: Blueprint) -> dict[str, Rows | None]:
    width, rows, outputs = math.prod(data.features.shape), len(data.train.y), blueprint.outputs
    dense = isinstance(data.train.X, np.ndarray)
    is_large_table = data.features.kind == "table" and data.train.X.dtype == np.float32
    dtype = np.float32 if is_large_table or (dense and sum(data.sizes) * width > LARGE) else np.float64
    # The least that any method holds: a point, a gradient and a step, and each row's scores and slopes.
    numbers = 3 * width * outputs + 2 * rows * outputs + dense * rows * width
    limits.require_memory(
        numbers * np.dtype(dtype).itemsize,
        f"A linear model with {width:,} features and {outputs:,} outputs, on {rows:,} rows,",
        "Use fewer features or classes, or more hosts.",
    )

    return {name: one and Rows(data.features.matrix(one.X, dtype), one.y) for name, one in sets.items()}


def _problems(sets: dict[str, Rows | None], blueprint: Blueprint, l2: float, seed: int) -> dict[str, Problem | None]:
    classes = blueprint.target.classes
    module = None if blueprint.model == LINEAR else blueprint.network(seed)

    def problem(X: Any, y: np.ndarray) -> Problem:
        if module is not None:
            from thinwire.problems.network import Network

            targets = y if classes else y.astype(np.float32)
            return Network(module, X, targets, l2=l2, prepare=blueprint.features.prepare)
        from thinwire.problems.least_squares import LeastSquares
        from thinwire.problems.softmax import Softmax

        return Softmax(X, y, l2=l2, classes=len(classes)) if classes else LeastSquares(X, y, l2=l2)

    return {name: one and problem(*one) for name, one in sets.items()}
