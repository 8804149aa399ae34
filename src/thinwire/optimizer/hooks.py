"""Where the optimizer reaches into PyTorch, so that neither the model nor the loop has to change."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from thinwire.errors import InputError
from thinwire.hessian import unfused


class Capture(TorchFunctionMode):
    """Within it, `loss.backward()` calls `backward(loss, retain_graph)` instead."""

    def __init__(self, backward: Callable[[Tensor, bool], None], is_ours: Callable[[], bool]) -> None:
        super().__init__()
        self.backward, self.is_ours = backward, is_ours

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (function is not Tensor.backward and function is not torch.autograd.backward) or self.is_ours():
            return function(*args, **kwargs)
        outputs = [args[0]] if isinstance(args[0], Tensor) else args[0]
        seeds = kwargs.get("gradient", kwargs.get("grad_tensors"))
        seeds = [seeds] * len(outputs) if seeds is None or isinstance(seeds, Tensor) else seeds
        terms = [y if seed is None else (y * seed.detach()).sum() for y, seed in zip(outputs, seeds, strict=True)]
        if kwargs.get("inputs") is not None:
            raise InputError("A Hessian product cannot follow backward(inputs=...). Drop it, or use the method 'mvr'.")
        return self.backward(sum(terms[1:], terms[0]), bool(kwargs.get("retain_graph")))


def is_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step hook or the profiler wants to see this optimizer's steps."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(
        own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks or torch.autograd._profiler_enabled()
    )


def silence_ddp(parameters: Iterable[Tensor]) -> RemovableHandle:
    """Until the handle is removed, switch off the dense traffic of any DDP wrapper that runs these parameters."""
    ours = set(map(id, parameters))

    def look(module: nn.Module, inputs: Any) -> None:
        if not isinstance(module, DistributedDataParallel):
            return
        synchronised = {id(p) for p in module.parameters() if p.requires_grad}
        if not synchronised & ours:
            return
        if synchronised - ours or module.static_graph:
            raise InputError(
                "The model is wrapped in DistributedDataParallel, whose all-reduce cannot be switched off here: it "
                "has static_graph, or parameters that this optimizer lacks. Remove the wrapper, or use ddp_hook."
            )
        module.require_backward_grad_sync = module.require_forward_param_sync = module.broadcast_buffers = False

    return register_module_forward_pre_hook(look)


class Unfuser:
    """Forward hooks that switch off the GPU's fused kernels while a Hessian product is wanted."""

    def __init__(self) -> None:
        self.wanted = False
        self._depth = 0
        self._context = ExitStack()

    def watch(self, model: nn.Module) -> Iterator[RemovableHandle]:
        # Not the root alone: Lightning's training_step, for one, calls its children directly.
        for module in (model, *_inner_layers(model)):
            yield module.register_forward_pre_hook(self.enter)
            yield module.register_forward_hook(self.leave, always_call=True)

    def enter(self, module: nn.Module, inputs: Any) -> None:
        self._depth += 1
        if self._depth == 1 and self.wanted and torch.is_grad_enabled():
            self._context.enter_context(unfused(module))

    def leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._depth = max(0, self._depth - 1)
        if not self._depth:
            self._context.close()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Unfuser, ()  # a copy of the model is not ours


def _inner_layers(model: nn.Module) -> Iterator[nn.Module]:
    """Every layer that may hold attention or an RNN."""
    for module in model.modules():
        stock_leaf = type(module).__module__.startswith("torch.nn") and not any(module.children())
        if module is not model and (not stock_leaf or isinstance(module, nn.RNNBase)):
            yield module


def layers_with_statistics(model: nn.Module | None) -> list[Any]:
    layers = [] if model is None else model.modules()
    return [layer for layer in layers if getattr(layer, "running_mean", None) is not None]


def running_statistics(layers: Iterable[Any]) -> list[Tensor]:
    return [buffer for layer in layers for buffer in (layer.running_mean, layer.running_var)]


class Statistics:
    """The last good values of a model's running statistics, which one NaN batch would spoil for good."""

    def __init__(self, model: nn.Module | None) -> None:
        self.layers = layers_with_statistics(model)
        self.kept = [buffer.clone() for buffer in self.live()]

    def live(self) -> list[Tensor]:
        return running_statistics(self.layers)

    def keep(self) -> None:
        if self.layers:
            torch._foreach_copy_(self.kept, self.live())

    def restore(self) -> None:
        if self.layers:
            torch._foreach_copy_(self.live(), self.kept)
