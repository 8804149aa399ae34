"""`thinwire.LocalSteps`: the user's own optimizer on each rank, and a rare, compressed exchange of its moves."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from thinwire.cluster.cluster import Cluster, checksum
from thinwire.cluster.group import DEFAULT_TIMEOUT, join
from thinwire.compress import Compressor
from thinwire.compress import compressor as compressor_named
from thinwire.compress.table import name_of
from thinwire.errors import InputError, PeerError, RunError, unknown
from thinwire.methods import table
from thinwire.methods.base import Setup
from thinwire.optimizer import hooks, state
from thinwire.optimizer.base import DistributedOptimizer
from thinwire.optimizer.weights import FlatWeights
from thinwire.options import NATURAL, POSITIVE

OPTIONS = ("local_steps", "overlap", "outer_lr", "outer_momentum", "error_decay", "exchange")


class LocalSteps(DistributedOptimizer):
    """Wrap an optimizer on every rank, under torchrun or alone, and leave the loop as it is. It needs no DDP.

    `weight` is this rank's share of the data, in any unit. Further keywords are options of the method
    `local-steps`: `local_steps`, `overlap`, `outer_lr`, `outer_momentum`, `error_decay` and `exchange`.

    >>> import torch, thinwire
    >>> model = torch.nn.Linear(3, 1)
    >>> opt = thinwire.LocalSteps(torch.optim.SGD(model.parameters(), lr=0.01))
    >>> for x in torch.randn(400, 16, 3):
    ...     opt.zero_grad()
    ...     (model(x) - 7).square().mean().backward()
    ...     opt.step()
    >>> opt.synchronize()
    >>> round(model.bias.item())
    7
    """

    _name = "local-steps"
    _synchronized: bool  # whether no step has been taken since the start or `synchronize`
    _loaded: Tensor | None  # this rank's weights, from a load until the next step

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        compressor: str | Compressor | None = None,
        *,
        process_group: Any = None,
        weight: float = 1.0,
        seed: int = 0,
        timeout: float = DEFAULT_TIMEOUT,
        **options: Any,
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, DistributedOptimizer):
            raise InputError(
                f"LocalSteps wraps an optimizer that works alone, not {type(optimizer).__name__}. "
                "Write LocalSteps(torch.optim.AdamW(model.parameters()))."
            )
        for name in options.keys() - OPTIONS:
            raise unknown("LocalSteps setting", name, OPTIONS)
        self._entry = table.lookup(self._name)
        # Plain SGD has no state, so the method keeps none for the steps that it leaves to the user's optimizer.
        self._options = self._entry.options(self._name, {**options, "optimizer": "sgd"})
        self._compressor, self._seed = compressor, NATURAL.check("seed", seed)
        super().__init__([{"params": []}], optimizer.defaults)
        self.inner = optimizer
        self._mirror()
        weights = FlatWeights(self._parameters())
        self._ranks = join(weights.x.device, POSITIVE.check("timeout", timeout), process_group)
        self._cluster = Cluster(self._ranks.share(POSITIVE.check("weight", weight)), self._ranks)
        self._build(weights)
        self._start_alike(frozen_too=True)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad(set_to_none)

    def synchronize(self, model: nn.Module | None = None) -> None:
        """Give all ranks the same weights, by one more compressed exchange. Call it on every rank, as training ends.

        With `model`, its running statistics, such as BatchNorm's, are averaged too. Training may go on after it.
        """
        self._require_own_weights()
        if not self._synchronized:
            if not self._agreed:
                self._agree()
            self._meet(last=True)
            self._synchronized, self._agreed, self._consolidated = True, False, None
        self._average(hooks.running_statistics(hooks.layers_with_statistics(model)))

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Within it, the model has the weights on which all ranks last agreed, to evaluate or to save.

        Any rank may use it alone, and it does not change the training.
        """
        weights, method = self._weights, self._method
        weights.read()
        own, models = weights.x.clone(), method.models
        weights.x.copy_(own if self._synchronized else method.latest())
        weights.write()
        if not self._lends_weights():
            method.models = own[None]  # so that `state_dict` still finds this rank's own
        try:
            yield
        finally:
            method.models = models
            weights.x.copy_(own)
            weights.write()

    def state_dict(self) -> dict[str, Any]:
        """This rank's state; or every rank's, on rank 0 straight after `consolidate_state_dict`."""
        self._weights.read()
        own = self._consolidated or state.own_workers(self._method)
        saved = state.save(self._method, self._fingerprint(), own, with_weights=True)
        return self.inner.state_dict() | {
            "thinwire": saved | {"skipped": self.skipped, "synchronized": self._synchronized, "wire": dict(self._wire)}
        }

    def consolidate_state_dict(self) -> None:
        """Call this on every rank, so that rank 0's `state_dict()` alone resumes exactly. It sends dense vectors."""
        self._weights.read()
        self._consolidated = state.all_workers(self._method)
        for worker, inner in enumerate(state.all_ranks(self._cluster, self.inner.state_dict()["state"])):
            if worker:  # rank 0's stands where the wrapped optimizer puts it
                self._consolidated[str(worker)]["inner"] = inner

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A rank whose own state is not in it restarts from the shared weights, with the saver's inner state."""
        self._require_own_weights()
        self._follow_parameters()
        saved = state.checked(state_dict, self._fingerprint())
        inner = {name: value for name, value in state_dict.items() if name != "thinwire"}
        workers = {worker: dict(own) for worker, own in saved["workers"].items()}
        inner["state"] = workers.get(str(self._ranks.rank), {}).pop("inner", inner["state"])
        self.inner.load_state_dict(inner)
        self._mirror()
        parameters = [parameter.detach() for parameter in self._weights.parameters]
        # After `synchronize`, the weights are the model's to save.
        kept = [parameter.clone() for parameter in parameters] if saved["synchronized"] else None
        readable = saved["wire"] == self._wire
        if not state.load(self._method, saved | {"workers": workers if readable else {}}, with_weights=True):
            self._method.restart_workers(keep_messages=readable and saved["shares"] == self._cluster.weights.tolist())
        self._weights.write()
        if kept:
            torch._foreach_copy_(parameters, kept)
        self._loaded = None if kept else self._weights.x.clone()
        self._skips.total, self._synchronized = saved["skipped"], saved["synchronized"]
        self._agreed, self._consolidated = False, None

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        self._require_own_weights()
        losses = []
        if closure is not None:
            with torch.enable_grad():
                losses.append(closure())
        loss = losses[0] if losses else None
        self._follow_parameters()
        if not self._agreed:
            self._agree()
        self._unscale()
        self._synchronized, self._consolidated = False, None
        if not self._gradients_are_finite():
            self._skips.add()
        else:
            self._skips.in_a_row = 0
            # An optimizer such as L-BFGS calls the closure itself, and the first call has just been made.
            again: list[Any] = [] if closure is None else [lambda: losses.pop() if losses else closure()]
            self.inner.step(*again)
        self._method.t += 1
        if self._method.due():
            self._meet()
        return loss

    def _lends_weights(self) -> bool:
        return bool(self._method.models.data_ptr() != self._weights.x.data_ptr())

    def _require_own_weights(self) -> None:
        if self._lends_weights():
            raise InputError("Within shared_weights() you can only evaluate and save. Move this call out of it.")

    def _mirror(self) -> None:
        """So that a scheduler may be built on either optimizer."""
        self.param_groups, self.state = self.inner.param_groups, self.inner.state

    def _build(self, weights: FlatWeights) -> None:
        spec = self._entry.compressor_for(self._name, self._compressor, weights.layout.size)
        self._adopt(weights, {"compressor": name_of(spec), "seed": self._seed, **asdict(self._options)})
        setup = Setup(weights.x.clone(), weights.layout, self._cluster, compressor_named(spec), self._seed)
        self._method = self._entry.build(setup, self._options)
        self._method.models = weights.x[None]
        # What it takes to read a message.
        self._wire = {"compressor": name_of(spec), "seed": self._seed, "size": self._method.channel.codec.size}
        self._wire |= self._method.choices()
        self._farewell = weakref.finalize(self, _finish_sending, self._method)
        self._synchronized, self._agreed = True, False
        self._loaded = None

    def _agree(self) -> None:
        """At the first step, and the first after a load or `synchronize`: when the user may have set the weights."""
        self._until_first_step.close()
        self._ranks.require_same({"the loaded step": self._method.t})
        if self._synchronized:
            self._weights.read()
            self._start_alike()
            self._method.x.copy_(self._weights.x)
        else:
            self._ranks.require_same({"the checksum of the loaded weights": checksum(self._method.x)})
        if self._loaded is not None:  # the model's state may have been loaded since, with another rank's weights
            self._weights.x.copy_(self._loaded)
            self._weights.write()
        self._agreed, self._loaded = True, None

    def _follow_parameters(self) -> None:
        """After a parameter is frozen, thawed or added, the ranks synchronize and start afresh."""
        self._mirror()
        if self._trainable() != self._trained:
            self.synchronize()
            steps = self._method.state(("t", "met"))
            self._farewell()
            self._build(FlatWeights(self._parameters()))
            self._method.restore(steps)

    def _gradients_are_finite(self) -> bool:
        dtype = self._weights.x.dtype
        sums = [gradient.sum(dtype=dtype) for gradient in self._gradients()]
        return not sums or all(map(math.isfinite, torch.stack(sums).tolist()))

    def _meet(self, last: bool = False) -> None:
        apart = self._weights.read()
        finite = self._method.meet(last)
        if last:
            self._method.forget_workers()
        self._weights.write(apart)
        if not finite:
            raise RunError(
                "A rank's weights became inf or NaN, though its gradients were finite. Its last steps were dropped, "
                "so the weights are good, but its optimizer's state may not be. Lower the learning rate."
            )


def _finish_sending(method: Any) -> None:
    """A rank that left with a message on its way would fail a slower one, which may be about to save the model."""
    with suppress(PeerError):
        _ = method.messages
