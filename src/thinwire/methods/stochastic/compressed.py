"""What the methods that send compressed messages share."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from thinwire.methods.base import Setup
from thinwire.methods.stochastic.base import StepOptions, StochasticMethod
from thinwire.methods.stochastic.exchange import open_channel
from thinwire.options import Options


class CompressedMethod(StochasticMethod):
    """A method with a `Channel`, whose own state is checkpointed with the workers'."""

    Options: ClassVar[type[Options]] = StepOptions
    # For a user's own subclass, which has no row in the table.
    default_compressor = "topk:0.1"

    def __init__(
        self, setup: Setup, options: StepOptions, default_lr: float = 0.1, normalise: str = "none", share: float = 1.0
    ) -> None:
        """`share` is that of the workers who speak in each exchange."""
        super().__init__(setup, options, default_lr, normalise)
        self.channel = open_channel(setup, options.exchange, share)
        self.per_worker = (*self.per_worker, *self.state(("memory", "undelivered")))

    @property
    def memory(self) -> Tensor | None:
        return self.channel.codec.memory

    @property
    def undelivered(self) -> Tensor | None:
        return self.channel.undelivered

    def choices(self) -> dict[str, str]:
        return {"exchange": self.channel.exchange_name}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        if state.keys() & {*self.per_worker, "undelivered"}:
            self.channel.restore_undelivered(state.get("undelivered"))
        super().restore({name: tensor for name, tensor in state.items() if name != "undelivered"})

    def forget_workers(self) -> None:
        """For when the workers' own state is lost."""
        self.channel.forget_undelivered()

    def send(self, stack: Tensor, minus: Tensor | None = None, number: int | None = None) -> bool:
        """Send C(stack − minus) to all, and say whether every worker's row of `stack` was finite.

        `number` keys the compressor's randomness, for a method that sends more than once in a step.
        """
        self.channel.peaks.copy_(peaks_of(stack))
        return self.channel.exchange(stack, minus, self.t if number is None else number) is not None


def peaks_of(stack: Tensor) -> Tensor:
    """The largest magnitude in the last dimension, which is inf or NaN if any entry is."""
    return torch.maximum(stack.amax(-1), stack.amin(-1).neg_())


def step_sizes(method: StochasticMethod) -> tuple[Tensor, Tensor | None]:
    """This step's γ, and the factor by which weight decay shrinks x, for moves that `Descent` cannot make.

    Each is one number, or one for each entry where parameter groups differ.
    """
    descent, setup = method.descent, method.setup
    rates = method.gamma() * descent.rates

    def per_entry(values: np.ndarray) -> Tensor:
        if (values == values[0]).all():
            return setup.x.new_tensor(values[0])
        return torch.from_numpy(np.repeat(values, setup.layout.sizes)).to(setup.x)

    return per_entry(rates), per_entry(1 - rates * descent.decays) if descent.decays.any() else None
