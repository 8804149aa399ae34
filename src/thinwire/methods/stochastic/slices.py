"""Vectors dealt out into slices of one length, and put together again."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinwire.compress.scratch import Scratch

# Large entries lie together, so slices take turns, or each one's Top-K would be far from the whole vector's.
# A turn is about a cache line, and a prime, which a weight matrix's rows are seldom a multiple of.
TURN = 17


class Slices:
    """`count` slices take `TURN` entries each, round after round. A last, shorter round is filled with zeros."""

    def __init__(self, entries: int, count: int) -> None:
        self.count, self.length = count, -(-entries // count)
        self._rounds = entries // (count * TURN)
        self._head = self._rounds * TURN  # of each slice, from whole rounds
        self._scratch = Scratch()

    def cut(self, stack: Tensor, minus: Tensor | None) -> Tensor:
        """The slices of each row of `stack − minus`, row after row. They are valid until `blank` or `cut`."""
        slices = self.blank(stack)
        heads, tails = self._in_rounds(slices)
        head, tail = self._divided(stack)
        if minus is None:
            heads.copy_(head)
        else:
            minus_head, minus_tail = self._divided(minus)
            torch.sub(head, minus_head, out=heads)
            tail = tail - minus_tail
        tails.copy_(pad(tail, (0, tails[0].numel() - tail.shape[1])).view(tails.shape))
        return slices

    def add_joined(self, slices: Tensor, into: Tensor) -> None:
        """Add to each row of `into` the vector that its slices make up."""
        heads, tails = self._in_rounds(slices)
        head, tail = self._divided(into)
        head += heads
        tail += tails.flatten(1)[:, : tail.shape[1]]

    def blank(self, like: Tensor) -> Tensor:
        """Room for the slices of a stack."""
        return self._scratch.room(len(like) * self.count, self.length, like.new_empty)

    def _in_rounds(self, slices: Tensor) -> tuple[Tensor, Tensor]:
        by_vector = slices.unflatten(0, (-1, self.count))
        heads = by_vector[:, :, : self._head].unflatten(2, (self._rounds, TURN))
        return heads.transpose(1, 2), by_vector[:, :, self._head :]

    def _divided(self, stack: Tensor) -> tuple[Tensor, Tensor]:
        whole = self._head * self.count
        return stack[:, :whole].unflatten(1, (self._rounds, self.count, TURN)), stack[:, whole:]
