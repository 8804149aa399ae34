"""Every method by name, as its parts. The command's help, the docs and the tests read this table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from inspect import isabstract
from typing import TYPE_CHECKING, Any, Literal

from thinwire.errors import InputError, unknown
from thinwire.options import resolve

if TYPE_CHECKING:
    from thinwire.methods.base import Method, Setup
    from thinwire.options import Options

# What a method asks of its oracle, beyond one gradient at the current point:
# a Hessian product there; gradients elsewhere on the same batch; more batches; the whole shards; gradients
# at the workers' own models alone, with x left behind until it is read; or, in a user's loop, an optimizer to wrap.
Need = Literal["product", "other-point", "more-batches", "shards", "own-models", "inner-optimizer"]


@dataclass(frozen=True)
class Entry:
    summary: str
    home: str  # the class, as module:name
    parts: Mapping[str, Any] = field(default_factory=dict)  # the constructor's keywords
    defaults: Mapping[str, Any] = field(default_factory=dict)  # options that differ from the class's own
    needs: tuple[Need, ...] = ()
    compressor: str | None = None  # the default one; None if the method sends dense vectors only
    fewest: int = 0  # where the default compressor is a Top-K, a small model raises its ratio to keep so many
    steps: int = 1000  # the default length where each step sees whole shards

    def kind(self) -> "type[Method]":
        return resolve(self.home, "method")

    def options(self, name: str, given: Mapping[str, Any]) -> "Options":
        return self.kind().Options.parse({**self.defaults, **given}, name)

    def build(self, setup: "Setup", options: "Options") -> "Method":
        return self.kind()(setup, options, **self.parts)

    def compressor_for(self, name: str, given: Any, parameters: int | None = None) -> Any:
        if self.compressor is None and given not in (None, "none"):
            raise InputError(f"{name} sends dense vectors and takes no compressor. Drop it, or use hes.")
        if given is None and self.compressor and self.fewest and parameters:
            kind, ratio, *words = self.compressor.split(":")
            return ":".join([kind, f"{min(1, max(float(ratio), self.fewest / parameters)):.2g}", *words])
        return given or self.compressor or "none"


_EF21 = "thinwire.methods.stochastic.ef21:EF21"


def _algorithm_1(summary: str, rule: str, p: float, q: float, *needs: Need) -> Entry:
    return Entry(summary, _EF21, {"rule": rule}, {"p": p, "q": q}, needs, "topk:0.1")


def _unnormalised(summary: str, eta: float) -> Entry:
    return Entry(summary, _EF21, {"rule": "plain"}, {"eta": eta, "normalise": "none"}, (), "topk:0.1")


def _baseline(summary: str, home: str, *needs: Need, compressor: str | None = None, **defaults: Any) -> Entry:
    return Entry(summary, f"thinwire.methods.stochastic.{home}", {}, defaults, needs, compressor)


def _newton(summary: str, home: str, steps: int = 100) -> Entry:
    return Entry(summary, f"thinwire.methods.newton.{home}", needs=("shards",), steps=steps)


METHODS: dict[str, Entry] = {
    "hes": _algorithm_1("normalised EF21 with Hessian-corrected momentum", "hessian", 2 / 3, 2 / 3, "product"),
    "hes-exact": _algorithm_1(
        "hes with the Hessian at a random point, on a second batch", "exact", 2 / 3, 2 / 3, "more-batches"
    ),
    "mvr": _algorithm_1("normalised EF21 with a difference of two gradients", "mvr", 2 / 3, 2 / 3, "other-point"),
    "igt": _algorithm_1("normalised EF21 with an extrapolated gradient", "igt", 5 / 7, 4 / 7, "other-point"),
    "ef21-nsgdm": _algorithm_1("normalised EF21 with plain momentum", "plain", 3 / 4, 1 / 2),
    "ef21-sgdm": _unnormalised("EF21 with plain momentum", eta=0.1),
    "ef21-sgd": _unnormalised("EF21 on plain gradients", eta=1.0),
    "econtrol": _baseline("EF21 that also feeds back its error", "econtrol:EControl", compressor="topk:0.1"),
    "ef14": _baseline("SGD with classic error feedback", "ef14:EF14", compressor="topk:0.1"),
    "choco-sgd": _baseline(
        "compressed gossip between neighbours", "choco:ChocoSGD", "own-models", compressor="topk:0.1"
    ),
    "neolithic": _baseline(
        "error feedback both ways, several exchanges a step",
        "neolithic:Neolithic",
        "more-batches",
        compressor="topk:0.1",
    ),
    "sync-sgd": _baseline("dense SGD, with optional momentum", "sync_sgd:SyncSGD"),
    "async-sgd": _baseline("a server applies stale gradients one at a time", "async_sgd:AsyncSGD", "own-models"),
    "fedavg": _baseline("local SGD steps, then the mean move", "local:LocalTraining", "other-point"),
    "diloco": _baseline(
        "local AdamW steps, then a Nesterov step along the mean move",
        "local:LocalTraining",
        "other-point",
        optimizer="adamw",
        outer_lr=0.7,
        outer_momentum=0.9,
    ),
    "local-steps": Entry(
        "local AdamW steps, whose moves travel compressed while the next are taken",
        "thinwire.methods.stochastic.overlapped:OverlappedTraining",
        # Workers do not see what the flat exchange holds back, so they would learn it again and overshoot.
        defaults={"optimizer": "adamw", "local_steps": 4, "outer_lr": 1.4, "exchange": "all-gather"},
        needs=("other-point", "inner-optimizer"),
        # By tensor, since under Adam an embedding's rare rows drift steadily, and would crowd out all else.
        compressor="topk:0.015:1bit:tensor",
        fewest=8192,  # a few packets
    ),
    "newton": _newton("few rounds on any shards; the default for linear models", "newton:Newton", 1000),
    "dingo": _newton("lowers the gradient's norm, convex or not", "dingo:Dingo"),
    "dino": _newton("lowers the loss, convex or not", "dino:Dino"),
    "giant": _newton("the mean of local Newton steps", "giant:Giant"),
    "disco": _newton("damped Newton by distributed CG", "disco:Disco"),
    "inexact-dane": _newton("local SVRG on a corrected objective", "dane:InexactDane"),
    "aide": _newton("accelerated inexact-dane", "dane:Aide"),
    "lbfgs": _newton("L-BFGS on the all-reduced gradient", "lbfgs:LBFGS", 1000),
}


def lookup(name: str) -> Entry:
    """The row of a built-in method, or of a user's own, named as `module:name`."""
    if name in METHODS:
        return METHODS[name]
    if not isinstance(name, str) or ":" not in name:
        raise unknown("method", name, [*METHODS, "module:name"])
    from thinwire.methods.base import Method

    found = resolve(name, "method")
    if isinstance(found, Entry):
        return found
    if not (isinstance(found, type) and issubclass(found, Method)) or isabstract(found):
        raise InputError(f"{name!r} is no method. Name a subclass of thinwire's Method that defines step, or an Entry.")
    needs, compressor = getattr(found, "needs", ()), getattr(found, "default_compressor", None)
    return Entry("a method of your own", name, needs=needs, compressor=compressor)
