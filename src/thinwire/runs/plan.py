"""Settings with every choice made, checked against the problem and the machine."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from thinwire.cluster.cluster import Cluster
from thinwire.compress import Compressor, compressor
from thinwire.compress.table import name_of
from thinwire.data import limits
from thinwire.errors import InputError
from thinwire.methods import table
from thinwire.methods.base import Method, Setup
from thinwire.options import Options
from thinwire.problems.base import Problem
from thinwire.runs.settings import Settings

# A run on minibatches, unless told otherwise.
EPOCHS = 10
FEWEST_STEPS = 500
BATCH = 32


@dataclass(frozen=True)
class Plan:
    settings: Settings
    name: str
    entry: table.Entry
    options: Options
    compressor: Compressor
    spec: str  # its name
    sizes: Sequence[int]
    batch: int | None
    steps: int
    steps_per_epoch: int

    @classmethod
    def make(cls, settings: Settings, problem: Problem, sizes: Sequence[int]) -> "Plan":
        name = settings.method or problem.default_method
        if settings.method is None and "local_steps" in settings.options:
            name = "local-steps"
        elif settings.method is None and settings.compressor not in (None, "none"):
            name = "hes"  # whoever names a compressor wants a method that uses one
        entry = table.lookup(name)
        options = entry.options(name, settings.options)
        spec = entry.compressor_for(name, settings.compressor, len(problem.x0))
        batch = _batch(settings, problem, name, entry)
        per_epoch = 1 if batch is None else math.ceil(sum(sizes) / (len(sizes) * batch))
        if settings.steps is not None:
            steps = settings.steps
        elif settings.epochs is not None:
            steps = math.ceil(settings.epochs * per_epoch)
        elif settings.rounds is not None:
            # Most steps take two rounds or more. A local step takes none, and is counted out by its own method.
            steps = settings.rounds * (getattr(options, "local_steps", None) or 1)
        else:
            steps = entry.steps if batch is None else max(FEWEST_STEPS, EPOCHS * per_epoch)
        return cls(settings, name, entry, options, compressor(spec), name_of(spec), sizes, batch, steps, per_epoch)

    def build(self, problem: Problem, cluster: Cluster) -> Method:
        self._require_memory(problem.x0, len(cluster.local))
        settings = self.settings
        setup = Setup(
            problem.x0.clone(),
            problem.layout,
            cluster,
            self.compressor,
            settings.seed,
            settings.tol,
            self.steps,
            self.steps_per_epoch,
        )
        return self.entry.build(setup, self.options)

    def identity(self) -> dict[str, Any]:
        """What decides the trajectory: all processes, and a resumed run, must agree on it."""
        return {
            "method": self.name,
            "compressor": self.spec,
            "workers": len(self.sizes),
            "batch": self.batch,
            "replacement": self.settings.replacement,
            "seed": self.settings.seed,
            **asdict(self.options),
        }

    def _require_memory(self, x: torch.Tensor, local: int) -> None:
        # A floor: each worker's own vectors, and x, g, the move and a gradient, which all workers share.
        needed = x.nbytes * (local * len(self.entry.kind().per_worker) + 4)
        if x.is_cuda:
            available = torch.cuda.mem_get_info(x.device)[1]
        else:
            sharing = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            available = limits.memory() // sharing
        if needed > available:
            raise InputError(
                f"{self.name} needs at least {needed / 1e9:,.1f} GB for {local:,} workers of {len(x):,} parameters, "
                f"but this process can have {available / 1e9:,.1f} GB. Use fewer workers or more hosts."
            )


def _batch(settings: Settings, problem: Problem, name: str, entry: table.Entry) -> int | None:
    if "shards" in entry.needs:
        if settings.batch not in ("auto", None):
            raise InputError(f"{name} works on whole shards and takes no batch. Drop it, or use hes or sync-sgd.")
        return None
    if settings.batch == "auto":
        return problem.default_batch or (None if settings.epochs is None else BATCH)
    return None if settings.batch is None else int(settings.batch)


def device_of(settings: Settings) -> torch.device:
    """The device of this process. Plain `cuda` gives each local process a GPU of its own."""
    try:
        device = torch.device(settings.device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"Unknown device {settings.device!r}. Use cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index
    if device.type != "cuda" or index >= torch.cuda.device_count():
        raise InputError(f"There is no device {device.type}:{index} here. Use cpu, or one process for each GPU.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
