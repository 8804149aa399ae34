"""The optimizer itself: one worker on each rank, driven by `backward` and `step`."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from thinwire.cluster.cluster import Cluster, checksum
from thinwire.cluster.group import DEFAULT_TIMEOUT, join
from thinwire.cluster.hosts import by_host
from thinwire.compress import Compressor
from thinwire.compress import compressor as compressor_named
from thinwire.compress.table import name_of
from thinwire.errors import InputError
from thinwire.methods import table
from thinwire.methods.base import Setup
from thinwire.optimizer import hooks, state
from thinwire.optimizer.base import DistributedOptimizer
from thinwire.optimizer.oracle import LoopOracle
from thinwire.optimizer.weights import FlatWeights
from thinwire.options import COUNT, NATURAL, POSITIVE


class Optimizer(DistributedOptimizer):
    """Compressed data-parallel training, with no DDP wrapper. Build it on every rank, under torchrun or alone.

    `model` is a module, or parameters or groups of them; `params` gives groups beside a module. `lr` is the
    length of the first step, and without it the step size finds its own scale. `weight` is this rank's share of
    the data, in any unit. Further keywords are the method's options.

    >>> import torch, thinwire
    >>> model = torch.nn.Linear(3, 1)
    >>> opt = thinwire.Optimizer(model, method="hes", compressor="topk:0.5")
    >>> for x in torch.randn(200, 16, 3):
    ...     opt.zero_grad()
    ...     opt.backward((model(x) - 7).square().mean())
    ...     opt.step()
    >>> round(model.bias.item())
    7
    """

    def __init__(
        self,
        model: nn.Module | Iterable[Any],
        method: str = "hes",
        compressor: str | Compressor | None = None,
        *,
        lr: float | None = None,
        weight_decay: float = 0.0,
        params: Iterable[Any] | None = None,
        process_group: Any = None,
        dense_within_host: bool = False,
        weight: float = 1.0,
        seed: int = 0,
        timeout: float = DEFAULT_TIMEOUT,
        steps: int | None = None,
        steps_per_epoch: int | None = None,
        **options: Any,
    ) -> None:
        self._name, self._entry = method, table.lookup(method)
        if {"more-batches", "own-models", "shards"} & set(self._entry.needs) or options.get("initial_batches", 1) != 1:
            raise InputError(
                f"These settings of {method} need more than the one batch and one model that a loop gives. "
                "Use thinwire.minimize, or plain hes."
            )
        if "inner-optimizer" in self._entry.needs:
            raise InputError("In a loop, local steps wrap your own optimizer. Use thinwire.LocalSteps(optimizer).")
        spec = self._entry.compressor_for(method, compressor)
        self._compressor = compressor_named(spec)
        self._model = model if isinstance(model, nn.Module) else None
        groups = list(params if params is not None else model.parameters() if isinstance(model, nn.Module) else model)
        rated = [group["lr"] for group in groups if isinstance(group, dict) and "lr" in group]
        # A group's own lr is a given lr, so that the step size no longer finds its own scale.
        given = {"lr": max(rated) or None} if lr is None and rated else {"lr": lr}
        given = {name: value for name, value in given.items() if value is not None}
        self._options = self._entry.options(method, {**options, **given, "weight_decay": weight_decay})
        lengths = {"steps": steps, "steps_per_epoch": steps_per_epoch}
        self._run = {name: n if n is None else COUNT.check(name, n) for name, n in lengths.items()}
        self._run["seed"] = NATURAL.check("seed", seed)
        self._identity = {"method": method, "compressor": name_of(spec)}
        super().__init__(groups or [{"params": []}], {"lr": lr, "weight_decay": weight_decay})

        self._passes = _Passes()
        self._unfuser = hooks.Unfuser()
        self._workers_restored = True
        self._hooks = ExitStack()
        weakref.finalize(self, self._hooks.close)

        weights = FlatWeights(self._parameters())
        self._ranks = join(weights.x.device, POSITIVE.check("timeout", timeout), process_group)
        shares = self._ranks.share(POSITIVE.check("weight", weight))
        self._ranks.require_same({"dense_within_host": dense_within_host})
        between, members = self._ranks, [[rank] for rank in range(self._ranks.size)]
        if dense_within_host:
            between, members = by_host(self._ranks, timeout)
            self._host = between.within
        sizes = [sum(shares[rank] for rank in ranks) for ranks in members]
        self._cluster, self._share = Cluster(sizes, between), weight / sizes[between.rank]
        self._build(weights, first=True)
        self.defaults["lr"] = float(self._method.descent.rates[0])
        for group in self.param_groups:
            group["lr"] = self.defaults["lr"] if group["lr"] is None else group["lr"]

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        """In place of `loss.backward()`. Several calls before a step add up, Hessian products included."""
        self._follow_parameters()
        passes = self._passes
        passes.ours = passes.inside = True
        try:
            if self._wants_product():
                with torch.enable_grad():
                    self._oracle.backward(loss, self._method.move, retain_graph)
            else:
                loss.backward(retain_graph=retain_graph)
        finally:
            passes.inside = False

    def capturing(self) -> AbstractContextManager[Any]:
        """A context in which `loss.backward()` means `self.backward(loss)`, for code that you cannot change."""
        passes = self._passes
        return hooks.Capture(self.backward, lambda: passes.inside) if "product" in self._entry.needs else nullcontext()

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:  # without PyTorch's wrappers, which cost a tenth of a small model's iteration
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        else:
            super().zero_grad(set_to_none)
        self._oracle.forget()
        self._passes.plain = self._passes.ours = False

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        self._follow_parameters()
        losses = self._run_closure(closure)
        self._unscale()
        apart = self._weights.read()
        if not self._agreed:
            self._agree()
        self._follow_groups()
        try:
            moved = self._method.step(self._oracle).moved
        finally:
            self._oracle.evaluate = None
        self._oracle.forget()
        self._passes.plain = self._passes.ours = False
        self._consolidated = None
        if moved:
            self._weights.write(apart)
            self._statistics.keep()
            self._skips.in_a_row = 0
        else:
            self._statistics.restore()
            self._skips.add()
        self._unfuser.wanted = self._wants_product()
        return losses[0] if losses else None

    def average_buffers(self) -> None:
        """Give all ranks the mean of their running statistics, such as BatchNorm's. Call it on every rank."""
        if self._model is None:
            raise InputError("average_buffers needs the model. Build the optimizer as Optimizer(model, params=groups).")
        self._average(self._statistics.live())

    def state_dict(self) -> dict[str, Any]:
        """This rank's state; or every rank's, on rank 0 straight after `consolidate_state_dict`."""
        self._follow_parameters()
        own = self._consolidated or state.own_workers(self._method)
        saved = state.save(self._method, self._fingerprint(), own, self._weights.is_master)
        return super().state_dict() | {"thinwire": saved | {"skipped": self.skipped}}

    def consolidate_state_dict(self) -> None:
        """Call this on every rank, so that rank 0's `state_dict()` alone resumes exactly. It sends dense vectors."""
        self._consolidated = state.all_workers(self._method)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """If any rank's own state is not in it, all ranks restart their workers from the shared estimate."""
        self._follow_parameters()
        saved = state.checked(state_dict, self._fingerprint())
        super().load_state_dict({name: state_dict[name] for name in ("state", "param_groups")})
        self._workers_restored = state.load(self._method, saved, self._weights.is_master)
        self._skips.total, self._agreed, self._consolidated = saved["skipped"], False, None
        self._unfuser.wanted = self._wants_product()

    def _build(self, weights: FlatWeights, first: bool) -> None:
        self._adopt(weights, self._identity | asdict(self._options) | self._run)
        setup = Setup(weights.x, weights.layout, self._cluster, self._compressor, **self._run)  # type: ignore[arg-type]
        self._method = self._entry.build(setup, self._options)
        self._oracle = LoopOracle(weights, self._host, self._share)
        self._start_alike(frozen_too=first)
        self._statistics = hooks.Statistics(self._model)
        place = {id(p): number for number, p in enumerate(weights.parameters)}
        self._members = [[place[id(p)] for p in group["params"] if id(p) in place] for group in self.param_groups]
        self._rates: list[tuple[float, float]] = []
        self._agreed = False

        self._hooks.close()
        if {"product", "other-point"} & set(self._entry.needs):
            for parameter in weights.parameters:
                self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._passes.note))
        if self._model is not None and "product" in self._entry.needs and not weights.x.is_cpu:
            for handle in self._unfuser.watch(self._model):
                self._hooks.enter_context(handle)

    def _agree(self) -> None:
        """At the first step, and the first after a load: the only moments at which ranks can have come apart."""
        self._until_first_step.close()
        shared = self._method.state(tuple(name for name in self._method.replicated if name != "x"))
        if self._ranks.size > 1:
            sums = {f"the checksum of the optimizer's {name}": checksum(tensor) for name, tensor in shared.items()}
            self._ranks.require_same({"the loaded step": self._method.t} | sums)
            self._start_alike()
        if not all(self._ranks.share(self._workers_restored)) and hasattr(self._method, "forget_workers"):
            self._method.forget_workers()
        self._agreed = self._workers_restored = True

    def _follow_parameters(self) -> None:
        """After a parameter is frozen, thawed or added, the estimates start afresh and the schedule goes on."""
        if self._trainable() == self._trained:
            return
        schedule = self._method.state(tuple(name for name in ("t", "reach") if name in self._method.replicated))
        self._build(FlatWeights(self._parameters()), first=False)
        self._method.restore(schedule)

    def _follow_groups(self) -> None:
        rates = [(float(group["lr"]), group["weight_decay"]) for group in self.param_groups]
        if rates != self._rates:
            descent, self._rates = self._method.descent, rates
            for members, (rate, decay) in zip(self._members, rates, strict=True):
                descent.rates[members], descent.decays[members] = rate, decay

    def _wants_product(self) -> bool:
        return "product" in self._entry.needs and self._method.corrects()

    def _run_closure(self, closure: Callable[[], Any] | None) -> list[Any]:
        """Run it now, or leave that to a method that chooses the point. The list gets each pass's loss."""
        losses: list[Any] = []
        needs, passes = self._entry.needs, self._passes

        def evaluate() -> None:
            with torch.enable_grad(), self.capturing():
                losses.append(closure and closure())

        if "other-point" in needs:
            if closure is None or passes.plain or passes.ours:
                raise InputError(
                    f"{self._name} takes gradients at other points, so every backward pass must be inside a closure: "
                    "call opt.step(closure). Or use the method 'ef21-nsgdm', which needs none."
                )
            self._oracle.evaluate = evaluate
        elif closure is not None:
            evaluate()
        if (
            "product" in needs
            and (passes.plain or not passes.ours)
            and any(p.grad is not None and p.grad.any() for p in self._weights.parameters)
        ):
            raise InputError(
                f"{self._name} needs a Hessian product, which a plain loss.backward() does not give. Call "
                "opt.backward(loss) or opt.step(closure), or use the method 'ef21-nsgdm'."
            )
        return losses


class _Passes:
    """Which kinds of backward pass have come since the last step. Hooks hold this, and not the optimizer."""

    def __init__(self) -> None:
        self.ours = self.plain = self.inside = False

    def note(self, parameter: Tensor) -> None:
        self.plain |= not self.inside
