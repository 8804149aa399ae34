"""Local steps whose moves travel compressed, with error feedback, while the next steps are taken."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.errors import InputError, RunError
from thinwire.methods.base import Setup
from thinwire.methods.stochastic.channel import LARGEST
from thinwire.methods.stochastic.compressed import CompressedMethod, peaks_of
from thinwire.methods.stochastic.local import LocalTraining
from thinwire.options import NATURAL, UNIT, option

# The share of what a worker has not yet sent that stays in its own weights. With all, the workers drift apart.
# The rest it learns again, so a steep direction is sent outer_lr/(1 − error_decay + KEPT) times over, which must
# stay below 2.
KEPT = 0.75


class OverlappedTraining(LocalTraining, CompressedMethod):
    """Worker i starts a stretch at x + ¾eᵢ, and ends it Δᵢ further on.

    It sends cᵢ = C(pᵢ), for pᵢ = error_decay·eᵢ + Δᵢ, and keeps eᵢ = pᵢ − cᵢ. `overlap` steps later, x takes the
    outer step along mean cᵢ, and those steps count as the first of the next stretch.
    """

    @dataclass(frozen=True, kw_only=True)
    class Options(LocalTraining.Options):
        # By default a quarter of the local steps.
        overlap: int | None = option(None, NATURAL)
        error_decay: float = option(0.9, UNIT)

    replicated = (*LocalTraining.replicated, "messages")
    per_worker = (*LocalTraining.per_worker, "oversent", "anchors")

    def __init__(self, setup: Setup, options: Options) -> None:
        self.overlap = options.local_steps // 4 if options.overlap is None else options.overlap
        if self.overlap > options.local_steps:
            raise InputError(
                f"An overlap of {self.overlap} steps outlasts a stretch of {options.local_steps}. Lower it."
            )
        self.oversent = setup.x.new_zeros((len(setup.cluster.local), len(setup.x)))  # −eᵢ, which a codec can add to
        # While a message travels, the point in each worker's weights that will become the new x.
        self.anchors = torch.zeros_like(self.oversent)
        # That message, which left at step `met`, or the call that waits for it.
        self._arrival: Callable[[], Tensor] | Tensor | None = None
        super().__init__(setup, options)

    @property
    def messages(self) -> Tensor | None:
        """Those on their way. Reading this waits for them, which needs nothing more of any other process."""
        if callable(self._arrival):
            self._arrival = self._arrival()
        return self._arrival

    def due(self) -> bool:
        return super().due() or self._arrival_is_due()

    def meet(self, last: bool = False) -> bool:
        finite = self._arrive() if self._arrival_is_due(last) else True
        if self.t > self.met and (last or self._ends_stretch()):
            stamp = self._last_stamp() if last else 0
            self._post(stamp)
            if last or not self.overlap:
                finite &= self._arrive(stamp)
        elif last and self.cluster.group.size > 1:
            self._call_roll()
        return finite

    def latest(self) -> Tensor:
        """x as it will be once the messages on their way have arrived."""
        x = self.x.clone()
        if self.messages is not None:
            self._receive()
            self._follow(x, None if self.velocity is None else self.velocity.clone(), torch.empty_like(x))
        return x

    def restore(self, state: Mapping[str, Tensor]) -> None:
        if "met" in state:
            self._arrival = state["messages"].to(self.x.device, copy=True) if "messages" in state else None
        super().restore({name: tensor for name, tensor in state.items() if name != "messages"})

    def forget_workers(self) -> None:
        self.restart_workers(keep_messages=True)

    def restart_workers(self, keep_messages: bool) -> None:
        """From x, with nothing owed. Messages on their way are of no use to a different set of workers."""
        if not keep_messages:
            self._arrival = None
        self.oversent.zero_()
        self.anchors.copy_(self.x)
        self.channel.forget_undelivered()
        super().forget_workers()

    def _arrival_is_due(self, last: bool = False) -> bool:
        return self._arrival is not None and (last or self.t >= self.met + self.overlap)

    def _call_roll(self) -> None:
        """For a loop that ends with nothing to send. A worker that has gone on would wait for a message in vain."""
        self.channel.peaks.fill_(stamp := self._last_stamp())
        with self.cluster.logging():
            self.channel.exchange(None, None, self.t)
        self._require_stamp(stamp)

    def _last_stamp(self) -> int:
        """A last message says in place of a peak how long its stretch was. All others say 0."""
        return 1 + self.t - self.met

    def _require_stamp(self, stamp: int) -> None:
        if not math.isclose(self.channel.mean_peak() or 0, stamp, rel_tol=1e-6):
            raise RunError(
                f"The ranks took unequal numbers of steps: rank {self.cluster.group.rank} is at step {self.t}, and "
                "not all called synchronize() there. Give every rank the same number of batches."
            )

    def _post(self, stamp: int) -> None:
        owed = torch.sub(self.models, self.x, out=self.anchors)
        owed.add_(self.oversent, alpha=KEPT - self.options.error_decay)
        spoiled = ~(peaks_of(owed) < LARGEST)
        if spoiled.any():
            owed[spoiled], self.models[spoiled] = 0, self.x
            self._reset_moments(spoiled)
        self.channel.notes.copy_(spoiled)
        self.channel.peaks.fill_(stamp)
        self._arrival, self.met = self.channel.post(owed, self.t), self.t
        self.channel.add_own(torch.neg(owed, out=self.oversent))
        torch.add(self.models, self.oversent, alpha=KEPT, out=self.anchors)

    def _arrive(self, stamp: int = 0) -> bool:
        self._receive()
        self._require_stamp(stamp)
        self.models -= self.anchors
        self._follow(self.x, self.velocity, self.anchors[0])
        self.models += self.x
        self._arrival = None
        return not self.channel.mean_note()

    def _receive(self) -> None:
        assert self.messages is not None
        self.channel.receive(self.messages, self.met)

    def _follow(self, x: Tensor, velocity: Tensor | None, scratch: Tensor) -> None:
        self.channel.add_mean(scratch.zero_())
        self._outer_step(x, scratch, velocity)
