"""Top-K's compiled loops. An empty `minus` stands for zeros.

A `format` is the array (k, low bits, start of the low bits, start of the values, size, is bfloat16).
"""

from typing import Any

import numpy as np
from numpy import int64, uint32, uint64

from thinwire.intrinsics import as_bits, as_float, count_ones, magnitude, reaching, trailing_zeros
from thinwire.kernels import kernel

ONE = np.uint64(1)


@kernel
def choose(
    stack: np.ndarray,
    minus: np.ndarray,
    start: int,
    k: int,
    keys: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    column: int,
) -> None:
    """Copy out each row's k largest to `column` on. `keys` is scratch, as long as the stretch to choose from."""
    for row in range(len(stack)):
        a, b = stack[row, start:], minus[row, start:]
        if minus.size:
            for i in range(len(keys)):
                keys[i] = magnitude(a[i] - b[i])
        else:
            for i in range(len(keys)):
                keys[i] = magnitude(a[i])
        threshold, ties = _cutoff(keys, k)
        where, what = indices[row, column : column + k], values[row, column : column + k]
        collect(stack[row], minus[row], start, start + len(keys), threshold, ties, where, what)


@kernel
def _cutoff(keys: np.ndarray, k: int) -> tuple[int, int]:
    """The k largest keys are those above the first number, and at most the second number of those at it.

    It is a search by counting, which moves nothing. NumPy's partition takes up to ten times as long on Zen 4.
    """
    top = keys[0]
    for i in range(len(keys)):
        top = max(top, keys[i])
    # So many keys reach `low`, and so many are above `high`.
    low, high, reaching_low, above = 0, int(top), len(keys), 0
    stride, probes = 1 << (23 if keys.itemsize == 4 else 52), 0  # a factor of two in magnitude
    while reaching_low > k and low < high:
        step = (high - low) // 2 + 1
        if not low:  # the cutoff is seldom far below the top
            step, stride = max(step, high - stride), 2 * min(stride, 1 << 61)
        elif above and probes % 3:  # every third probe halves the range, whatever the keys are
            step = int((high - low) * ((reaching_low - k) / (reaching_low - above)))
        probe, probes = low + min(max(step, 1), high - low), probes + 1
        count = _count(keys, probe)
        if count >= k:
            low, reaching_low = probe, count
        else:
            high, above = probe - 1, count
    return low, k - above


@kernel
def _count(keys: np.ndarray, least: int) -> int:
    """In the keys' own width, which fills the vector registers."""
    narrow = keys.dtype.type
    bound, total = narrow(least), 0
    for first in range(0, len(keys), 1 << 30):
        piece, count = keys[first : first + (1 << 30)], narrow(0)
        for i in range(len(piece)):
            count = narrow(count + (piece[i] >= bound))
        total += count
    return total


@kernel
def collect(
    a: np.ndarray, b: np.ndarray, start: int, stop: int, threshold: int, ties: int, indices: Any, values: Any
) -> int:
    """Copy out the entries above the threshold and the first `ties` at it, until the buffers are full."""
    count = 0
    for base in range(start, stop, 64):
        least = threshold + (ties == 0)
        mask = reaching(a, b, base, least) if base + 64 <= stop else (ONE << uint64(stop - base)) - ONE
        while mask:
            i = uint64(base) + trailing_zeros(mask)
            mask &= mask - ONE
            value = a[i] - b[i] if b.size else a[i]
            if magnitude(value) <= threshold:
                if magnitude(value) < threshold or ties == 0:
                    continue
                ties -= 1
            indices[uint64(count)], values[uint64(count)] = i, value
            count += 1
            if count == len(indices):
                return count
    return count


@kernel
def relabel(indices: np.ndarray, labels: np.ndarray) -> None:
    for j in range(len(indices)):
        indices[j] = labels[uint64(indices[j])]


@kernel
def pack(indices: np.ndarray, values: np.ndarray, format: np.ndarray, messages: np.ndarray) -> None:
    k, low_bits, low_start, value_start, size, halved = format
    width = uint64(low_bits)
    for row in range(len(messages)):
        message, where, what = messages[row], indices[row], values[row]
        words = message[:size].view(np.uint64)
        for word in range(len(words)):
            words[word] = 0
        # Bits gather in registers: setting each in memory would wait on the store before it.
        high, high_word = uint64(0), uint64(0)
        low, low_word, filled = uint64(0), uint64(low_start // 8), uint64(0)
        for j in range(k):
            index = uint64(where[j])
            bit = (index >> width) + uint64(j)
            high = (high if bit >> uint64(6) == high_word else uint64(0)) | ONE << (bit & uint64(63))
            high_word = bit >> uint64(6)
            words[high_word] = high
            rest = index & ((ONE << width) - ONE)
            low |= rest << filled
            filled += width
            if filled >= uint64(64):
                words[low_word] = low
                low_word += ONE
                filled -= uint64(64)
                low = rest >> (width - filled)
        if filled:
            words[low_word] = low
        if halved:
            halves = message[value_start:size].view(np.uint16)
            for j in range(k):
                single = np.float32(what[j])
                whole = uint32(as_bits(single))
                halves[j] = (whole + 0x7FFF + ((whole >> 16) & 1)) >> 16 if single == single else 0x7FC0
        else:
            exact = message[value_start:size].view(values.dtype)
            for j in range(k):
                exact[j] = what[j]


@kernel
def add(messages: np.ndarray, format: np.ndarray, weights: np.ndarray, into: np.ndarray, start: int, stop: int) -> None:
    """Add the entries in [start, stop): each message to its own row or, with weights, all to row 0.

    Whatever the bytes are, no read or write leaves its array.
    """
    k, low_bits, low_start, value_start, size, halved = format
    width = uint64(low_bits)
    for row in range(len(messages)):
        message = messages[row]
        words = message[:size].view(np.uint64)
        halves, exact = message[value_start:size].view(np.uint16), message[value_start:size].view(into.dtype)
        out, weight = (into[0], weights[row]) if weights.size else (into[row], 1.0)
        j = uint64(0)
        for word in range(low_start // 8):
            mask = words[word]
            after = j + count_ones(mask)
            if after > uint64(k) or (64 * word - int64(j)) << low_bits >= stop:
                break
            if (64 * (word + 1) - int64(after) + 1) << low_bits <= start:
                j = after
                continue
            while mask:
                high = uint64(64 * word) + trailing_zeros(mask) - j
                mask &= mask - ONE
                bit = uint64(8 * low_start) + j * width
                first, shift = bit >> uint64(6), bit & uint64(63)
                # The values follow the low bits, so there is always a next word unless no low bits exist.
                second = min(first + ONE, uint64(len(words) - 1))
                low = words[first] >> shift | words[second] << ONE << (uint64(63) - shift)
                index = high << width | low & ((ONE << width) - ONE)
                if uint64(start) <= index < uint64(stop):
                    value = as_float(uint32(uint32(halves[j]) << 16)) if halved else exact[j]
                    out[index] += weight * value
                j += ONE
