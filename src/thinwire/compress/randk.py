"""`randk:RATIO`: k entries at random, unscaled. Both ends derive their places from the key, so none are sent.

The vector is turned by a random offset and cut into k stretches, and one entry is drawn from each. So every
entry is kept with probability k/d, which is all that the bounds use, and memory is read in order.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from thinwire import kernels
from thinwire.compress import draws, sparse
from thinwire.compress.base import Codec, Compressor, Key, padded, require_variants
from thinwire.compress.draws import draw
from thinwire.errors import InputError
from thinwire.kernels import kernel
from thinwire.layout import Layout
from thinwire.options import SHARE, number_in

# Places are drawn this many at a time, in a loop of their own that the compiler can vectorise.
BATCH = 1024


@dataclass(frozen=True)
class RandK(Compressor):
    ratio: float = 0.1
    bfloat16: bool = False  # otherwise values keep the model's precision

    def __post_init__(self) -> None:
        SHARE.check("Rand-K's ratio, as in randk:0.1,", self.ratio)

    @classmethod
    def parse(cls, ratio: str = "0.1", *words: str) -> "RandK":
        require_variants("Rand-K", words, ("bfloat16",))
        return cls(number_in(ratio), bool(words))

    def bind(self, layout: Layout, like: Tensor) -> Codec:
        if not layout.size:
            raise InputError("Rand-K cannot keep an entry of an empty tensor. Leave it out.")
        path = KernelCodec if kernels.runs_kernels(like) else TorchCodec
        k = sparse.kept(self.ratio, layout.size)
        return path(layout.size, k, like.dtype, torch.bfloat16 if self.bfloat16 else like.dtype)


class RandKCodec(Codec):
    def __init__(self, length: int, k: int, dtype: torch.dtype, value_type: torch.dtype) -> None:
        self.length, self.k, self.dtype, self.value_type = length, k, dtype, value_type
        self.alpha = k / length
        self.size = padded(k * value_type.itemsize * 8)

    def _values(self, messages: Tensor) -> Tensor:
        return messages.view(self.value_type)[:, : self.k]

    def _clear_padding(self, out: Tensor) -> None:
        out[:, self.k * self.value_type.itemsize : self.size] = 0


class KernelCodec(RandKCodec):
    def encode(self, stack: Tensor, minus: Tensor | None, key: Key, out: Tensor) -> None:
        self._clear_padding(out)
        exact = self.value_type == self.dtype
        values = out.view(self.dtype) if exact else stack.new_empty((len(stack), self.k))
        rows = stack.numpy()
        arguments = (rows, rows[:0] if minus is None else minus.numpy(), draws.seeds_of(key), self.k, values.numpy())
        threads = kernels.threads_for(8 * self.k * len(rows))  # an entry costs about a cache line
        kernels.spread(lambda first, last: _gather(*arguments, first, last), self.k, threads)
        if not exact:
            self._values(out).copy_(values)

    def add(self, messages: Tensor, key: Key, into: Tensor, weights: Tensor | None = None) -> None:
        exact = self.value_type == self.dtype
        values = (messages.view(self.dtype) if exact else self._values(messages).to(self.dtype)).numpy()
        rows, seeds = into.numpy().reshape(-1, self.length), draws.seeds_of(key)
        factors = np.empty(0) if weights is None else weights.numpy()
        threads = kernels.threads_for(8 * self.k)
        # Messages are turned by different offsets, so threads share out one at a time, or they would meet.
        together = len(values) if threads == 1 else 1
        for start in range(0, len(values), together):
            arguments = (values, seeds, self.k, factors, rows, start, start + together)
            kernels.spread(lambda first, last: _scatter(*arguments, first, last), self.k, threads)  # noqa: B023


class TorchCodec(RandKCodec):
    def encode(self, stack: Tensor, minus: Tensor | None, key: Key, out: Tensor) -> None:
        self._clear_padding(out)
        places = self._places(key, stack.device)
        self._values(out).copy_(stack.gather(1, places) - (0 if minus is None else minus.gather(1, places)))

    def add(self, messages: Tensor, key: Key, into: Tensor, weights: Tensor | None = None) -> None:
        sparse.scatter(self._places(key, into.device), self._values(messages).to(self.dtype), into, weights)

    def _places(self, key: Key, device: torch.device) -> Tensor:
        numbers = torch.arange(self.k, device=device)
        width, longer = divmod(self.length, self.k)
        offsets = torch.tensor([seed % self.length for seed in key.seeds()], device=device)[:, None]
        within = (draws.draws(key, numbers) * (width + (numbers < longer))) >> 32
        return (offsets + numbers * width + numbers.clamp(max=longer) + within) % self.length


@kernel
def _draw_places(seed: int, length: int, k: int, first: int, places: np.ndarray) -> None:
    """The places of the entries from number `first` on. The first `length % k` stretches are one longer."""
    width, longer, offset = length // k, length % k, seed % length
    for i in range(len(places)):
        number = first + i
        within = (np.int64(draw(seed, number)) * (width + (number < longer))) >> 32
        place = offset + number * width + min(number, longer) + within
        places[i] = place - length if place >= length else place


@kernel
def _gather(
    stack: np.ndarray, minus: np.ndarray, seeds: np.ndarray, k: int, out: np.ndarray, first: int, last: int
) -> None:
    buffer = np.empty(BATCH, np.uint64)
    for row in range(len(stack)):
        for start in range(first, last, BATCH):
            places, values = buffer[: last - start], out[row, start:]
            _draw_places(seeds[row], stack.shape[1], k, start, places)
            for i, place in enumerate(places):
                values[i] = stack[row, place] - minus[row, place] if len(minus) else stack[row, place]


@kernel
def _scatter(
    values: np.ndarray,
    seeds: np.ndarray,
    k: int,
    weights: np.ndarray,
    into: np.ndarray,
    first_row: int,
    last_row: int,
    first: int,
    last: int,
) -> None:
    buffer = np.empty(BATCH, np.uint64)
    for row in range(first_row, last_row):
        target, weight = into[0 if len(weights) else row], into.dtype.type(weights[row] if len(weights) else 1)
        for start in range(first, last, BATCH):
            places, sent = buffer[: last - start], values[row, start:]
            _draw_places(seeds[row], len(target), k, start, places)
            for i, place in enumerate(places):
                target[place] += weight * sent[i]
