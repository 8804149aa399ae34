"""The arguments that describe a run, for every command that takes them."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Annotated, Any

from typer import Argument, Option

from thinwire.data.request import Request
from thinwire.errors import InputError
from thinwire.methods.table import METHODS

METHOD_HELP = f"{', '.join(METHODS)}.  [default: newton for linear, else hes]"

Data = Annotated[
    list[str] | None,
    Argument(metavar="[DATA]...", help="Tables, LIBSVM, npz or IDX files, or a folder. Without any: the digits."),
]
Test = Annotated[str | None, Option(metavar="FILE", help="Test data. Without it, a network holds out a tenth.")]
Label = Annotated[str | None, Option(metavar="COLUMN", help="A name or a position.  [default: the last column]")]
Ignore = Annotated[list[str] | None, Option(metavar="COLUMN", help="Leave a column out. Repeatable.")]
TaskKind = Annotated[str | None, Option(metavar="KIND", help="classification or regression.")]
Model = Annotated[
    str | None,
    Option(
        metavar="NAME", help="linear, mlp, cnn, resnet18 or module:factory.  [default: cnn for images, else linear]"
    ),
]
Compressor = Annotated[str | None, Option(metavar="SPEC", help="Such as topk:0.01 or none.  [default: the method's]")]
Workers = Annotated[int | None, Option(metavar="N", help="Shards of the data.  [default: one for each process]")]
Processes = Annotated[int | None, Option(metavar="P", help="Local processes that share the workers.  [default: 1]")]
Split = Annotated[
    str | None, Option(metavar="SPEC", help="iid, contiguous, label:0.5, dirichlet:0.1, column:NAME or files.")
]
Steps = Annotated[int | None, Option(metavar="T", help="The run's length in steps.")]
Epochs = Annotated[float | None, Option(metavar="E", help="Its length in epochs.  [default: 10 for a network]")]
Batch = Annotated[int | None, Option(metavar="B", help="Rows for each worker and step.  [default: 32 for a network]")]
Rate = Annotated[float | None, Option(metavar="X", help="The step size. Without it, hes finds its own.")]
L2 = Annotated[float | None, Option(metavar="X", help="Adds (X/2)|x|^2.  [default: 1/rows for linear, else 0]")]
Set = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any other setting, such as momentum=0.9. Repeatable.")
]
Seed = Annotated[int | None, Option(metavar="S", help="Seeds the split, the weights and the batches.  [default: 0]")]
Device = Annotated[str | None, Option(metavar="D", help="cpu or cuda.  [default: cpu]")]
LocalSteps = Annotated[
    int | None, Option(metavar="H", help="Steps between exchanges. Without --method, it picks local-steps.")
]
CheckpointEvery = Annotated[int | None, Option(metavar="STEPS", help="[default: about once a minute]")]
Jobs = Annotated[int | None, Option(metavar="J", help="Runs at a time.  [default: one for each core, up to 8]")]
Target = Annotated[
    str | None, Option(metavar="MEASURE=X", help="Such as test_accuracy=0.9.  [default: the median method's result]")
]
Bandwidth = Annotated[float, Option(metavar="MBIT/S", help="Of the link on which time is estimated.")]
Latency = Annotated[float, Option(metavar="MS", help="Of that link.")]

# The options that shape a comparison or its report, and not a run.
NOT_SETTINGS = (
    *("methods", "vary", "seeds", "tune", "grid", "jobs", "sets", "out", "resume"),
    *("target", "bandwidth", "latency", "judge", "progress", "only"),
)


def assignments(texts: Iterable[str] | None, read: Callable[[str], Any] | None = None) -> dict[str, Any]:
    """KEY=VALUE pairs as keywords."""
    pairs = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not key or not equals:
            raise InputError(f"Write a setting as KEY=VALUE, such as momentum=0.9, not {text!r}.")
        pairs[key.strip().replace("-", "_")] = (read or value_of)(value)
    return pairs


def lists(texts: Iterable[str] | None) -> dict[str, list[Any]]:
    """KEY=A,B pairs as lists of values."""
    return assignments(texts, lambda text: [value_of(one) for one in text.split(",") if one.strip()])


def method(text: str) -> tuple[str, dict[str, Any]]:
    """NAME,KEY=VALUE,… as a method and its own settings. Values to tune over are written A/B/C."""
    name, *pairs = text.split(",")
    return name.strip(), assignments(
        pairs, lambda one: [*map(value_of, one.split("/"))] if "/" in one else value_of(one)
    )


def target(text: str | None) -> dict[str, float] | None:
    from thinwire.runs.comparison.standings import MEASURES, Target

    if text is None:
        return None
    if "=" not in text:
        raise InputError(f"Write a target as MEASURE=X, such as test_accuracy=0.9, not {text!r}.")
    given = assignments([text])
    Target.given(given, MEASURES)  # refused now, and not after hours of runs
    return given


def refuse_options_in(settings: Mapping[str, Any]) -> None:
    for name in settings:
        if name in NOT_SETTINGS:
            raise InputError(f"{name} is not a setting of a run, so it cannot be given through --set. See --help.")


def value_of(text: str) -> Any:
    """A number, true, false or None where the text spells one, and otherwise the text."""
    text = text.strip()
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            pass
    return json.loads(text.lower()) if text.lower() in ("true", "false", "null") else None if text == "None" else text


def keywords(given: dict[str, Any], sets: Iterable[str] | None) -> dict[str, Any]:
    """The options that were given, with those of `--set`."""
    keywords = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items() if v not in (None, [], ())}
    extra = assignments(sets)
    for name in extra:
        if name in given and (name in keywords or name in ("data", "ignore", "test", "label", "model")):
            raise InputError(f"Give {name} by its own option alone, not through --set.")
    return keywords | extra


def divide(given: dict[str, Any], sets: Iterable[str] | None) -> tuple[Request, dict[str, Any]]:
    """The keywords as a request for data, and the rest."""
    rest = keywords(given, sets)
    return Request(**{entry.name: rest.pop(entry.name) for entry in fields(Request) if entry.name in rest}), rest
