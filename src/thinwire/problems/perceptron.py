"""A plain ReLU network, whose derivatives have a closed form that serves many workers in one compiled loop."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from thinwire.problems.base import Derivatives

# The kernel's tiles need AVX-512's registers. Elsewhere vmap batches the workers.
AVAILABLE = torch.backends.cpu.get_cpu_capability() == "AVX512"
# Fewer workers do not repay the compiler, and wider networks are served as well by BLAS.
FEWEST_WORKERS = 16
MOST_PARAMETERS = 1 << 18


class Layer(NamedTuple):
    """Places are offsets into the flat parameters."""

    inputs: int
    outputs: int
    weight: int
    bias: int  # −1 if there is none
    relu: int


def layers_of(module: nn.Module, row_shape: tuple[int, ...]) -> np.ndarray | None:
    """The table of layers, if the module is nothing but trained Linear layers with or without ReLU between them."""
    steps = list(module) if type(module) is nn.Sequential else [module]
    if any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or "forward" in vars(m) for m in module.modules()
    ):
        return None
    if steps and type(steps[0]) is nn.Flatten and (steps[0].start_dim, steps[0].end_dim) == (1, -1):
        steps = steps[1:]
    elif len(row_shape) != 1:
        return None
    layers: list[Layer] = []
    place = 0
    for step in steps:
        if type(step) is nn.ReLU and layers:
            layers[-1] = layers[-1]._replace(relu=1)
        elif type(step) is nn.Linear:
            outputs, inputs = step.weight.shape
            layers.append(Layer(inputs, outputs, place, -1 if step.bias is None else place + inputs * outputs, 0))
            place += outputs * (inputs + (step.bias is not None))
        else:
            return None
    # Tied or frozen tensors leave the vector shorter than this.
    trained = sum(p.numel() for p in module.parameters() if p.requires_grad)
    return np.array(layers) if layers and not layers[-1].relu and place == trained else None


def differentiate(
    layers: np.ndarray,
    inputs: Tensor,
    targets: Tensor,
    rows: np.ndarray,
    counts: Sequence[int],
    x: Tensor,
    direction: Tensor | None,
    out: Derivatives,
) -> None:
    """Fill in `out` for workers that have `counts` of the `rows` each, in order."""
    from thinwire import kernels
    from thinwire.problems import perceptron_kernels

    def flat(tensor: Tensor | None) -> np.ndarray:
        return (x.new_empty(0) if tensor is None else tensor).reshape(-1).numpy()

    labelled = not targets.is_floating_point()
    data = (flat(inputs), targets.numpy() if labelled else rows[:0], flat(None if labelled else targets))
    bounds = np.concatenate([[0], np.cumsum(counts)])
    arguments = (layers, *data, rows, bounds, flat(x), flat(direction), *map(flat, out))
    kernels.spread(
        lambda first, last: perceptron_kernels.differentiate(*arguments, first, last),
        len(counts),
        kernels.threads_for(out.gradient.numel()),
    )
