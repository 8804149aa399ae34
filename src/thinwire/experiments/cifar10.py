"""Appendix F of Sadiev et al.: error feedback on CIFAR-10, with half of the data dealt out by label."""

import math
from functools import partial
from typing import Any

import torch
from torch.nn.functional import avg_pool2d

from thinwire.experiments.base import Experiment, Methods, Size, Study
from thinwire.experiments.images import images
from thinwire.problems import Network
from thinwire.problems.networks import build
from thinwire.report.parts import Section, Table
from thinwire.report.wording import MISSING, shown, size, with_spread
from thinwire.runs.comparison.results import Contender, Record, Results, spelled
from thinwire.runs.comparison.standings import mean_and_deviation

DATA = "CIFAR-10's binary archive, cifar-10-binary.tar.gz, or npz files of its images and labels"
WORKERS, BATCH, VALIDATION = 10, 64, 0.1
# The smaller forms' epochs, and the side of the squares of pixels that they average.
EPOCHS, POOL = {"reduced": 6, "quick": 4}, {"reduced": 2, "quick": 4}
# The paper's Table 3: test accuracy at the best validation epoch.
PUBLISHED = {"hes": 0.8342, "ef21-nsgdm": 0.8188, "econtrol": 0.7863, "ef21-sgd": 0.7830, "ef21-sgdm": 0.7626}

_AUTHORS_RECIPE = {"lr": 0.1, "p": 0, "schedule": "epoch", "normalise": "tensor"}
PAPER: Methods = {
    "hes": _AUTHORS_RECIPE,
    "ef21-nsgdm": _AUTHORS_RECIPE,
    "econtrol": {"lr": 1.0, "eta": 0.1},
    "ef21-sgd": {"lr": 1.0},
    "ef21-sgdm": {"lr": 0.1},
}


def _tuned(*rates: float, **settings: Any) -> dict[str, Any]:
    """A step size that falls to zero, since hes's falls too and a constant one ends in its own noise."""
    return {"lr": list(rates), "decay": "cosine", **settings}


REDUCED: Methods = {
    "hes": {"start": "dense"},
    "ef21-nsgdm": {"lr": [1.0, 3.0, 10.0]},
    "econtrol": _tuned(0.3, 1.0, 3.0),
    "ef21-sgd": _tuned(0.1, 0.3, 1.0),
    "ef21-sgdm": _tuned(0.3, 1.0, 3.0),
    "ef14": _tuned(0.3, 1.0, 3.0),
    "choco-sgd": _tuned(0.1, 0.3, 1.0),
    # It draws four batches in a step, so this gives it the others' steps and samples.
    "neolithic": _tuned(0.3, 1.0, 3.0, batch=BATCH // 4, epochs=EPOCHS["reduced"] / 4),
    "sync-sgd": _tuned(0.1, 0.3, 1.0, momentum=0.9),
    "async-sgd": _tuned(0.03, 0.1, 0.3),
    "fedavg": _tuned(0.1, 0.3, 1.0),
    "diloco": _tuned(0.001, 0.003, 0.01),
}
# The paper's five methods, at the step sizes that such a search chooses at the quick form's size.
QUICK: Methods = {
    "hes": {"start": "dense"},
    "ef21-nsgdm": {"lr": 3.0},
    "econtrol": {"lr": 1.0, "decay": "cosine"},
    "ef21-sgd": {"lr": 1.0, "decay": "cosine"},
    "ef21-sgdm": {"lr": 3.0, "decay": "cosine"},
}


def design(form: Size, data: tuple[str, ...]) -> Experiment:
    loaded, test = images(data)
    rows = len(loaded.train.y) - round(VALIDATION * len(loaded.train.y))
    settings: dict[str, Any] = {"workers": WORKERS, "batch": BATCH, "split": "label:0.5", "validation": VALIDATION}
    settings["exchange"] = "all-gather"
    if form == "paper":
        methods, how = PAPER, "ResNet-18 for 90 epochs, with Top-10% of each tensor and the paper's step sizes"
        settings |= {
            "epochs": 90,
            "compressor": "topk:0.1:exact:tensor",
            "log_every": math.ceil(rows / WORKERS / BATCH),
        }
    else:
        methods, rest = (REDUCED, "all but hes tuned") if form == "reduced" else (QUICK, "Top-10%")
        how = f"The small CNN on images of 1/{POOL[form]} of the side for {EPOCHS[form]} epochs, with {rest}"
        settings["epochs"] = EPOCHS[form]
        if form == "reduced":
            settings["vary"] = {"compressor": ["topk:0.1", "topk:0.01"]}
    problem = partial(_network, data, form)
    set_up = (
        f"{how}. {rows:,} training and {len(test.y):,} test images; {WORKERS} workers with batches of {BATCH}, "
        "and half of the images dealt out by label."
    )
    study = Study("runs", partial(problem, False), methods, settings | {"test": partial(problem, True)})
    return Experiment(set_up, [study], findings)


def _network(data: tuple[str, ...], form: Size, testing: bool, seed: int) -> Network:
    loaded, test = images(data)
    (X, y), prepare, classes = test if testing else loaded.train, loaded.features.prepare, loaded.target.classes
    if form == "paper":
        return Network(build("resnet18", X.shape[1:], len(classes or ()), seed), X, y, prepare=prepare)
    blocks = torch.from_numpy(X).split(1024)
    pooled = torch.cat([avg_pool2d(prepare(block), POOL[form], ceil_mode=True) for block in blocks])
    return Network(build("cnn", pooled.shape[1:], len(classes or ()), seed), pooled, y)


def findings(results: Results) -> list[Section]:
    points = list(dict.fromkeys(spelled(contender.varied) for contender in results.contenders))
    cells: dict[str, list[str]] = {}
    for contender in results.contenders:
        cells.setdefault(contender.name, []).extend(_cells(contender))
    rows = [[name, shown("accuracy", PUBLISHED.get(name)), *own] for name, own in cells.items()]
    header = [f"{name} {point}".strip() for point in points for name in ("Accuracy", "Tuned", "Bytes")]
    text = [
        "The paper: hes reaches the highest test accuracy, with ef21-nsgdm second. Its figures are for ResNet-18.",
        "Accuracy is on the test set: at the best validation epoch where every epoch is scored in full, as in the "
        "paper's set-up, and otherwise at the end. † marks a winner on the edge of its search.",
    ]
    return [Section("Test accuracy", text, Table(["Method", "Paper", *header], rows))]


def _cells(contender: Contender) -> list[str]:
    sound = [record for record in contender.records if not record.failed]
    accuracy = with_spread("accuracy", *mean_and_deviation([_selected_accuracy(record) for record in sound]))
    failures = len(contender.records) - len(sound)
    return [
        accuracy + (f", {failures} diverged" if failures else ""),
        (spelled(contender.tuned) or MISSING) + " †" * bool(contender.on_edge),
        size(max(record.summary["bytes_wire"] for record in contender.records)),
    ]


def _selected_accuracy(record: Record) -> float:
    by_epoch = len(record.rows) > 2 and record.rows[1]["step"] == record.settings["steps_per_epoch"]
    return max(record.rows if by_epoch else record.rows[-1:], key=lambda row: row["validation_accuracy"])[
        "test_accuracy"
    ]
