"""How γ₀ finds its own scale when no lr is given.

Normalised steps travel only Σγ, about 28 in 1,000 steps, however far the optimum is, and they never come to
rest however near it is. So after each window, γ₀ doubles if the iterate is marching, and halves if it swings
about. A network's training resembles a random walk, which does neither, and so keeps Algorithm 1's γ₀ = 1.

A window is too late for a model that is already trained, which one step of length 1 can ruin. So the first step is
a trial, and is taken back if it lands far up the other side of the valley.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinwire.methods.stochastic.sweeps import square
from thinwire.sketch import sketch

WINDOW = 16
# Compression delays the feedback, which makes swings slow. So they are sought over several windows too.
SPANS = (1, 2, 4)
# A loss with no minimum must not drive the weights to inf.
FARTHEST = 2.0**40
# The first step made the gradient up to 6 times steeper in fresh networks, and 15 to 30 times in trained ones.
OVERSHOT = 10
# So that one freak batch cannot stall a run. A step that is still too long is taken back again.
LARGEST_CUT = 32


class Course(NamedTuple):
    # Between the net moves of two successive spans: 1 when marching, 0 in a random walk, −1/2 when swinging.
    cosines: list[float]
    # The last window's net move over the length of its path.
    straightness: float
    # The workers' own slope along g, over the slope that g claims. It falls when g is out of date.
    agreement: float

    def marches(self) -> bool:
        return self.cosines[0] > 0.9 and self.straightness > 0.95 and self.agreement > 0.8

    def wavers(self) -> bool:
        return min(self.cosines) < 0 or self.straightness < 0.7 or self.agreement < 0.5

    def swings(self) -> bool:
        return min(self.cosines) < -0.4 or self.straightness < 0.125


def agreement(v: Tensor, g: Tensor) -> Tensor:
    """Each worker's part of `Course.agreement`."""
    return (v @ g / (g @ g)).nan_to_num(0, 0, 0)


def overshoot(before: Tensor, v: Tensor, g: Tensor) -> Tensor:
    """How many times steeper each worker's v is than its norm `before` the step along −g, or 0 if it is downhill.

    Near a minimum, that is about how many times too long the step was.
    """
    steeper = v.norm(dim=1) / before.clamp(min=g.norm())
    return steeper.where(v @ g < 0, 0).clamp(max=LARGEST_CUT).nan_to_num(0)


def extended(trail: Tensor | None, x: Tensor) -> Tensor:
    """The latest places of x, a window apart, each in 1/128 of the memory."""
    here = sketch(x, folds=128, shortest=1 << 14)[None]
    return here if trail is None else torch.cat([trail[-2 * SPANS[-1] :], here])


def revised(reach: float, trail: Tensor, path: float, mean_agreement: float) -> float:
    """γ₀ for the next window, after one whose steps had the total length `path`."""
    places = trail.cpu().numpy()
    if len(places) < 3 or not path:
        return reach
    net = math.sqrt(square(places[-1] - places[-2]))
    if not net:  # the steps have shrunk until rounding swallows them, or there is no gradient
        return 2 * reach if reach < 1 else reach
    cosines = [_cosine(*places[-1 - 2 * span :: span]) for span in SPANS if len(places) > 2 * span]
    course = Course(cosines, net / path, mean_agreement)
    # A grown γ₀ has to keep earning its size.
    if course.swings() or (reach > 1 and course.wavers()):
        return reach / 2
    return min(2 * reach, FARTHEST) if course.marches() else reach


def _cosine(first: np.ndarray, middle: np.ndarray, last: np.ndarray) -> float:
    before, after, both = square(middle - first), square(last - middle), square(last - first)
    return (both - before - after) / (2 * math.sqrt(before) * math.sqrt(after)) if before and after else 0.0
