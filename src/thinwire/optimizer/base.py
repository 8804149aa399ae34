"""What `Optimizer` and `LocalSteps` share: ranks that start alike, and one method over their parameters."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from thinwire.cluster.cluster import Cluster, checksum
from thinwire.cluster.group import Group
from thinwire.cluster.ledger import Ledger
from thinwire.errors import InputError
from thinwire.layout import Layout, flatten
from thinwire.methods.stochastic.skips import Skips
from thinwire.optimizer import hooks
from thinwire.optimizer.weights import FlatWeights


class DistributedOptimizer(torch.optim.Optimizer):
    # A GradScaler must call `step` even after an overflow, or this rank would miss the exchange.
    _step_supports_amp_scaling = True

    _name: str
    _method: Any
    _agreed: bool  # whether the ranks have compared their state since it could last come apart
    _ranks: Group
    _cluster: Cluster
    _model: nn.Module | None = None
    # The ranks that act as one worker, and this one's share of it.
    _host, _share = Group(), 1.0

    def __init__(self, groups: Iterable[Any], defaults: dict[str, Any]) -> None:
        super().__init__(groups, defaults)
        self._skips = Skips()
        self._consolidated: dict[str, Any] | None = None
        self._until_first_step = ExitStack()
        weakref.finalize(self, self._until_first_step.close)

    @property
    def skipped(self) -> int:
        """Steps that this rank left out because of inf or NaN."""
        return self._skips.total

    @property
    def traffic(self) -> Ledger:
        """This rank's share of what training has sent. With `dense_within_host`, its host's."""
        return self._cluster.ledger.share(1, self._cluster.workers)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Move, with any exchange that is due. All ranks must call this equally often. Returns the closure's loss."""
        # PyTorch's wrapper for hooks and the profiler costs a fifth of a small model's step.
        return self._observed_step(closure) if hooks.is_observed(self) else self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        raise InputError("This optimizer is tied to its processes and cannot be copied. Save its state_dict().")

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        raise NotImplementedError

    _observed_step = torch.optim.Optimizer.profile_hook_step(lambda self, closure: self._step(closure))

    def _parameters(self) -> list[Tensor]:
        # A tied tensor may have been listed twice.
        return list({id(p): p for group in self.param_groups for p in group["params"] if p.requires_grad}.values())

    def _gradients(self) -> list[Tensor]:
        return [gradient for p in self._weights.parameters if (gradient := p.grad) is not None]

    def _trainable(self) -> list[bool]:
        return [p.requires_grad for group in self.param_groups for p in group["params"]]

    def _fingerprint(self) -> dict[str, Any]:
        shapes = {f"the shape of parameter {n}": list(shape) for n, shape in enumerate(self._weights.layout.shapes)}
        return {"method": self._name, "the number of parameters": len(shapes), **shapes}

    def _adopt(self, weights: FlatWeights, settings: Mapping[str, Any]) -> None:
        """Train these parameters from now on, if all ranks agree on them and on the settings."""
        self._weights, self._trained = weights, self._trainable()
        self._ranks.require_same({**settings, "dtype": str(weights.x.dtype), **self._fingerprint()})
        if self._ranks.size > 1:
            self._until_first_step.enter_context(hooks.silence_ddp(weights.parameters))

    def _start_alike(self, frozen_too: bool = False) -> None:
        """Ranks that differ in frozen weights or buffers train different models, so at first those count too."""
        if self._ranks.size == 1:
            return
        trained = set(map(id, self._weights.parameters))
        listed = [p for group in self.param_groups for p in group["params"]]
        known = listed if self._model is None else [*self._model.parameters(), *self._model.buffers()]
        others = [tensor.detach() for tensor in known if id(tensor) not in trained]
        tensors = [self._weights.x, *(others if frozen_too else ())]
        self._ranks.require_same({"the frozen tensors' shapes": [list(tensor.shape) for tensor in tensors[1:]]})
        sums = self._ranks.share([checksum(tensor) for tensor in tensors])
        for tensor, theirs in zip(tensors, zip(*sums, strict=True), strict=True):
            if len(set(theirs)) > 1:
                self._cluster.broadcast(tensor)
        self._weights.write()

    def _average(self, buffers: Sequence[Tensor]) -> None:
        """Over the ranks whose statistics are finite: one NaN batch spoils a rank's for good."""
        if not buffers:
            return
        own = pad(flatten(buffers).double(), (0, 1), value=1)
        with self._cluster.logging():
            total = self._cluster.mean(self._host.sum_(own.where(own.isfinite().all(), 0) * self._share)[None])
        if total[-1]:
            torch._foreach_copy_(list(buffers), Layout.of(buffers).views(total[:-1] / total[-1]))

    def _unscale(self) -> None:
        """A GradScaler leaves its scale here, or None if the user has unscaled already."""
        if (scale := getattr(self, "grad_scale", None)) is not None and (gradients := self._gradients()):
            torch._foreach_div_(gradients, scale)
