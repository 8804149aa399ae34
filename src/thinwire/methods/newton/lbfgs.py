"""L-BFGS on the all-reduced gradient: 2 rounds for each point tried, and mostly one point a step."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thinwire.methods.base import Outcome, Setup
from thinwire.methods.newton.base import FullBatchMethod
from thinwire.methods.newton.shards import Shards
from thinwire.options import COUNT, option
from thinwire.options import Options as BaseOptions
from thinwire.problems.features import zeros
from thinwire.problems.oracle import ShardOracle

# Wolfe's conditions: the share of the promised decrease to keep, and of the slope that may remain.
DECREASE, SLOPE = 1e-4, 0.9
MOST_TRIALS = 30
# With no `tol`, stop when the last eighth of the run has lowered the loss by less than this share.
SETTLED = 3e-7
# BLAS may give a product with a few long rows one thread only, so from this length a CPU takes them one by one.
LONG = 1 << 16


class LBFGS(FullBatchMethod):
    """Subclasses may change the first guess of the inverse Hessian, which the secant pairs then correct.

    A step allocates no vector. The oldest pair is spent once the direction is known, so its slot in the rings
    holds the direction and the point tried, until they become the newest pair.
    """

    @dataclass(frozen=True, kw_only=True)
    class Options(BaseOptions):
        memory: int = option(10, COUNT)

    replicated: tuple[str, ...] = (
        *FullBatchMethod.replicated,
        *("slope", "losses", "moves", "changes", "pairings", "inverse", "overlaps", "slot", "pairs", "stretch"),
    )

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        # The next step's direction is found early, since the decrease that it promises tells when to stop.
        self.slope = 0.0
        self.losses = torch.empty(0, dtype=torch.float64)
        # Rings of the latest steps s, gradient changes y, and ⟨s, y⟩.
        self.moves, self.changes, self.pairings = self.x.new_empty(0), self.x.new_empty(0), self.x.new_empty(0)
        # The inverse of the triangle of ⟨s, y⟩ with s no newer than y, by slot; and each ⟨s, −g⟩ at the last aim.
        self.inverse, self.overlaps = self.x.new_empty(0), self.x.new_empty(0)
        self.slot = self.pairs = 0  # the slot in use, and how many before it hold a pair
        self.stretch = 1.0

    def attach(self, shards: Shards) -> None:
        super().attach(shards)
        self.message = self.new_message()
        # Where a probe leaves its gradient. Between searches it is free for other work.
        self.spare = self.message[1 : 1 + len(self.x)]

    def new_message(self) -> Tensor:
        """Room for what a probe sends, which starts with the loss and the gradient."""
        return zeros((1 + len(self.x),), self.x)

    def memory(self) -> int:
        return self.options.memory

    def precondition_(self, vector: Tensor) -> None:
        """Multiply the vector by the first guess of the inverse Hessian."""

    def probe(self, shards: Shards, x: Tensor) -> float:
        """The loss at a point, by one all-reduce, which leaves the gradient in `spare`."""
        return self.cluster.total(shards.evaluate(x, self.message))[0].item()

    def interpolates(self) -> bool:
        """Whether the loss is quadratic, so that one probe gives the minimum along a line, as in CG."""
        return False

    def arrive(self) -> None:
        """Called once x is the point that the search has found."""

    def step(self, oracle: ShardOracle) -> Outcome:
        outcome = super().step(oracle)
        if outcome.status is not None:  # the run is over, and its result needs room
            self.moves, self.changes, self.pairs = self.x.new_empty(0), self.x.new_empty(0), 0
        return outcome

    def start(self, shards: Shards) -> None:
        slots = max(self.memory(), 1)
        self.moves, self.changes = (zeros((slots, len(self.x)), self.x) for _ in range(2))
        self.pairings, self.overlaps = (self.x.new_zeros(slots, dtype=torch.float64) for _ in range(2))
        self.inverse = self.pairings.new_zeros((slots, slots))
        self.measure(shards)

    def measure(self, shards: Shards) -> None:
        self.loss = self.probe(shards, self.x)
        self.gradient.copy_(self.spare)
        if math.isfinite(self.loss + float(self.gradient.sum())):
            self.arrive()
            self.aim()

    def restart(self, shards: Shards) -> None:
        """Aim again after a failed search, the pairs having been dropped."""
        self.aim()

    def advance(self, shards: Shards) -> dict[str, Any] | str:
        direction, point = self.moves[self.slot], self.changes[self.slot]
        found = self.search(shards, direction, point)
        if found is None and self.pairs and -self.slope > self.noise():
            self.keep(0)
            self.restart(shards)
            found = self.search(shards, direction, point)
        if found is None:
            return self.stuck(-self.slope <= 100 * self.noise())
        size, loss, slope = found
        self.x.copy_(point)
        pairing = size * (slope - self.slope)
        change = self.remember(size, pairing)
        self.losses = torch.cat([self.losses, self.losses.new_full((1,), self.loss)])
        self.loss = loss
        self.gradient.copy_(self.spare)
        self.arrive()
        if change is not None:
            self.precondition_(self.spare.copy_(change))
            if (bend := change.dot(self.spare).item()) > 0:
                self.stretch = pairing / bend
        self.aim(new_pair=change is not None)
        return {"step_size": size}

    def noise(self) -> float:
        """How far rounding may move the loss. Near a perfect fit, the residuals' own error dominates."""
        return 4 * self.eps * (abs(self.loss) + math.sqrt(abs(self.loss * self.first_loss)))

    def search(self, shards: Shards, direction: Tensor, point: Tensor) -> tuple[float, float, float] | None:
        """A step size that meets Wolfe's conditions, with the loss and slope at the `point` that it writes."""
        if not self.slope < 0:
            return None
        noise, size = self.noise(), 1.0
        low, low_loss, low_slope, high = 0.0, self.loss, self.slope, math.inf
        for left in reversed(range(MOST_TRIALS if -self.slope > noise else 3)):
            loss = self.probe(shards, torch.add(self.x, direction, alpha=size, out=point))
            slope = self.spare.dot(direction).item()
            # A minimum beyond twice the probe would magnify the rounding of the old gradient, step after step.
            if self.interpolates() and -self.slope > noise and self.slope / 2 <= slope and math.isfinite(loss + slope):
                return self.interpolate(direction, point, size, loss, slope)
            lower = loss - self.loss <= DECREASE * size * self.slope and math.isfinite(slope)
            # Where rounding hides the decrease, the slope still shows it.
            level = loss - self.loss <= noise and abs(slope) <= -SLOPE * self.slope
            if level or (lower and (slope >= SLOPE * self.slope or high < math.inf or not left)):
                return size, loss, slope
            if lower:
                reach = self.slope / (self.slope - slope) if slope > self.slope else math.inf
                low, low_loss, low_slope, size = size, loss, slope, size * min(reach, 1000)
            else:
                high, width = size, size - low
                # The minimum of the parabola through both ends; an overflow calls for a long way back.
                excess = loss - low_loss - width * low_slope
                share = -low_slope * width / (2 * excess) if 0 < excess < math.inf else 0
                size = low + width * min(max(share, 0.1 if left > MOST_TRIALS - 4 else 0.01), 0.5)
        return None

    def interpolate(
        self, direction: Tensor, point: Tensor, size: float, loss: float, slope: float
    ) -> tuple[float, float, float]:
        """Go from the last probe of a quadratic to the minimum along its line."""
        share = self.slope / (self.slope - slope)
        torch.add(self.x, direction, alpha=share * size, out=point)
        self.spare.lerp_(self.gradient, 1 - share)
        return share * size, max(share * loss + (1 - share) * (self.loss + size * self.slope / 2), 0.0), 0.0

    def remember(self, size: float, pairing: float) -> Tensor | None:
        """Store the step's secant pair if it shows positive curvature, and return its change of gradient."""
        memory, slot = self.memory(), self.slot
        if not memory:
            return None
        self.keep(memory - 1)
        if not pairing > -self.eps * size * self.slope:
            return None
        self.slot, self.pairs = (slot + 1) % memory, self.pairs + 1
        self.pairings[slot] = pairing
        if size != 1:
            self.moves[slot].mul_(size)
        return torch.sub(self.spare, self.gradient, out=self.changes[slot])

    def keep(self, pairs: int) -> None:
        """Drop all but the newest pairs. A row of zeros in `inverse` silences whatever its slot holds."""
        while self.pairs > pairs:
            self.inverse[self.slot - self.pairs].zero_()
            self.pairs -= 1

    def aim(self, new_pair: bool = False) -> None:
        """The two-loop recursion, with each loop as two products with a whole ring and one with `inverse`."""
        vector = torch.neg(self.gradient, out=self.spare)
        if not self.pairs:
            self.precondition_(vector)
            if (stretch := self.first_stretch(vector)) != 1:
                vector *= stretch
        else:
            moves, changes, pairings, inverse = self.moves, self.changes, self.pairings, self.inverse
            before = self.overlaps
            if self.pairs <= self.slot:  # later slots hold no pair, and may never have been written
                moves, changes, pairings, before = (ring[: self.slot] for ring in (moves, changes, pairings, before))
                inverse = inverse[: self.slot, : self.slot]
            overlaps = _dots(moves, vector).double()
            if new_pair:
                # Its y is the change of g, so the triangle's new column needs no further product.
                column, newest = inverse.mv(overlaps - before), (self.slot - 1) % self.memory()
                column[newest] = 1
                torch.div(column, pairings[newest], out=inverse[:, newest])
            shares = inverse.mv(before.copy_(overlaps))
            _combine_(vector, 1, changes, -shares)
            self.precondition_(vector)
            shares = inverse.T.mv(shares.mul_(pairings).sub_(_dots(changes, vector), alpha=self.stretch))
            _combine_(vector, self.stretch, moves, shares)
        self.moves[self.slot] = vector
        self.slope = vector.dot(self.gradient).item()

    def first_stretch(self, direction: Tensor) -> float:
        """With no curvature known, try a step of length one."""
        return 1 / (direction.norm().item() or 1)

    def verdict(self, grad_norm: float) -> str | None:
        perfect = 0 <= self.loss < (10 * self.eps) ** 2 * self.first_loss
        return "converged" if perfect or self.settled() else None

    def settled(self) -> bool:
        window, allowed = max(2, self.iteration // 8), max(SETTLED * abs(self.loss), self.noise())
        return -self.slope <= allowed and self.iteration >= window and self.gained(window) <= allowed

    def gained(self, steps: int) -> float:
        """How far the loss has fallen in so many steps; 0 if there have been fewer."""
        return self.losses[-steps].item() - self.loss if len(self.losses) >= steps else 0.0


def _dots(ring: Tensor, vector: Tensor) -> Tensor:
    if vector.numel() < LONG or not vector.is_cpu:
        return ring.mv(vector)
    return torch.stack([row.dot(vector) for row in ring])


def _combine_(vector: Tensor, factor: float, ring: Tensor, shares: Tensor) -> None:
    """vector = factor × vector + Σ share × row."""
    if vector.numel() < LONG or not vector.is_cpu:
        vector.addmv_(ring.T, shares.to(vector.dtype), beta=factor)
        return
    if factor != 1:
        vector *= factor
    for row, share in zip(ring, shares.tolist(), strict=True):
        vector.add_(row, alpha=share)
