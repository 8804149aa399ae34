"""Our own method: L-BFGS that starts each step from a model of the global Hessian.

The model is summed over all workers, so it is as good on shards that differ as on shuffled ones, and what it
needs mostly rides in the gradient's all-reduce. How much of the Hessian it holds depends on the size:

    full      all of it, afresh in each step. This is Newton's method.
    blocks    a features × features block for each class, from rows sampled by their curvature.
    diagonal  the diagonal, about the features' means.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from thinwire.methods.base import Setup
from thinwire.methods.newton.curvature import Curvature, Full, Model, Partial, curvature_for
from thinwire.methods.newton.lbfgs import LBFGS
from thinwire.methods.newton.shards import LinearShards, Shards
from thinwire.options import COUNT, FLAG, one_of, option
from thinwire.options import Options as BaseOptions
from thinwire.problems.features import zeros
from thinwire.problems.softmax import Softmax


class Newton(LBFGS):
    @dataclass(frozen=True, kw_only=True)
    class Options(BaseOptions):
        hessian: str = option("auto", one_of("auto", "full", "blocks", "diagonal"))
        memory: int | None = option(None, COUNT)
        # Compiled steps for small linear models: a millisecond less for each fit, but loaded once in each process.
        fused: bool = option(False, FLAG)

    replicated = (*LBFGS.replicated, "center", "scale", "factor", "built_at", "built_loss", "factored_at")

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self.center: Tensor | None = None
        self.scale: Tensor | None = None
        self.factor: Tensor | None = None
        # The step and the loss at which the model was last built, and the step of its last factor.
        self.built_at, self.built_loss, self.factored_at = 0, 0.0, 0
        self._curvature: Curvature | None = None
        self._summary: Tensor | None = None
        self._full = self._diagonal = self._quadratic = self._softmax = False

    @property
    def model(self) -> Model | None:
        return None if self.scale is None else Model(self.center, self.scale, self.factor)

    def attach(self, shards: Shards) -> None:
        self._curvature = curvature_for(shards, self.options.hessian, self.options.fused)
        self._full = isinstance(self._curvature, Full)
        self._diagonal = isinstance(self._curvature, Partial) and self._curvature.form == "diagonal"
        self._quadratic = isinstance(shards, LinearShards) and shards.problem.quadratic
        self._softmax = isinstance(shards.oracle.problem, Softmax)
        super().attach(shards)

    def new_message(self) -> Tensor:
        return zeros((1 + len(self.x) + (0 if self._curvature is None else self._curvature.room()),), self.x)

    def memory(self) -> int:
        """Long vectors make each pair as dear as a pass over the data, so they get fewer."""
        return 0 if self._full else self.options.memory or min(30, max(10, (1 << 22) // len(self.x)))

    def due(self) -> bool:
        """Whether to rebuild the model at the next point."""
        if self.scale is None:
            return True
        if self._quadratic and (self.factor is not None or self._diagonal):
            return False
        if self._full:
            # The last step of quadratic convergence is too short to change the Hessian.
            return -self.slope > min(1e-6 * abs(self.loss), 1e-2 * self.gained(1))
        # Curvature follows the loss: it changes fast at first, and hardly at all once the loss has settled.
        steps, fall = self.iteration + 1, 1 - self.loss / self.built_loss if self.built_loss else 0.0
        late = steps >= max(2, 2 * self.built_at)
        return (late and (fall > 3e-3 or self.factor is None)) or (steps >= self.built_at + 4 and fall > 0.5)

    def start(self, shards: Shards) -> None:
        if isinstance(shards, LinearShards) and shards.problem.shift_invariant:
            # The minimum's weights sum to zero over the classes, and steps never leave that plane.
            matrix = self.x.view(-1, shards.problem.outputs)
            matrix -= matrix.mean(1, keepdim=True)
        super().start(shards)

    def restart(self, shards: Shards) -> None:
        if self._curvature is not None and self.scale is None:
            self.measure(shards)  # the search overwrote the model
        else:
            super().restart(shards)

    def probe(self, shards: Shards, x: Tensor) -> float:
        if self._curvature is None:
            return super().probe(shards, x)
        due, end = self.due(), 1 + len(x)
        if due and self.factor is None:
            self.center = self.scale = None  # a diagonal model lives where the next summary is written
        message = self.cluster.total(self._curvature.message(x, due, self.message))
        if message.data_ptr() != self.message.data_ptr():
            self.spare.copy_(message[1:end])
        self._summary = message[end:] if due else None
        return message[0].item()

    def interpolates(self) -> bool:
        return self._quadratic and not self._full

    def arrive(self) -> None:
        summary, self._summary = self._summary, None
        if summary is not None and self._curvature is not None:
            steps = len(self.losses)
            model = self._curvature.build(summary, self.cluster, self.model, steps - self.factored_at)
            if model.factor is not self.factor:
                self.factored_at = steps
                if self.loss < 0.95 * self.built_loss:
                    self.keep(1)  # older pairs describe a Hessian that is gone
            self.center, self.scale, self.factor = model
            self.built_at, self.built_loss = steps, self.loss

    def precondition_(self, vector: Tensor) -> None:
        if (model := self.model) is not None and self._curvature is not None:
            self._curvature.solve_(model, vector)

    def first_stretch(self, direction: Tensor) -> float:
        if self.scale is None:
            return super().first_stretch(direction)
        if not (self._full and self._softmax and self.loss > 0):
            return 1.0
        # Cross-entropy flattens as it falls, so a step that promises much of the loss should go further.
        return 1 + min(1.0, -direction.dot(self.gradient).item() / self.loss)

    def settled(self) -> bool:
        if self._full:  # the slope is then twice the gap to the minimum
            return -self.slope <= max(1e-11 * abs(self.loss), self.noise() / 10)
        return super().settled()
