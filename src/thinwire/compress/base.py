"""The contract of a compressor: vectors to packed bytes of a size known in advance, and back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinwire import seeds
from thinwire.errors import InputError, unknown
from thinwire.layout import Layout


class Key(NamedTuple):
    """Whose messages these are. All of a compressor's randomness comes from here."""

    seed: int
    workers: Sequence[int]
    step: int

    def seeds(self) -> list[int]:
        return [seeds.derive(self.seed, "compress", worker, self.step) for worker in self.workers]


def padded(bits: int) -> int:
    """The bytes of the whole 64-bit words that hold this many bits."""
    return -(-bits // 64) * 8


def require_variants(name: str, words: Sequence[str], known: Sequence[str] = ()) -> None:
    """Refuse the further words of a spec, unless the compressor of this name knows them."""
    if words and not known:
        raise InputError(f"The compressor {name} takes no arguments, but got {':'.join(words)!r}.")
    for word in words:
        if word not in known:
            raise unknown(f"{name} variant", word, known)


class Codec(ABC):
    """A compressor bound to a layout, a dtype and a device.

    It works on stacks, a row for each worker. Messages are the rows of a contiguous uint8 matrix, of which the
    codec uses the first `size` columns. Any further columns come in eights, and are the caller's.
    """

    # Bytes in one message, a multiple of 8 so that every row is aligned.
    size: int
    # The α of E‖C(v) − v‖² ≤ (1 − α)‖v‖².
    alpha: float
    # Anything that `encode` keeps between messages, with a row for each row of the stack. A new codec has the one
    # row that a worker starts from. It is checkpointed, and put back after a spoiled step. `add` must not use it.
    memory: Tensor | None = None

    def serve(self, workers: int) -> None:
        """Make a new codec ready for stacks of so many rows."""
        if self.memory is not None:
            self.memory = self.memory.repeat(workers, 1)

    @abstractmethod
    def encode(self, stack: Tensor, minus: Tensor | None, key: Key, out: Tensor) -> None:
        """Pack each row of `stack − minus` into that row of `out`."""

    @abstractmethod
    def add(self, messages: Tensor, key: Key, into: Tensor, weights: Tensor | None = None) -> None:
        """Add each decoded message to its row of `into`; or, with weights, all of them in order to one vector."""


class Compressor(ABC):
    @property
    def sliceable(self) -> bool:
        """Whether it suits any selection of a vector's entries, as the flat exchange needs, or whole tensors alone."""
        return True

    @abstractmethod
    def bind(self, layout: Layout, like: Tensor) -> Codec:
        """The codec for vectors of this layout, in the dtype and on the device of `like`."""

    def encode(
        self, vector: Tensor, *, layout: Layout | None = None, seed: int = 0, worker: int = 0, step: int = 0
    ) -> Tensor:
        """One tensor's message, as uint8."""
        row = _computable(vector).reshape(1, -1).contiguous()
        codec = self.bind(layout or Layout.of([vector]), row)
        message = row.new_empty((1, codec.size), dtype=torch.uint8)
        codec.encode(row, None, Key(seed, [worker], step), message)
        return message[0]

    def decode(
        self,
        message: Tensor,
        like: Tensor,
        *,
        layout: Layout | None = None,
        seed: int = 0,
        worker: int = 0,
        step: int = 0,
    ) -> Tensor:
        """What a receiver makes of the message, in the shape and dtype of `like`."""
        row = _computable(like.new_empty(0))
        # NumPy asks for huge pages, which are several times cheaper to touch for the first time.
        shape = (1, like.numel())
        row = torch.from_numpy(np.zeros(shape, row.numpy().dtype)) if row.is_cpu else row.new_zeros(shape)
        codec = self.bind(layout or Layout.of([like]), row)
        if message.dtype != torch.uint8 or message.shape != (codec.size,):
            raise InputError(
                f"A message for this tensor is {codec.size} values of uint8, not {tuple(message.shape)} of "
                f"{message.dtype}. Decode with the compressor, shape and dtype that encoded it."
            )
        aligned = message.is_contiguous() and not (message.data_ptr() | int(message.storage_offset())) % 8
        codec.add(message.to(like.device, copy=not aligned)[None], Key(seed, [worker], step), row)
        return row.view(like.shape).to(like.dtype)


def _computable(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        raise InputError(f"Only floating-point tensors can be compressed, not {tensor.dtype}. Call .float().")
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
