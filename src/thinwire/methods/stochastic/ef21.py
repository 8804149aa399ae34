"""EF21 with momentum: Algorithm 1 and its relatives.

Each worker keeps a momentum vᵢ and the public estimate gᵢ of it, and sends cᵢ = C(vᵢ − gᵢ). All follow
g = mean gᵢ. A step first updates these for the point that the last step reached, and then moves, which is the
order of an optimizer's `step()`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire import seeds
from thinwire.compress.topk import TopK
from thinwire.errors import InputError
from thinwire.methods.base import Outcome, Setup
from thinwire.methods.stochastic import reach
from thinwire.methods.stochastic.base import MOVED, NOT_FINITE, StepOptions
from thinwire.methods.stochastic.compressed import peaks_of
from thinwire.methods.stochastic.momentum import RULES, Arrival
from thinwire.methods.stochastic.participation import PartialChannel
from thinwire.methods.stochastic.sweeps import blend
from thinwire.methods.stochastic.tracking import Tracking
from thinwire.options import COUNT, NON_NEGATIVE, SHARE, UNIT, Rule, one_of, option
from thinwire.problems.oracle import EVERYONE, Oracle, turns

# At this ratio a compressed start gained accuracy. At ten times it, it lost a little and saved next to nothing.
SPARSE = 0.01


class EF21(Tracking):
    @dataclass(frozen=True, kw_only=True)
    class Options(StepOptions):
        # η = (2/(t + 2))^q, unless `eta` fixes it.
        q: float = option(0.0, NON_NEGATIVE)
        eta: float | None = option(None, SHARE)
        normalise: str = option("model", one_of("model", "tensor", "none"))
        initial_batches: int | str = option(1, Rule(f"{COUNT.words}, or all", lambda v: v == "all" or COUNT.holds(v)))
        # The first message: gᵢ = vᵢ, as in the papers, or gᵢ = C(vᵢ).
        start: str = option("auto", one_of("auto", "dense", "compressed"))
        hessian_every: int = option(1, COUNT)
        # Fixes the s of `hes-exact`.
        position: float | None = option(None, UNIT)
        # The share of the workers that speaks in each step. The others still update their vᵢ.
        participation: float = option(1.0, SHARE)

    replicated = (*Tracking.replicated, "move", "reach", "path", "trail", "origin")
    per_worker = ("v", "estimates")

    def __init__(self, setup: Setup, options: Options, rule: str) -> None:
        if options.hessian_every > 1 and rule != "hessian":
            raise InputError("hessian_every is a setting of the method hes alone. Drop it, or use hes.")
        if options.position is not None and rule != "exact":
            raise InputError("position is a setting of the method hes-exact alone. Drop it, or use hes-exact.")
        normalised = options.normalise != "none"
        super().__init__(setup, options, 1.0 if normalised else 0.1, options.normalise, options.participation)
        self.rule = RULES[rule]
        self.v = self.stack()
        # The moves since the last correction, each discounted as v has since forgotten what came before it.
        self.move = None if self.rule is None else torch.zeros_like(self.x)
        self.finds_reach = normalised and options.lr is None
        pays = self.finds_reach and isinstance(setup.compressor, TopK) and setup.compressor.ratio <= SPARSE
        self.start = options.start if options.start != "auto" else "compressed" if pays else "dense"
        self.reach, self.path = 1.0, 0.0
        self.trail: Tensor | None = None
        # The start, for as long as the first step is on trial.
        self.origin: Tensor | None = None
        self._spare: Tensor | None = None

    def choices(self) -> dict[str, str]:
        return super().choices() | {"start": self.start}

    def eta(self) -> float:
        """η for the update that follows move number t − 1."""
        options = self.options
        if options.eta is not None:
            return options.eta
        # By epoch, η is 1 in the first and changes after each: the recipe of the paper's ResNet runs.
        count = self.t if options.schedule == "step" else self.epoch()
        return min(1.0, (2 / (count + 1)) ** options.q)

    def corrects(self) -> bool:
        """Whether the next step applies the rule, or takes the plain gradient at x."""
        return self.rule is not None and self.started and self.t % self.options.hessian_every == 0 and self.eta() < 1

    def step(self, oracle: Oracle) -> Outcome:
        corrects = self.corrects()
        if not (self._update(oracle, corrects) if self.started else self._start(oracle)):
            return NOT_FINITE
        if self._on_trial() and (overshoot := self.channel.mean_note()) > reach.OVERSHOT:
            self._start_again(self.reach / overshoot)
            return MOVED
        self.origin = self.x.clone() if self.finds_reach and self.t == 0 else None
        if self._reviews_reach():
            self.trail = reach.extended(self.trail, self.x)
            self.reach = reach.revised(self.reach, self.trail, self.path, self.channel.mean_note())
            self.path = 0.0
        gamma = self.reach * self.gamma()
        self.descent.apply(self.x, self.g, gamma, self.move, keep=0 if corrects else 1 - self.eta())
        self.path += gamma * self.descent.rates.item(0)
        self.t += 1
        return MOVED

    def forget_workers(self) -> None:
        super().forget_workers()
        self.v.copy_(self.g)

    def _start(self, oracle: Oracle) -> bool:
        whole = self.options.initial_batches == "all"
        batches = 1 if whole else self.options.initial_batches
        self.v.zero_()
        for part in turns(oracle):
            for _ in range(batches):
                oracle.draw(whole)
                self.v[part].add_(oracle.gradient(self.x), alpha=1 / batches)
        if self.start == "dense":
            return self.send_dense(self.v)
        self.channel.peaks.copy_(peaks_of(self.v))
        if isinstance(self.channel, PartialChannel):
            self.v[self.channel.spoiled()] = 0
        self.started = self.track(self.v)
        return self.started

    def _update(self, oracle: Oracle, corrects: bool) -> bool:
        channel, fresh = self.channel, self.v
        before = self.v.norm(dim=1) if self._on_trial() else None
        for part in turns(oracle):
            if part is EVERYONE:
                # The new v goes beside the old, so that a step that any worker spoils changes nothing.
                fresh = self._blended(oracle, corrects, self.v, channel.peaks)
            else:  # a large simulation has no room for that, and such a step ends it
                self.v[part] = self._blended(oracle, corrects, self.v[part], channel.peaks[part])
        if self._reviews_reach():
            channel.notes.copy_(reach.agreement(fresh, self.g))
        elif before is not None:
            channel.notes.copy_(reach.overshoot(before, fresh, self.g))
        if isinstance(channel, PartialChannel) and (spoiled := channel.spoiled()).any():
            fresh[spoiled] = self.v[spoiled]  # if it is silent, it alone leaves this batch out
        if not self.track(fresh):
            return False
        self.v.data, fresh.data = fresh.data, self.v.data
        return True

    def _blended(self, oracle: Oracle, corrects: bool, v: Tensor, peaks: Tensor) -> Tensor:
        """The new v, in memory of its own."""
        eta = self.eta()
        oracle.draw()
        if corrects and self.rule is not None and self.move is not None:
            gradient, correction = self.rule(oracle, Arrival(self.x, self.move, eta, self._position))
        else:
            gradient, correction = oracle.sample(self.x)
        if correction is not None:
            fresh, self._spare = correction, None
        elif self._spare is not None and self._spare.shape == v.shape:
            fresh = self._spare
        else:
            fresh = self._spare = torch.empty_like(v)
        blend(v, gradient, eta, fresh, correction is not None, peaks)
        return fresh

    def _on_trial(self) -> bool:
        return self.t == 1 and self.origin is not None

    def _start_again(self, shorter: float) -> None:
        assert self.origin is not None
        self.x.copy_(self.origin)
        self.g.zero_()
        self.forget_workers()
        self.reach, self.path, self.trail, self.origin = shorter, 0.0, None, None
        self.t, self.started, self.drift = 0, False, 0.0

    def _reviews_reach(self) -> bool:
        return self.finds_reach and self.t % reach.WINDOW == 0

    def _position(self) -> float:
        fixed = self.options.position
        return seeds.generator(self.setup.seed, "position", self.t).random() if fixed is None else fixed
