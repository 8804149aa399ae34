"""`thinwire run`."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from thinwire.cli import arguments, collector
from thinwire.errors import InputError, RunError
from thinwire.methods.status import ADVICE, FAILURES


def run(
    data: arguments.Data = None,
    test: arguments.Test = None,
    label: arguments.Label = None,
    ignore: arguments.Ignore = None,
    task: arguments.TaskKind = None,
    model: arguments.Model = None,
    method: Annotated[str | None, Option(metavar="NAME", help=arguments.METHOD_HELP)] = None,
    compressor: arguments.Compressor = None,
    workers: arguments.Workers = None,
    processes: arguments.Processes = None,
    split: arguments.Split = None,
    steps: arguments.Steps = None,
    epochs: arguments.Epochs = None,
    batch: arguments.Batch = None,
    lr: arguments.Rate = None,
    l2: arguments.L2 = None,
    local_steps: arguments.LocalSteps = None,
    sets: arguments.Set = None,
    seed: arguments.Seed = None,
    device: arguments.Device = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run's folder.  [default: a new one in runs/]")] = None,
    checkpoint_every: arguments.CheckpointEvery = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint in --out.")] = False,
) -> None:
    """Train a model, and leave it in a folder with its metrics and a report."""
    given = {name: value for name, value in locals().items() if name not in ("sets", "out", "resume")}
    from thinwire.cli.progress import ProgressBar
    from thinwire.runs.folder import Folder
    from thinwire.runs.job import Job, execute
    from thinwire.runs.settings import Settings

    if resume and out is None:
        raise InputError("--resume needs the folder of the run. Add --out DIR.")
    request, keywords = arguments.divide(given, sets)
    settings = Settings.of(**keywords)
    if (settings.processes or 1) == 1:
        from thinwire.data import ahead

        ahead.start(request.data)
        collector.import_uncollected("thinwire.runs.recording")
    ending = execute(Job(request, settings, out, resume), ProgressBar())
    status, steps = ending.summary["status"], ending.summary["steps"]
    if status == "interrupted":
        if ending.wrote:
            again = [*sys.argv[1:], *([] if out else ["--out", str(ending.folder)]), *([] if resume else ["--resume"])]
            print(f"Stopped after step {steps:,}, with a checkpoint. To go on:", file=sys.stderr)
            program = "torchrun [its options, on every host] -m " if "TORCHELASTIC_RUN_ID" in os.environ else ""
            print(f"  {program}thinwire {shlex.join(again)}", file=sys.stderr)
        raise typer.Exit(130)
    if ending.wrote:
        from thinwire.report import write_report

        report = Folder(ending.folder).report
        write_report([ending.folder], report)
        print(_account(ending.summary, report))
    if status in FAILURES:
        raise RunError(f"The run ended as {status} after {steps:,} steps. {ADVICE[status]}")


def _account(summary: dict[str, Any], report: Path) -> str:
    from rich.filesize import decimal

    status = summary["status"]
    lines = {"Status": f"{status} after {summary['steps']:,} steps and {summary['seconds']:.1f} s of training"}
    if status not in ("converged", "finished", *FAILURES):
        lines["Advice"] = ADVICE[status]
    lines["Training loss"] = f"{summary['loss']:.6g}"
    for name in ("validation", "test"):
        if f"{name}_accuracy" in summary:
            lines[f"{name.title()} accuracy"] = f"{summary[f'{name}_accuracy']:.2%}"
        elif f"{name}_loss" in summary:
            lines[f"{name.title()} loss"] = f"{summary[f'{name}_loss']:.6g}"
    sent, dense = summary["bytes_wire"], summary["dense_bytes_wire"]
    lines["On the wire"] = f"{decimal(sent)} in {summary['rounds']:,} rounds" if sent else "nothing, with one worker"
    if sent and summary["settings"]["compressor"] != "none":
        lines["Bytes saved"] = (
            f"{decimal(dense - sent)}: dense training sends {dense / sent:.1f}x as much"
            if sent < dense
            else f"none: a dense all-reduce sends only {decimal(dense)}. Compress harder, or use fewer workers."
        )
    lines["Report"] = str(report)
    return "\n".join(f"{name + ':':<21}{text}" for name, text in lines.items())
