"""Exact selection of the largest magnitudes on a CPU, in linear time.

A long vector is swept once for the candidates above a threshold taken from a sample, and the exact choice is
made among those. If the sample misleads, or the vector is short, the choice is made on the whole.
"""

import math
from collections.abc import Sequence

import numpy as np

from thinwire import kernels, seeds
from thinwire.compress import topk_kernels
from thinwire.compress.scratch import Scratch

SHORTEST_SAMPLED = 1 << 15
LARGEST_SAMPLED_SHARE = 0.3
LARGEST_SAMPLE = 1 << 15


class Selector:
    def __init__(self, segments: Sequence[tuple[int, int, int]]) -> None:
        self.segments = segments
        self.k = sum(k for _, _, k in segments)
        self.index_type = np.int32 if segments[-1][1] < 2**31 else np.int64
        self._indices, self._values, self._keys, self._found_at, self._found = (Scratch() for _ in range(5))
        self._samples: dict[int, np.ndarray] = {}

    def select(self, stack: np.ndarray, minus: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The ascending indices and the values of each row of `stack − minus`, valid until the next call."""
        rows = len(stack)
        indices = self._indices.room(rows, self.k, np.empty, self.index_type)
        values = self._values.room(rows, self.k, np.empty, stack.dtype)
        minus = stack[:, :0].copy() if minus is None else minus
        column = 0
        for start, stop, k in self.segments:
            length = stop - start
            if length >= SHORTEST_SAMPLED and k <= LARGEST_SAMPLED_SHARE * length:
                for row in range(rows):
                    line, place = slice(row, row + 1), slice(column, column + k)
                    if not self._by_sample(
                        stack[line], minus[line], start, stop, indices[line, place], values[line, place]
                    ):
                        self._exactly(stack[line], minus[line], start, stop, k, indices[line], values[line], column)
            else:
                self._exactly(stack, minus, start, stop, k, indices, values, column)
            column += k
        return indices, values

    def _exactly(
        self,
        stack: np.ndarray,
        minus: np.ndarray,
        start: int,
        stop: int,
        k: int,
        indices: np.ndarray,
        values: np.ndarray,
        column: int,
    ) -> None:
        """Fill k columns from `column` on."""
        keys = self._keys.room(1, stop - start, np.empty, _KEY_TYPES[stack.itemsize])[0]
        topk_kernels.choose(stack, minus, start, k, keys, indices, values, column)

    def _by_sample(
        self,
        row: np.ndarray,
        minus: np.ndarray,
        start: int,
        stop: int,
        indices: np.ndarray,
        values: np.ndarray,
    ) -> bool:
        length, k = stop - start, indices.shape[1]
        positions = self._sample(length) + start
        sample = np.abs(row[0, positions] - (minus[0, positions] if minus.size else 0))
        expected = len(sample) * k / length
        rank = math.ceil(expected + 4 * math.sqrt(expected) + 3)
        threshold = int(np.partition(sample.view(_KEY_TYPES[row.itemsize]), -rank)[-rank])
        room = math.ceil((rank + 5 * math.sqrt(rank)) * length / len(sample))

        # Every thread has room for all, since large entries often lie together.
        threads = kernels.threads_for(length)
        found_at = self._found_at.room(threads, room, np.empty, self.index_type)
        found = self._found.room(threads, room, np.empty, row.dtype)

        def sweep(part: int, _: int) -> int:
            first, last = start + length * part // threads, start + length * (part + 1) // threads
            return topk_kernels.collect(row[0], minus[0], first, last, threshold, 0, found_at[part], found[part])

        counts = kernels.spread(sweep, threads, threads)
        if (ties := k - sum(counts)) > 0:
            # Enough entries may equal the threshold, as the zeros in an embedding's gradient do.
            return topk_kernels.collect(row[0], minus[0], start, stop, threshold, ties, indices[0], values[0]) == k
        if sum(counts) >= room:
            return False
        total = counts[0]
        for part, count in enumerate(counts[1:], start=1):
            found_at[0, total : total + count] = found_at[part, :count]
            found[0, total : total + count] = found[part, :count]
            total += count
        self._exactly(found[:1], found[:1, :0], 0, total, k, indices, values, 0)
        topk_kernels.relabel(indices[0], found_at[0])
        return True

    def _sample(self, length: int) -> np.ndarray:
        """One random position in each stretch, so that no period in the vector can hide from the sample."""
        if length not in self._samples:
            size = min(LARGEST_SAMPLE, length // 32)
            cuts = np.arange(size + 1) * length // size
            self._samples[length] = seeds.generator(0, "sample").integers(cuts[:-1], cuts[1:])
        return self._samples[length]


# A float's bits without the sign, read as an integer, order magnitudes, with NaN above all.
_KEY_TYPES = {4: np.int32, 8: np.int64}
