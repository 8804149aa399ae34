"""`none`: the whole vector, in the model's precision."""

from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.compress.base import Codec, Compressor, Key, padded, require_variants
from thinwire.layout import Layout


@dataclass(frozen=True)
class Identity(Compressor):
    @classmethod
    def parse(cls, *words: str) -> "Identity":
        require_variants("none", words)
        return cls()

    def bind(self, layout: Layout, like: Tensor) -> Codec:
        return IdentityCodec(layout.size, like.dtype)


class IdentityCodec(Codec):
    alpha = 1.0

    def __init__(self, length: int, dtype: torch.dtype) -> None:
        self.length, self.dtype = length, dtype
        self.size = padded(length * dtype.itemsize * 8)

    def encode(self, stack: Tensor, minus: Tensor | None, key: Key, out: Tensor) -> None:
        out[:, self.length * self.dtype.itemsize : self.size] = 0
        torch.sub(stack, 0 if minus is None else minus, out=self._values(out))

    def add(self, messages: Tensor, key: Key, into: Tensor, weights: Tensor | None = None) -> None:
        if weights is None:
            into += self._values(messages)
            return
        # Two exactly rounded operations: a fused multiply-add would differ between processors.
        for row, weight in zip(self._values(messages), weights.tolist(), strict=True):
            into += row * weight

    def _values(self, messages: Tensor) -> Tensor:
        return messages.view(self.dtype)[:, : self.length]
