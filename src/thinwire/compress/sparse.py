"""What Top-K and Rand-K share."""

import math

from torch import Tensor


def kept(ratio: float, length: int) -> int:
    # Rounding first keeps 0.29 × 100 from falling to 28.
    return max(1, math.floor(round(ratio * length, 6)))


def scatter(places: Tensor, values: Tensor, into: Tensor, weights: Tensor | None) -> None:
    """`Codec.add` in torch, for decoded messages."""
    if weights is None:
        into.scatter_add_(1, places, values)
        return
    # One message at a time has no repeated place, so the sum's order is the same everywhere.
    for where, what, weight in zip(places, values, weights.tolist(), strict=True):
        into.scatter_add_(0, where, what * weight)
