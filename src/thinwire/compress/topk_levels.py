"""`topk:RATIO:1bit` and `:2bit`: Top-K's indices, with a short code in place of each value.

The kept values are taken in groups. Within a group they are classed by sign and, with two bits, by whether they
exceed the mean magnitude, and each class is sent as its mean. Exact zeros join the small class of the weaker sign
and make it zero, so that a weight with no gradient never drifts.
"""

import numpy as np
import torch
from torch import Tensor

from thinwire import kernels
from thinwire.compress import bits
from thinwire.compress.base import Codec, Key, padded
from thinwire.compress.scratch import Scratch
from thinwire.kernels import kernel

GROUP = 128


class LevelsCodec(Codec):
    """Rewrites the messages of `exact`, whose k values in `dtype` begin at the byte `start`."""

    def __init__(self, exact: Codec, k: int, start: int, dtype: torch.dtype, width: int, whole: bool) -> None:
        self.exact, self.k, self.start, self.dtype, self.width = exact, k, start, dtype, width
        self.groups = -(-k // GROUP)
        self.level_start = start + padded(k * width)
        self.size = self.level_start + padded(16 * self.groups << width)
        # With one threshold for the whole vector, no kept value is smaller than a dropped one.
        self.alpha = (min(exact.alpha, 1 / GROUP) if whole else exact.alpha / GROUP) / 2
        self._scratch = Scratch()

    def encode(self, stack: Tensor, minus: Tensor | None, key: Key, out: Tensor) -> None:
        wide, values = self._widened(out)
        self.exact.encode(stack, minus, key, wide)
        out[:, : self.start] = wide[:, : self.start]
        out[:, self.start : self.size] = 0
        if kernels.runs_kernels(stack):
            levels = stack.new_empty((len(out), self.groups << self.width))
            _classify(wide.numpy().view(levels.numpy().dtype), *self._places(), out.numpy(), levels.numpy())
        else:
            codes, levels = _classify_in_torch(values, self.width)
            bits.pack(codes, self.width, out[:, self.start : self.level_start])
        self._levels(out).copy_(levels)

    def add(self, messages: Tensor, key: Key, into: Tensor, weights: Tensor | None = None) -> None:
        wide, values = self._widened(messages)
        wide[:, : self.start] = messages[:, : self.start]
        levels = self._levels(messages).to(self.dtype)
        if kernels.runs_kernels(into):
            _look_up(wide.numpy().view(levels.numpy().dtype), *self._places(), messages.numpy(), levels.numpy())
        else:
            codes = bits.unpack(messages[:, self.start : self.level_start], self.width, self.k)
            groups = torch.arange(self.k, device=into.device) // GROUP
            values.copy_(levels.gather(1, (groups << self.width) + codes))
        self.exact.add(wide, key, into, weights)

    def _places(self) -> tuple[int, int, int]:
        return self.start, self.k, self.width

    def _levels(self, messages: Tensor) -> Tensor:
        return messages[:, self.level_start : self.size].view(torch.bfloat16)[:, : self.groups << self.width]

    def _widened(self, messages: Tensor) -> tuple[Tensor, Tensor]:
        """Room for as many exact messages, and the place of their values."""
        wide = self._scratch.room(len(messages), self.exact.size, messages.new_empty)
        return wide, wide[:, self.start :].view(self.dtype)[:, : self.k]


@kernel
def _classify(wide: np.ndarray, start: int, k: int, width: int, messages: np.ndarray, levels: np.ndarray) -> None:
    sums, counts = np.empty(4), np.empty(4, np.int64)
    for row in range(len(wide)):
        values, codes = wide[row, start // wide.itemsize :][:k], messages[row, start:]
        for first in range(0, k, GROUP):
            group = values[first : first + GROUP]
            net, total, zeros = 0.0, 0.0, 0
            for value in group:
                net += value
                total += abs(value)
                zeros += value == 0
            large = total / len(group) if width == 2 else np.inf
            weaker = np.int64(net > 0)
            sums[:], counts[:] = 0, 0
            for j in range(len(group)):
                value = group[j]
                code = weaker if value == 0 else np.int64(value < 0) + 2 * np.int64(abs(value) > large)
                sums[code] += value
                counts[code] += 1
                bit = np.uint64((first + j) * width)
                codes[bit >> np.uint64(3)] |= np.uint8(code << np.int64(bit & np.uint64(7)))
            for kind in range(1 << width):
                silent = zeros > 0 and kind == weaker
                levels[row, (first // GROUP << width) + kind] = 0 if silent else sums[kind] / max(1, counts[kind])


@kernel
def _look_up(wide: np.ndarray, start: int, k: int, width: int, messages: np.ndarray, levels: np.ndarray) -> None:
    shift, mask = np.uint64(width), np.uint64((1 << width) - 1)
    for row in range(len(wide)):
        values, codes, table = wide[row, start // wide.itemsize :], messages[row, start:], levels[row]
        for entry in range(k):
            j = np.uint64(entry)
            bit = j * shift
            code = np.uint64(codes[bit >> np.uint64(3)]) >> (bit & np.uint64(7)) & mask
            values[j] = table[(j // np.uint64(GROUP) << shift) + code]


def _classify_in_torch(values: Tensor, width: int) -> tuple[Tensor, Tensor]:
    rows, k = values.shape
    groups = torch.nn.functional.pad(values.double(), (0, -k % GROUP)).view(rows, -1, GROUP)
    real = (torch.arange(groups[0].numel(), device=values.device) < k).view(-1, GROUP)
    weaker, zero = (groups.sum(2, keepdim=True) > 0).long(), (groups == 0) & real
    codes = (groups < 0).long()
    if width == 2:
        codes += 2 * (groups.abs() > groups.abs().sum(2, keepdim=True) / real.sum(1, keepdim=True))
    codes = torch.where(zero, weaker, codes)
    levels = []
    for code in range(1 << width):
        members = (codes == code) & real
        mean = groups.where(members, 0).sum(2) / members.sum(2).clamp(min=1)
        levels.append(mean.masked_fill((members & zero).any(2), 0))
    return codes.view(rows, -1)[:, :k], torch.stack(levels, 2).view(rows, -1).to(values.dtype)
