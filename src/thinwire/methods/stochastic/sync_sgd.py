"""Dense synchronous SGD: the baseline that compression is measured against."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.methods.base import Outcome, Setup
from thinwire.methods.stochastic.base import MOVED, NOT_FINITE, StepOptions, StochasticMethod
from thinwire.methods.stochastic.compressed import peaks_of
from thinwire.options import BELOW_ONE, FLAG, option
from thinwire.problems.oracle import Oracle, turns


class SyncSGD(StochasticMethod):
    """b ← momentum·b + mean ∇ᵢ, and x −= γb, as in torch.optim.SGD."""

    @dataclass(frozen=True, kw_only=True)
    class Options(StepOptions):
        momentum: float = option(0.0, BELOW_ONE)
        nesterov: bool = option(False, FLAG)

    replicated = (*StochasticMethod.replicated, "velocity")

    def __init__(self, setup: Setup, options: Options) -> None:
        super().__init__(setup, options, default_lr=0.1)
        self.velocity: Tensor | None = self.x.new_zeros(len(self.x)) if options.momentum else None

    def step(self, oracle: Oracle) -> Outcome:
        direction = self.cluster.total(self._local_sum(oracle))
        if not math.isfinite(peaks_of(direction)):
            return NOT_FINITE
        if self.velocity is not None:
            self.velocity.mul_(self.options.momentum).add_(direction)
            nesterov = self.options.nesterov
            direction = (self.velocity * self.options.momentum).add_(direction) if nesterov else self.velocity
        self.descent.apply(self.x, direction, self.gamma())
        self.t += 1
        return MOVED

    def _local_sum(self, oracle: Oracle) -> Tensor:
        if self.cluster.workers == 1:  # nothing is weighed or summed, so the oracle's own vector serves
            oracle.draw()
            return oracle.gradient(self.x)[0]
        total, weights = torch.zeros_like(self.x), self.cluster.local_weights.to(self.x)
        for part in turns(oracle):
            oracle.draw()
            total.addmv_(oracle.gradient(self.x).T, weights[part])
        return total
