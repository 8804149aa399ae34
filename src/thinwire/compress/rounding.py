"""`qsgd:BITS` and `natural`, which round each entry up or down at random, without bias.

With E‖Q(v) − v‖² ≤ ω‖v‖², Q(v)/(1 + ω) is a contraction with α = 1/(1 + ω). Every method here feeds errors
back and needs that, so decoding scales unless the spec ends in `:unbiased`.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.compress import block_kernels, draws
from thinwire.compress.base import Codec, Compressor, Key, require_variants
from thinwire.compress.block_kernels import BLOCK, TOP_CODE
from thinwire.compress.blocks import INTEGERS, BlockCodec, block_sums
from thinwire.layout import Layout
from thinwire.options import Rule, number_in

BITS = Rule("a whole number from 2 to 8", lambda value: value in range(2, 9))


@dataclass(frozen=True)
class QSGD(Compressor):
    """A sign, and one of s = 2^(bits − 1) − 1 levels of the block's norm, or zero."""

    bits: int = 4
    unbiased: bool = False

    def __post_init__(self) -> None:
        BITS.check("QSGD's bits, as in qsgd:4,", self.bits)

    @classmethod
    def parse(cls, bits: str = "4", *words: str) -> "QSGD":
        return cls(number_in(bits), _unbiased("qsgd", words))

    def bind(self, layout: Layout, like: Tensor) -> Codec:
        levels, block = 2 ** (int(self.bits) - 1) - 1, min(BLOCK, layout.size)
        gain, alpha = _scaling(min(block / levels**2, math.sqrt(block) / levels), self.unbiased)
        return QSGDCodec(layout.size, like, int(self.bits), gain / levels, alpha)


@dataclass(frozen=True)
class Natural(Compressor):
    """A sign, and a power of two: 7 bits that count down from the block's scale, where code 0 is zero."""

    unbiased: bool = False

    @classmethod
    def parse(cls, *words: str) -> "Natural":
        return cls(_unbiased("natural", words))

    def bind(self, layout: Layout, like: Tensor) -> Codec:
        return NaturalCodec(layout.size, like, 8, *_scaling(1 / 8, self.unbiased))


def _unbiased(name: str, words: tuple[str, ...]) -> bool:
    require_variants(name, words, ("unbiased",))
    return bool(words)


def _scaling(omega: float, unbiased: bool) -> tuple[float, float]:
    """The decoder's factor, and α."""
    return (1.0, 1 - omega) if unbiased else (1 / (1 + omega), 1 / (1 + omega))


class QSGDCodec(BlockCodec):
    kind = block_kernels.QSGD

    def quantise(self, blocks: Tensor, key: Key) -> tuple[Tensor, Tensor]:
        levels = 2 ** (self.width - 1) - 1
        norms = block_sums(blocks.double().square()).sqrt().to(self.dtype)
        chances = draws.uniforms(key, self.blocks * BLOCK, blocks.device).view_as(blocks)
        raised = blocks.abs() / norms * levels + chances
        codes = raised.nan_to_num(0).clamp(max=levels).to(torch.uint8)
        return codes + (blocks < 0) * (levels + 1), norms

    def values(self, codes: Tensor, scales: Tensor) -> Tensor:
        levels = 2 ** (self.width - 1) - 1
        magnitudes = (codes & levels) * (scales * self.gain)
        return torch.where(codes > levels, -magnitudes, magnitudes)


class NaturalCodec(BlockCodec):
    kind = block_kernels.NATURAL

    def quantise(self, blocks: Tensor, key: Key) -> tuple[Tensor, Tensor]:
        # Adding random bits to the mantissa carries into the exponent with just the right probability.
        mantissa, integer = self._mantissa(), INTEGERS[self.dtype]
        largest = (torch.iinfo(integer).max >> mantissa) - 1
        noise = draws.draws(key, torch.arange(self.blocks * BLOCK, device=blocks.device)).view_as(blocks) >> 9
        magnitudes = blocks.abs().view(integer).clamp(max=largest << mantissa)
        exponents = (magnitudes + (noise.to(integer) << (mantissa - 23))) >> mantissa
        top = exponents.amax(2, keepdim=True)
        codes = (exponents - top + TOP_CODE).clamp(min=0) * (exponents > 0)
        return codes + (blocks < 0) * (TOP_CODE + 1), (top << mantissa).view(self.dtype)

    def values(self, codes: Tensor, scales: Tensor) -> Tensor:
        mantissa, steps = self._mantissa(), codes & TOP_CODE
        exponents = ((scales.view(INTEGERS[self.dtype]) >> mantissa) - TOP_CODE + steps).clamp(min=0) * (steps > 0)
        magnitudes = (exponents << mantissa).view(self.dtype) * self.gain
        return torch.where(codes > TOP_CODE, -magnitudes, magnitudes)

    def _mantissa(self) -> int:
        return 23 if self.dtype == torch.float32 else 52
