"""The command, as whole processes: start-up, compilation, loading, logging, prediction and reports."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from benchmarks.sweep import inputs
from benchmarks.sweep.row import Row
from benchmarks.timing import race
from thinwire.data import formats
from thinwire.data.files import Source
from thinwire.problems.networks import cnn

OURS, SCRIPT = ("-m", "thinwire"), ("-m", "benchmarks.sweep.scripts")
SMALL, LARGE = 800, 600_000
_scratch, _numbers = tempfile.TemporaryDirectory(), count()


def fresh(suffix=""):
    return Path(_scratch.name, f"{next(_numbers)}{suffix}")


def seconds(*arguments, **environment):
    began = time.perf_counter()
    ended = subprocess.run([sys.executable, *map(str, arguments)], env=os.environ | environment, capture_output=True)
    if ended.returncode:
        sys.exit(f"{arguments} failed:\n{ended.stderr.decode()}")
    return time.perf_counter() - began


def best(times, command):
    """The fastest of a few processes: the first may have had to compile, or to read cold files."""
    return min(seconds(*command()) for _ in range(times))


@cache
def table_file(rows):
    inputs.table(rows).to_csv(path := fresh(".csv"), index=False)
    return path


@cache
def libsvm_file():
    dump_svmlight_file(*inputs.documents(20_000, 200_000, 60, 2), str(path := fresh(".svm")))
    return path


@cache
def image_file(rows, side):
    X, y = inputs.images(rows, side)
    np.savez(path := fresh(".npz"), x=X, y=y)
    return path


@cache
def fitted(rows):
    """A run's folder and its seconds, and then the same for the faster pipeline."""
    runs = [(folder := fresh(), seconds(*OURS, "run", table_file(rows), "--out", folder)) for _ in range(2)]
    peers = [
        (saved := fresh(), seconds(*SCRIPT, "fit_table", table_file(rows), saved, solver))
        for solver in ("lbfgs", "newton-cholesky")
    ]
    return *min(runs, key=lambda run: run[1]), *min(peers, key=lambda run: run[1])


def start():
    yield Row("`thinwire --help`", statistics.median(seconds(*OURS, "--help") for _ in range(5)), "", 0.3, "target")


def tables():
    for rows in (SMALL, LARGE):
        _, ours, _, theirs = fitted(rows)
        yield Row(f"`run`, a table of {rows:,} rows", ours, "pandas and a scikit-learn pipeline", theirs)
    yield Row(f"`run`, a table of {SMALL} rows, to its exit", fitted(SMALL)[1], "", 4.0, "target")


def predict():
    for rows in (SMALL, LARGE):
        folder, _, saved, _ = fitted(rows)
        ours = best(1, lambda f=folder, r=rows: (*OURS, "predict", f, table_file(r), "--out", fresh()))
        theirs = seconds(*SCRIPT, "predict_table", saved, table_file(rows), fresh())
        yield Row(f"`predict`, {rows:,} rows", ours, "the pipeline, and Arrow's CSV writer", theirs)


def libsvm():
    ours = best(2, lambda: (*OURS, "run", libsvm_file(), "--out", fresh()))
    theirs = seconds(*SCRIPT, "fit_libsvm", libsvm_file(), fresh())
    yield Row("`run`, LIBSVM, 20,000 × 200,000", ours, "scikit-learn's reader and liblinear", theirs)


def loading():
    files = {
        f"a table of {LARGE:,} rows": (
            table_file(LARGE),
            "pandas with Arrow",
            lambda f: pd.read_csv(f, engine="pyarrow"),
        ),
        "LIBSVM, 20,000 rows": (libsvm_file(), "scikit-learn's reader", load_svmlight_file),
    }
    for what, (path, peer, read) in files.items():
        times = race({"ours": lambda p=path: formats.read(Source(str(p))), "theirs": lambda p=path, r=read: r(p)}, 1)
        yield Row(f"reading {what}", times["ours"], peer, times["theirs"])


def watched(what, path):
    """A default run's seconds and steps, and the row for what it spent on other things than training."""
    whole = seconds(*SCRIPT, "watched_run", spent := fresh(), "run", path, "--out", folder := fresh())
    row = Row(f"logging, evaluation and checkpoints, {what}", float(spent.read_text()), "10% of the run", whole / 10)
    return whole, json.loads((folder / "summary.json").read_text())["steps"], row._replace(kind="target")


def logging():
    yield watched(f"a table of {LARGE:,} rows", table_file(LARGE))[2]


@cache
def network_run(rows, side):
    return min(watched(f"a CNN on {rows:,} images", image_file(rows, side)) for _ in range(2))


def networks():
    seconds(*OURS, "run", image_file(1000, 12), "--steps", 20, "--out", fresh())  # compiles, if nothing has
    for rows, side in ((1000, 12), (5000, 16)):
        ours, steps, overhead = network_run(rows, side)
        # Without the layer that only changes the layout, so that the peer need not import thinwire.
        torch.save(cnn((1, side, side), 10)[1:], network := fresh())
        theirs = min(seconds(*SCRIPT, "fit_images", image_file(rows, side), network, fresh(), steps) for _ in range(2))
        yield Row(
            f"`run`, a CNN on {rows:,} images of {side} × {side}", ours, "the same steps in plain PyTorch", theirs
        )
        yield overhead


def first_run():
    warm = {
        f"a table of {SMALL} rows": (table_file(SMALL), fitted(SMALL)[1]),
        "LIBSVM": (libsvm_file(), best(1, lambda: (*OURS, "run", libsvm_file(), "--out", fresh()))),
        "a CNN": (image_file(1000, 12), network_run(1000, 12)[0]),
    }
    for what, (path, later) in warm.items():
        first = seconds(*OURS, "run", path, "--out", fresh(), NUMBA_CACHE_DIR=str(fresh()))
        yield Row(f"the first `run` after installing, {what}", first, "a later run", later, "floor")


def several():
    path, one = table_file(SMALL), fitted(SMALL)[1]
    two = seconds(*OURS, "run", path, "--processes", 2, "--out", fresh())
    yield Row(f"`run --processes 2`, {SMALL} rows", two, "one process", one, "floor")
    methods = ("--method", "newton", "--method", "lbfgs")
    compared = seconds(*OURS, "compare", path, *methods, "--seeds", 2, "--workers", 4, "--out", fresh())
    yield Row("`compare`, 2 methods × 2 seeds, with its figures", compared, "four times `run`", 4 * one)


def report():
    page = fresh(".html")
    ours = seconds(*OURS, "report", fitted(SMALL)[0], "--out", page)
    figures = len(list(page.with_name(f"{page.stem}-files").glob("*.pdf")))
    theirs = seconds(*SCRIPT, "draw", _scratch.name, figures)
    yield Row(f"`report`, with {figures} PDF figures", ours, "as many bare Matplotlib figures", theirs, "floor")


CASES = [start, tables, predict, libsvm, loading, logging, networks, first_run, several, report]
