"""`topk:RATIO`: exactly the k entries of largest magnitude.

A message is the Elias-Fano code of the ascending indices, then the values. The code splits each index into
`low_bits` bits, sent as they are, and a high part h: entry number j sets bit h + j of a bitmap. That comes
within a bit of the entropy, at a size that is known in advance, as all-gather needs.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinwire import kernels
from thinwire.compress import bits, sparse, topk_kernels
from thinwire.compress.base import Codec, Compressor, Key, padded, require_variants
from thinwire.compress.topk_levels import LevelsCodec
from thinwire.compress.topk_select import Selector
from thinwire.errors import InputError
from thinwire.kernels import array
from thinwire.layout import Layout
from thinwire.options import SHARE, number_in

WIDTHS = {"1bit": 1, "2bit": 2}
VALUES = ("exact", *WIDTHS)


@dataclass(frozen=True)
class TopK(Compressor):
    ratio: float = 0.1
    values: str = "bfloat16"  # or one of VALUES
    per_tensor: bool = False

    def __post_init__(self) -> None:
        SHARE.check("Top-K's ratio, as in topk:0.1,", self.ratio)

    @classmethod
    def parse(cls, ratio: str = "0.1", *words: str) -> "TopK":
        require_variants("Top-K", words, (*VALUES, "tensor"))
        values, *others = [word for word in VALUES if word in words] or ["bfloat16"]
        if others:
            raise InputError(f"Top-K's values cannot be both {values} and {others[0]}. Drop one.")
        return cls(number_in(ratio), values, "tensor" in words)

    @property
    def sliceable(self) -> bool:
        return not self.per_tensor

    def bind(self, layout: Layout, like: Tensor) -> Codec:
        if not layout.size:
            raise InputError("Top-K cannot keep an entry of an empty tensor. Leave it out.")
        bounds = layout.bounds if self.per_tensor else [0, layout.size]
        segments = [Segment(a, b, sparse.kept(self.ratio, b - a)) for a, b in pairwise(bounds) if a < b]
        path = KernelCodec if kernels.runs_kernels(like) else TorchCodec
        codec = path(segments, like.dtype, torch.bfloat16 if self.values == "bfloat16" else like.dtype)
        if self.values not in WIDTHS:
            return codec
        return LevelsCodec(codec, codec.k, codec.value_start, like.dtype, WIDTHS[self.values], len(segments) == 1)


class Segment(NamedTuple):
    start: int
    stop: int
    k: int


class TopKCodec(Codec):
    """The wire format, which both paths share."""

    def __init__(self, segments: list[Segment], dtype: torch.dtype, value_type: torch.dtype) -> None:
        self.segments, self.dtype, self.value_type = segments, dtype, value_type
        self.length = segments[-1].stop
        self.k = sum(segment.k for segment in segments)
        self.alpha = min(k / (stop - start) for start, stop, k in segments)
        self.low_bits = (self.length // self.k).bit_length() - 1
        self.low_start = padded(self.k + ((self.length - 1) >> self.low_bits))
        self.value_start = self.low_start + padded(self.k * self.low_bits)
        self.size = self.value_start + padded(self.k * value_type.itemsize * 8)


class KernelCodec(TopKCodec):
    def __init__(self, segments: list[Segment], dtype: torch.dtype, value_type: torch.dtype) -> None:
        super().__init__(segments, dtype, value_type)
        self.selector = Selector(segments)
        self.format = np.array(
            [self.k, self.low_bits, self.low_start, self.value_start, self.size, value_type != dtype]
        )

    def encode(self, stack: Tensor, minus: Tensor | None, key: Key, out: Tensor) -> None:
        indices, values = self.selector.select(array(stack), None if minus is None else array(minus))
        topk_kernels.pack(indices, values, self.format, array(out))

    def add(self, messages: Tensor, key: Key, into: Tensor, weights: Tensor | None = None) -> None:
        packed, rows = array(messages), array(into).reshape(-1, self.length)
        factors = _UNWEIGHTED if weights is None else array(weights)
        threads = kernels.threads_for(8 * self.k * len(packed))  # an entry costs about a cache line
        kernels.spread(partial(topk_kernels.add, packed, self.format, factors, rows), self.length, threads)


_UNWEIGHTED = np.empty(0)


class TorchCodec(TopKCodec):
    """The same bytes from torch operations alone. No shape depends on the data, so a GPU never waits."""

    def encode(self, stack: Tensor, minus: Tensor | None, key: Key, out: Tensor) -> None:
        residual = stack if minus is None else stack - minus
        chosen = [
            residual[:, start:stop].abs().topk(k, sorted=False).indices + start for start, stop, k in self.segments
        ]
        indices = torch.cat(chosen, dim=1).sort().values
        bitmap = out.new_zeros((len(out), self.low_start * 8))
        bitmap.scatter_(1, (indices >> self.low_bits) + self._ranks(out), 1)
        out[:, : self.size] = 0
        bits.pack(bitmap, 1, out[:, : self.low_start])
        if self.low_bits:
            bits.pack(indices, self.low_bits, out[:, self.low_start : self.value_start])
        self._values(out).copy_(residual.gather(1, indices))

    def add(self, messages: Tensor, key: Key, into: Tensor, weights: Tensor | None = None) -> None:
        ranks = self._ranks(messages).repeat(len(messages), 1)
        bitmap = bits.unpack(messages[:, : self.low_start], 1, self.low_start * 8, torch.uint8)
        high = torch.searchsorted(bitmap.cumsum(1), ranks, right=True) - ranks
        low = bits.unpack(messages[:, self.low_start : self.value_start], self.low_bits, self.k)
        indices = ((high << self.low_bits) | low).clamp_(0, self.length - 1)  # a damaged message stays in bounds
        sparse.scatter(indices, self._values(messages).to(self.dtype), into, weights)

    def _ranks(self, like: Tensor) -> Tensor:
        return torch.arange(self.k, device=like.device)

    def _values(self, messages: Tensor) -> Tensor:
        return messages[:, self.value_start : self.size].view(self.value_type)[:, : self.k]
