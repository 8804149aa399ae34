"""Any nn.Module as an objective."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from thinwire.errors import InputError
from thinwire.hessian import unfused
from thinwire.layout import Layout, flatten
from thinwire.options import NON_NEGATIVE
from thinwire.problems import perceptron
from thinwire.problems.base import Batch, Derivatives, Noise
from thinwire.problems.differentiable import Differentiable, columns
from thinwire.problems.parts import part_of, parts_of, rows_of

# Input values in one pass of evaluation: 256 images of 28 × 28, whose activations stay near the cache.
CHUNK_VALUES = 200_000


class Network(Differentiable):
    """The mean of `loss(module(X), y)` plus (l2/2)‖x‖², where x is the parameters that require grad.

    The default loss is cross-entropy for integer y, and half the squared error otherwise. `prepare` turns a batch
    of X into the module's input. The module is copied; `module.load_state_dict(result.tensors)` takes the result.
    """

    default_batch = 32

    def __init__(
        self,
        module: nn.Module,
        X: Any,
        y: Any,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        l2: float = 0.0,
        prepare: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        inputs, targets = columns(X, y)
        self.module, self.prepare, self.l2 = copy.deepcopy(module), prepare, NON_NEGATIVE.check("l2", l2)
        trained = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        if {p.dtype for p in trained.values()} not in ({torch.float32}, {torch.float64}):
            raise InputError("The module needs parameters that require grad, all float32 or all float64.")
        self.names, self.layout = list(trained), Layout.of(trained.values())
        self.homes = self._find_homes()
        self.x0 = flatten(trained.values()).detach()
        self.rows = len(targets)
        if targets.is_floating_point():
            self.criterion, targets = loss or _half_squared_error, targets.to(self.x0.dtype)
        else:
            self.criterion, targets = loss or functional.cross_entropy, targets.long()
            self.labels = targets.cpu().numpy() if targets.ndim == 1 else None
        self.data = (inputs, targets)
        self.chunk = max(16, CHUNK_VALUES // max(1, math.prod(inputs.shape[1:])))

        saved = self.module.state_dict()
        self.buffer_names = [name for name, _ in self.module.named_buffers() if name in saved]
        self.buffer_layout = Layout.of(self._live_buffers())
        self.buffers = self._read_buffers() if self.buffer_names else None
        # Under vmap, convolutions become grouped ones, which are slower than a loop.
        convolves = any(isinstance(layer, nn.modules.conv._ConvNd) for layer in self.module.modules())
        self.batchable = self.buffers is None and not convolves
        self._try_on_two_rows()
        self.layers = self._closed_form()

    def to(self, device: torch.device) -> Self:
        moved = super().to(device)
        if moved.x0.device != self.x0.device:
            moved.module = copy.deepcopy(self.module).to(device)
            moved.homes = moved._find_homes()
            moved.buffers = None if self.buffers is None else self.buffers.to(device)
        return moved

    def differentiate(self, x: Tensor, batch: Batch, direction: Tensor | None, out: Derivatives) -> None:
        counts, (inputs, targets), layers = batch.counts, self.data, self.layers
        if layers is None or not x.is_cpu or len(counts) < perceptron.FEWEST_WORKERS or max(counts) > self.chunk:
            super().differentiate(x, batch, direction, out)
        elif self.prepare is None and isinstance(inputs, Tensor) and inputs.dtype == x.dtype and inputs.is_contiguous():
            perceptron.differentiate(layers, inputs, targets.contiguous(), rows_of(batch), counts, x, direction, out)
        else:
            for part in parts_of(len(counts), max(counts) * int(layers[0, 0]) * x.itemsize):
                inputs, targets = self.fetch(rows_of(part_of(batch, part)))
                point = x if x.ndim == 1 else x[part]
                along = direction if direction is None or direction.ndim == 1 else direction[part]
                answers = Derivatives(
                    out.loss[part], out.gradient[part], None if out.product is None else out.product[part]
                )
                rows = np.arange(len(targets))
                perceptron.differentiate(
                    layers, self._input(inputs), targets, rows, counts[part], point, along, answers
                )

    def outputs(self, tensors: Sequence[Tensor], inputs: Tensor) -> Tensor:
        """As `torch.func.functional_call`, whose search for the parameters outlasts a small network's pass."""
        try:
            for home, name, number, _ in self.homes:
                home[name] = tensors[number]
            return self.module(self._input(inputs))
        finally:
            for home, name, _, parameter in self.homes:
                home[name] = parameter

    def loss(self, tensors: Sequence[Tensor], *rows: Tensor) -> Tensor:
        return self.criterion(self.outputs(tensors, rows[0]), rows[1])

    @contextmanager
    def mode(self, noise: Noise | None, worker: int) -> Iterator[None]:
        if self.module.training != (noise is not None):
            self.module.train(noise is not None)
        own = self.buffers if noise is None or noise.buffers is None else noise.buffers[worker]
        self._write_buffers(own)
        with nullcontext() if self.x0.is_cpu else unfused(self.module):
            yield
        if own is not None and noise is not None and noise.buffers is not None and noise.first_pass:
            own.copy_(self._read_buffers())

    @torch.no_grad()
    def score(self, x: Tensor) -> dict[str, float]:
        tensors, totals = self.layout.views(x), x.new_zeros(2, dtype=torch.float64)
        with self.mode(None, 0):
            for (inputs, targets), share in self.pieces(slice(0, self.rows), self.chunk):
                outputs = self.outputs(tensors, inputs)
                totals[0] += share * self.criterion(outputs, targets).double()
                if self.labels is not None:
                    totals[1] += (outputs.argmax(-1) == targets).sum()
        loss, right = totals.tolist()
        return {"loss": loss} if self.labels is None else {"loss": loss, "accuracy": right / self.rows}

    def tensors(self, x: Tensor) -> dict[str, Tensor]:
        """The module's `state_dict()` at x."""
        self._write_buffers(self.buffers)
        trained = {
            id(self.module.get_parameter(n)): view for n, view in zip(self.names, self.layout.views(x), strict=True)
        }
        return {
            name: trained.get(id(tensor), tensor).detach().clone(memory_format=torch.contiguous_format)
            for name, tensor in self.module.state_dict(keep_vars=True).items()
        }

    def _find_homes(self) -> list[tuple[Any, str, int, Tensor]]:
        """Each place that holds a trained parameter, with its number. A tied one has several."""
        numbers = {id(self.module.get_parameter(name)): number for number, name in enumerate(self.names)}
        return [
            (layer._parameters, name, numbers[id(parameter)], parameter)
            for layer in self.module.modules()
            for name, parameter in layer._parameters.items()
            if parameter is not None and id(parameter) in numbers
        ]

    def _input(self, rows: Tensor) -> Tensor:
        if self.prepare is not None:
            rows = self.prepare(rows)
        return rows.to(self.x0.dtype) if rows.is_floating_point() else rows

    def _closed_form(self) -> np.ndarray | None:
        """The layers of a plain ReLU network under a default loss, which a compiled loop can differentiate."""
        known = functional.cross_entropy if self.labels is not None else _half_squared_error
        if not perceptron.AVAILABLE or self.criterion is not known or len(self.x0) > perceptron.MOST_PARAMETERS:
            return None
        if not self.x0.is_cpu or (self.labels is not None and self.labels.min() < 0):  # −100 means "ignore this row"
            return None
        with torch.random.fork_rng(devices=[]):
            before = torch.get_rng_state()
            row_shape = self._input(self.fetch(slice(0, 2))[0].cpu()).shape[1:]
            draws = not torch.get_rng_state().equal(before)
        return None if draws else perceptron.layers_of(self.module, row_shape)

    def _live_buffers(self) -> list[Tensor]:
        return [self.module.get_buffer(name) for name in self.buffer_names]

    def _read_buffers(self) -> Tensor:
        return flatten(buffer.double() for buffer in self._live_buffers())

    def _write_buffers(self, flat: Tensor | None) -> None:
        if flat is not None:
            for buffer, view in zip(self._live_buffers(), self.buffer_layout.views(flat), strict=True):
                buffer.copy_(view if buffer.is_floating_point() else view.round())

    @torch.no_grad()
    def _try_on_two_rows(self) -> None:
        """So that a model that does not fit its data is refused before any training."""
        self.module.eval()
        inputs, targets = (rows.to(self.x0.device) for rows in self.fetch(slice(0, min(2, self.rows))))
        if self.labels is not None and self.criterion is functional.cross_entropy:
            targets = torch.tensor([self.labels.min(), self.labels.max()])[-len(targets) :].to(targets)
        try:
            self.loss(self.layout.views(self.x0), inputs, targets)
        except (RuntimeError, IndexError, ValueError) as error:
            shapes = f"inputs of shape {tuple(inputs.shape[1:])} and {inputs.dtype}"
            raise InputError(f"The model does not fit these targets and {shapes}: {error}") from error


def _half_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs - targets.reshape(outputs.shape)).square().sum() / (2 * len(outputs))
