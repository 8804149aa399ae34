"""The logged rows: which steps get one, and how its loss and accuracy are measured."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire import seeds
from thinwire.cluster.cluster import Cluster
from thinwire.problems.base import Batch, Problem
from thinwire.problems.oracle import ShardOracle
from thinwire.runs.plan import Plan
from thinwire.sketch import sketch

Row = dict[str, Any]

# The rows between the first and the last measure a fixed sample, so that together they cost about this
# share of the samples that training sees.
SHARE = 0.04
SMALLEST_SAMPLE = 256
# An accuracy on fewer rows would be too rough to compare runs by.
SMALLEST_SCORED = 1024


class Meter:
    def __init__(
        self, plan: Plan, oracle: ShardOracle, cluster: Cluster, held_out: Mapping[str, Problem | None]
    ) -> None:
        self.oracle, self.cluster, self.held_out = oracle, cluster, held_out
        rows = 100 if oracle.problem.default_batch is None else 25
        every_step = "shards" in plan.entry.needs
        self.every = plan.settings.log_every or (1 if every_step else max(1, math.ceil(plan.steps / rows)))
        # A dense gradient in every row could cost a slow link more than the training does.
        sampled = plan.batch is not None and plan.settings.log_every is None
        self.sketches = sampled and cluster.workers > 1 and len(oracle.problem.x0) > 4096
        self.sample, self.held_out_sample = oracle.whole, held_out
        if sampled and plan.batch:
            size = max(SMALLEST_SAMPLE, int(SHARE * self.every * plan.batch * cluster.workers))
            self._choose_samples(size, plan)

    def row(self, step: int, seconds: float, x: Tensor, known: Mapping[str, Any], exact: bool) -> Row:
        """The same in every process, but for `seconds`. `known` is what the method has measured itself."""
        oracle, cluster = self.oracle, self.cluster
        row: Row = {"step": step, **vars(cluster.ledger)}
        with cluster.logging():
            row |= self.work() | {"seconds": seconds}
            self.average_buffers()
            if "loss" not in known or "grad_norm" not in known:
                batch = oracle.whole if exact else self.sample
                loss, gradient = oracle.problem.mean_derivatives(x, batch, cluster.local_weights)
                if self.sketches and not exact:
                    gradient = sketch(gradient, folds=256, shortest=1024)
                total = cluster.total(torch.cat([gradient, loss.reshape(1).to(gradient)]))
                norm = torch.linalg.vector_norm(total[:-1], dtype=torch.float64)
                # Rank 0's bits, since the loop stops on them.
                row["loss"], row["grad_norm"] = cluster.group.broadcast_(
                    torch.stack([total[-1].double(), norm])
                ).tolist()
            row |= known
            for name, part in (self.held_out if exact else self.held_out_sample).items():
                row |= {f"{name}_{key}": value for key, value in self._score(part, x).items()}
        return row

    def average_buffers(self) -> None:
        """Running statistics are linear in the batches' own, so one mean now equals a mean after every step."""
        own, problem = self.oracle.buffers, self.oracle.problem
        if own is not None and problem.buffers is not None:
            problem.buffers = self.cluster.mean(own)

    def work(self) -> Row:
        """Per-sample evaluations by all workers so far."""
        counts = torch.tensor([self.oracle.gradients, self.oracle.hessian_products])
        return dict(zip(("gradients", "hessian_products"), self.cluster.total(counts).tolist(), strict=True))

    def _score(self, part: Problem | None, x: Tensor) -> dict[str, float]:
        own: tuple[int, dict[str, float]] = (0, {})
        if part is not None:
            part.buffers = self.oracle.problem.buffers
            own = (part.rows, part.score(x))
        parts = [(rows, scores) for rows, scores in self.cluster.group.share(own) if rows]
        total = sum(rows for rows, _ in parts)
        return {
            key: sum(rows * scores[key] for rows, scores in parts) / total for key in (parts[0][1] if parts else ())
        }

    def _choose_samples(self, size: int, plan: Plan) -> None:
        seed, sizes = plan.settings.seed, self.oracle.whole.counts
        if 2 * size < sum(plan.sizes):
            counts = [math.ceil(size * shard / sum(plan.sizes)) for shard in sizes]
            index = np.zeros((len(sizes), max(counts)), dtype=np.int64)
            for line, worker, shard, count in zip(index, self.cluster.local, sizes, counts, strict=True):
                line[:count] = seeds.generator(seed, "logging", worker).choice(shard, count, replace=False)
            self.sample = Batch(counts, index + np.cumsum([0, *sizes[:-1]])[:, None])
        # Scoring has no backward pass, so it can afford twice the rows.
        most = math.ceil(max(SMALLEST_SCORED, 2 * size) / self.cluster.group.size)
        self.held_out_sample = {
            name: part
            if part is None or part.rows <= 2 * most
            else part.select(np.linspace(0, part.rows - 1, most).astype(np.int64))
            for name, part in self.held_out.items()
        }
