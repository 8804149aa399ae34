"""`thinwire.ddp_hook`: compression with error feedback inside DDP, under the user's own optimizer."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed import GradBucket
from torch.futures import Future
from torch.optim.optimizer import register_optimizer_step_pre_hook

from thinwire.cluster.cluster import Cluster
from thinwire.cluster.group import DEFAULT_TIMEOUT, join
from thinwire.cluster.ledger import Ledger
from thinwire.compress import Compressor
from thinwire.compress import compressor as compressor_named
from thinwire.compress.table import name_of
from thinwire.errors import InputError
from thinwire.layout import Layout
from thinwire.methods.base import Setup
from thinwire.methods.stochastic.base import EXCHANGE
from thinwire.methods.stochastic.channel import Channel
from thinwire.methods.stochastic.exchange import open_channel
from thinwire.methods.stochastic.skips import Skips
from thinwire.options import NATURAL, POSITIVE

VERSION = 1


def ddp_hook(
    compressor: str | Compressor = "topk:0.01",
    *,
    exchange: str = "auto",
    process_group: Any = None,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
) -> tuple["HookState", Callable[..., Future[Tensor]]]:
    """The state and the hook, for `ddp_model.register_comm_hook(*thinwire.ddp_hook())`.

    Each rank sends C(gradient + what it has not yet sent), and the optimizer sees the mean of those messages.
    """
    return HookState(compressor, exchange, process_group, seed, timeout), _hook


class HookState:
    """DDP rebuilds its buckets as it likes, so all of them are awaited and compressed as one vector."""

    def __init__(
        self, compressor: str | Compressor, exchange: str, process_group: Any, seed: int, timeout: float
    ) -> None:
        self._compressor = compressor_named(compressor)
        self._spec = name_of(compressor)
        self._asked_exchange, self._process_group = EXCHANGE.check("exchange", exchange), process_group
        self._seed, self._timeout = NATURAL.check("seed", seed), POSITIVE.check("timeout", timeout)
        self._waiting: list[tuple[GradBucket, Future[Tensor]]] = []
        self._channel: Channel | None = None
        self._loaded: dict[str, Any] | None = None
        self._veto: Any = None
        self._skips = Skips()
        self._step = 0

    @property
    def skipped(self) -> int:
        """Steps that all ranks left out, because one met inf or NaN."""
        return self._skips.total

    @property
    def traffic(self) -> Ledger:
        """This rank's share of what the hook has sent."""
        if self._channel is None:
            return Ledger(**self._loaded["traffic"]) if self._loaded else Ledger()
        return self._channel.cluster.ledger.share(1, self._channel.cluster.workers)

    def state_dict(self) -> dict[str, Any]:
        """This rank's own state. It loads with `weights_only=True`."""
        if self._channel is None:
            return self._loaded or {"version": VERSION}
        group, memory, undelivered = self._channel.cluster.group, self._channel.codec.memory, self._channel.undelivered
        return {
            "version": VERSION,
            "place": [group.rank, group.size],
            "shapes": [list(shape) for shape in self._layout.shapes],
            "step": self._step,
            "skipped": self.skipped,
            "traffic": asdict(self.traffic),
            "oversent": self._oversent.clone(),
            "memory": None if memory is None else memory.clone(),
            "undelivered": None if undelivered is None else undelivered.clone(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A rank that is given another rank's state starts with nothing unsent."""
        if state_dict.get("version") != VERSION:
            raise InputError(f"This is not the state of a ddp_hook in format {VERSION}. Check it, or upgrade thinwire.")
        if "step" in state_dict:
            self._loaded, self._step, self._skips.total = state_dict, state_dict["step"], state_dict["skipped"]
            if self._channel is not None:
                self._take_loaded(self._channel)

    def receive(self, bucket: GradBucket) -> Future[Tensor]:
        device = bucket.buffer().device
        future: Future[Tensor] = Future(devices=None if device.type == "cpu" else [device])
        self._waiting.append((bucket, future))
        if bucket.is_last():
            waiting, self._waiting = self._waiting, []
            self._exchange([bucket for bucket, _ in waiting])
            for ready, promised in waiting:
                promised.set_result(ready.buffer())
        return future

    def _exchange(self, buckets: list[GradBucket]) -> None:
        channel = self._channel or self._begin(buckets)
        gradients = [gradient for bucket in buckets for gradient in bucket.gradients()]
        views = [self._views[id(parameter)] for bucket in buckets for parameter in bucket.parameters()]
        torch._foreach_copy_(views, gradients)
        least, most = self._flat.aminmax()
        channel.peaks.copy_(torch.maximum(-least, most))
        if self._veto is not None:
            self._veto.remove()
        if channel.exchange(self._flat, self._oversent, self._step) is None:
            self._flat.fill_(torch.nan)  # which a GradScaler must see on every rank
            self._veto = register_optimizer_step_pre_hook(self._drop_gradients)
            self._skips.add()
        else:
            self._oversent -= self._flat
            channel.add_own(self._oversent)
            channel.add_mean(self._flat[0].zero_())
            self._skips.in_a_row = 0
            self._step += 1
        torch._foreach_copy_(gradients, views)

    def _drop_gradients(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        """PyTorch's optimizers pass over a parameter without a gradient, so their state stays clean."""
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) in self._views:
                    parameter.grad = None

    def _begin(self, buckets: list[GradBucket]) -> Channel:
        # DDP's first buckets hold the parameters in order, and come last to first.
        self._parameters = [parameter for bucket in reversed(buckets) for parameter in bucket.parameters()]
        self._layout = layout = Layout.of(self._parameters)
        wide = any(parameter.dtype == torch.float64 for parameter in self._parameters)
        self._flat = buckets[0].buffer().new_zeros((1, layout.size), dtype=torch.float64 if wide else torch.float32)
        self._views = dict(zip(map(id, self._parameters), layout.views(self._flat[0]), strict=True))
        # All that was sent minus all gradients: the error with its sign turned, so that the codec subtracts it.
        self._oversent = torch.zeros_like(self._flat)
        group = join(self._flat.device, self._timeout, self._process_group)
        settings = {"compressor": self._spec, "exchange": self._asked_exchange, "seed": self._seed}
        group.require_same(settings | {"the loaded step": self._step})
        cluster = Cluster([1] * group.size, group)
        setup = Setup(self._flat[0], layout, cluster, self._compressor, self._seed)
        self._channel = open_channel(setup, self._asked_exchange)
        self._take_loaded(self._channel)
        return self._channel

    def _take_loaded(self, channel: Channel) -> None:
        saved, self._loaded, group = self._loaded, None, channel.cluster.group
        if saved is None:
            return
        if saved["shapes"] != [list(shape) for shape in self._layout.shapes]:
            raise InputError("The hook's loaded state is that of a model with other parameters. Load its own, or none.")
        channel.cluster.ledger = Ledger(**saved["traffic"]).share(group.size, 1)
        if saved["place"] == [group.rank, group.size]:
            channel.restore_undelivered(saved["undelivered"])
            self._oversent.copy_(saved["oversent"])
        else:
            channel.forget_undelivered()
            self._oversent.zero_()
        if saved["memory"] is not None:
            channel.codec.memory = saved["memory"].to(self._flat.device, copy=True)


def _hook(state: HookState, bucket: GradBucket) -> Future[Tensor]:
    return state.receive(bucket)
