"""One compressed all-gather, which also tells every process whether all workers' vectors were finite."""

from collections.abc import Callable

import torch
from torch import Tensor

from thinwire.compress.base import Key
from thinwire.errors import InputError
from thinwire.methods.base import Setup
from thinwire.problems.parts import parts_of

# Differences of values below this, and their bfloat16 forms, are finite too.
LARGEST = torch.finfo(torch.float32).max / 4
TRAILER = 8


class Channel:
    """A message is the codec's bytes and then two float32: the peak and the note."""

    exchange_name = "all-gather"
    # What the channel still owes the receivers of `add_mean`, with a row for each local worker. Checkpoint it.
    undelivered: Tensor | None = None

    def __init__(self, setup: Setup) -> None:
        self.cluster, self.seed = setup.cluster, setup.seed
        self.codec = setup.compressor.bind(setup.layout, setup.x)
        if not 0 < self.codec.alpha <= 1:
            raise InputError(
                f"Error feedback needs a contraction, with α in (0, 1], but here α is {self.codec.alpha:.3g}. "
                "Drop :unbiased, or scale your own by 1/(1 + ω)."
            )
        self.codec.serve(len(self.cluster.local))
        self.outbox = setup.x.new_zeros((len(self.cluster.local), self.codec.size + TRAILER), dtype=torch.uint8)
        self.inbox = self.outbox
        # Before `exchange`, each sender fills in its vector's largest magnitude, and any number for `mean_note`.
        self.peaks, self.notes = self._trailers(self.outbox)
        self._weights = self.cluster.weights.tolist()
        self._parts = parts_of(len(self.cluster.local), setup.x.nbytes)
        self._step = 0

    def exchange(self, stack: Tensor | None, minus: Tensor | None, step: int) -> float | None:
        """Send C(stack − minus) to all. Returns the workers' mean peak, or None if any was inf or NaN.

        With no stack, it sends what `write` has encoded.
        """
        self._step, memory = step, self.codec.memory
        remembered = None if memory is None else memory.clone()
        self.inbox = self._dispatch()() if stack is None else self._send(stack, minus)
        if (peak := self.mean_peak()) is None:
            self.codec.memory = remembered
        return peak

    def post(self, stack: Tensor, step: int) -> Callable[[], Tensor]:
        """Start sending C(stack), which must be finite. `add_own` may follow at once.

        The returned call waits for the messages, and needs nothing more of any other process. They are the same in
        all processes, so they can be checkpointed, and are for `receive`.
        """
        self._step = step
        self._encode(stack, None)
        return self._dispatch()

    def receive(self, messages: Tensor, step: int) -> None:
        """Make the messages of that step's `post` the ones that `add_mean` and `mean_note` read."""
        self.inbox, self._step = messages, step

    def write(self, part: slice, rows: Tensor, minus: Tensor, step: int) -> None:
        """Encode these workers' messages ahead of the exchange, so that their rows need not be kept."""
        self._encode_rows(part, rows, minus[part], Key(self.seed, self.cluster.local[part], step), self.outbox[part])

    def mean_peak(self) -> float | None:
        peaks = (self.peaks if self.inbox is self.outbox else self._trailers(self.inbox)[0]).tolist()
        return self._mean(peaks) if all(peak < LARGEST for peak in peaks) else None

    def mean_note(self) -> float:
        return self._mean(self._trailers(self.inbox)[1].tolist())

    def add_own(self, into: Tensor) -> None:
        """Add each local worker's last message, as the receivers decode it, to its row."""
        self.codec.add(self.outbox, Key(self.seed, self.cluster.local, self._step), into)

    def add_mean(self, into: Tensor) -> None:
        """Add the weighted mean of all workers' last messages."""
        key = Key(self.seed, range(self.cluster.workers), self._step)
        self.codec.add(self.inbox, key, into, self.cluster.weights)

    def forget_undelivered(self) -> None:
        if self.undelivered is not None:
            self.undelivered.zero_()

    def restore_undelivered(self, saved: Tensor | None) -> None:
        """From a checkpoint. One from under all-gather has None, and owes nothing."""
        if saved is None:
            self.forget_undelivered()
        elif self.undelivered is None or self.undelivered.shape != saved.shape:
            raise InputError("This state was saved under the flat exchange. Use the same exchange and compressor.")
        else:
            self.undelivered.copy_(saved)

    def _send(self, stack: Tensor, minus: Tensor | None) -> Tensor:
        self._encode(stack, minus)
        return self._dispatch()()

    def _dispatch(self) -> Callable[[], Tensor]:
        return self.cluster.gather_later(self.outbox)

    def _encode(self, stack: Tensor, minus: Tensor | None) -> None:
        local = self.cluster.local
        if len(self._parts) == 1:
            self.codec.encode(stack, minus, Key(self.seed, local, self._step), self.outbox)
        else:  # a codec's scratch memory grows with its stack
            for part in self._parts:
                self._encode_rows(
                    part, *rows_in(part, stack, minus), Key(self.seed, local[part], self._step), self.outbox[part]
                )

    def _encode_rows(self, rows: slice | Tensor, stack: Tensor, minus: Tensor | None, key: Key, out: Tensor) -> None:
        codec, memory = self.codec, self.codec.memory
        if memory is not None:
            codec.memory = memory[rows].clone()
        codec.encode(stack, minus, key, out)
        if memory is not None and codec.memory is not None:
            memory[rows], codec.memory = codec.memory, memory

    def _mean(self, numbers: list[float]) -> float:
        return sum(map(float.__mul__, numbers, self._weights))

    def _trailers(self, messages: Tensor) -> tuple[Tensor, ...]:
        return messages[..., self.codec.size :].view(torch.float32).unbind(-1)


def rows_in(rows: slice | Tensor, stack: Tensor, minus: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return stack[rows], None if minus is None else minus[rows]
