"""`sign`: one bit for each entry, and the mean magnitude of each block.

One bit cannot say "zero", and EF21 would then walk a weight whose gradient is always zero. So a block that
holds an exact zero is one-sided: its bits mark its positive entries or its negative ones, whichever keeps more,
and its scale is their mean. The scale's last bit says which form a block has.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.compress import block_kernels
from thinwire.compress.base import Codec, Compressor, Key, require_variants
from thinwire.compress.blocks import BLOCK, INTEGERS, BlockCodec, block_sums
from thinwire.layout import Layout


@dataclass(frozen=True)
class Sign(Compressor):
    @classmethod
    def parse(cls, *words: str) -> "Sign":
        require_variants("sign", words)
        return cls()

    def bind(self, layout: Layout, like: Tensor) -> Codec:
        return SignCodec(layout.size, like, width=1, gain=1.0, alpha=1 / max(1, min(BLOCK, layout.size)))


class SignCodec(BlockCodec):
    kind = block_kernels.SIGN

    def quantise(self, blocks: Tensor, key: Key) -> tuple[Tensor, Tensor]:
        counts = (self.length - BLOCK * torch.arange(self.blocks, device=blocks.device)[:, None]).clamp(max=BLOCK)
        above, below = blocks > 0, blocks < 0
        ups, downs = above.sum(2, keepdim=True), below.sum(2, keepdim=True)
        rise, fall = block_sums(blocks.where(above, 0)), block_sums(blocks.where(below, 0))
        high, low = rise / ups.clamp(min=1), fall / downs.clamp(min=1)
        one_sided = ups + downs < counts
        downward = one_sided & (low * fall > high * rise)
        scales = torch.where(one_sided, low.where(downward, high), block_sums(blocks.abs()) / counts).to(self.dtype)
        marked = scales.view(INTEGERS[self.dtype]) & -2 | one_sided
        return below.where(downward, above), marked.view(self.dtype)

    def values(self, codes: Tensor, scales: Tensor) -> Tensor:
        marked = scales.view(INTEGERS[self.dtype])
        scales = (marked & -2).view(self.dtype)
        return torch.where(codes > 0, scales, torch.where(marked & 1 > 0, 0, -scales))
