"""What a job does in each process: claim the folder, resume, train, and write the results."""

import copy
import os
import shutil
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from thinwire.cluster import torchrun
from thinwire.cluster.group import Group, join
from thinwire.data.request import Request
from thinwire.runs import checkpoint
from thinwire.runs.folder import Folder, replacing, writing
from thinwire.runs.job import Ending, Job, Observer, fresh_folder
from thinwire.runs.keeper import Keeper
from thinwire.runs.loading import Loaded, load
from thinwire.runs.loop import Result, Run
from thinwire.runs.plan import device_of
from thinwire.runs.summary import summarise
from thinwire.runs.warm_up import warm_up


def record(job: Job, observer: Observer) -> Ending:
    device = device_of(job.settings)
    group = join(device, job.settings.timeout)
    leads = group.rank == 0
    launchers = sorted(set(filter(None, group.share(torchrun.launcher()))))
    folder, resume = _agree_on_folder(job, group, launchers)
    loaded = load(job, group)
    task = loaded.task
    held_out = {name: part and part.to(device) for name, part in task.held_out.items()}
    # A copy, since a run moves its problem's buffers and the task may serve again.
    run = Run(copy.copy(task.problem).to(device), task.sizes, job.settings, group, held_out)
    identity = task.fingerprint | run.plan.identity() | run.method.choices()

    with ExitStack() as stack:

        def claim() -> None:
            if leads:
                stack.enter_context(folder.locked())
            if not resume:
                folder.require_free()
            elif leads and folder.holds_a_run():
                folder.require_same_run(identity)

        group.together(claim)
        if job.series and (summary := _summary_if_ended(folder, group)):
            return Ending(folder.path, summary, leads, reused=True)
        folder.path.mkdir(parents=True, exist_ok=True)
        if resume:
            checkpoint.restore(run, folder.checkpoints)
            run.reopen()
        if not run.history and loaded.start and job.settings.tol is None:
            run.history.append(dict(loaded.start))
        if leads:
            folder.begin(identity, run.history, launchers)
        result = _train(job, loaded, run, folder, observer if leads else Observer(), stack)
        return Ending(folder.path, _write(job, loaded, run, folder, result, identity), leads)


def _agree_on_folder(job: Job, group: Group, launchers: list[str]) -> tuple[Folder, bool]:
    """The folder, and whether to resume in it. A restart resumes its own run, and never one that was there before."""
    name = group.share(os.fspath(job.out or _default_folder()))[0]
    folder = Folder(job.out or Path(name))
    resume = any(group.share(group.together(lambda: job.resume or folder.begun_by(launchers))))
    if not resume:
        group.together(folder.require_free)  # before the data, which may take long to read
    return folder, resume


def _default_folder() -> Path:
    launcher = torchrun.launcher()  # whose name leads each restart back to the same folder
    return Path("runs", f"torchrun-{launcher}") if launcher else fresh_folder()


def _summary_if_ended(folder: Folder, group: Group) -> dict[str, Any] | None:
    """Rank 0's, since the others may not see its disk."""
    there = group.rank == 0 and (folder.path / "summary.json").exists()
    return group.share(group.together(lambda: folder.summary() if there else None))[0]


def _train(job: Job, loaded: Loaded, run: Run, folder: Folder, observer: Observer, stack: ExitStack) -> Result:
    """Signals stay caught until `stack` closes, so that Ctrl-C cannot cut the results short."""
    if job.series:
        warm_up(run)
    keeper = Keeper(folder, run)
    stack.enter_context(keeper.catching_signals())
    observer.begin(run, loaded.task.notes)
    stack.callback(observer.end)
    if run.step == 0:
        keeper.save(run)

    def after_step(run: Run) -> None:
        keeper.after_step(run)
        observer.step(run)

    result = run.finish(after_step)
    if run.step:  # or else row 0 holds the traffic of a first step that found no way on
        loaded.start = run.history[0]
    # After diverging, the checkpoint before is of more use. A comparison never goes on with a run that ended.
    if result.status == "interrupted" or not (result.status == "diverged" or job.series):
        keeper.save(run)
    return result


def _write(
    job: Job, loaded: Loaded, run: Run, folder: Folder, result: Result, identity: dict[str, Any]
) -> dict[str, Any]:
    """Return the summary. A run that has ended leaves it in the folder, with its rows and its model."""
    task, from_files = loaded.task, isinstance(job.request, Request)
    asked = asdict(job.request) if from_files else {}
    described = {name: value for name, value in asked.items() if name not in identity} | identity
    summary = summarise(run, described, task.notes)
    if result.status == "interrupted":
        return summary
    if result.status != "diverged" and (inspection := task.inspect(result.tensors)):
        summary["inspection" if from_files else "verdict"] = inspection
    if run.cluster.group.rank == 0:
        folder.write_rows(run.history)
        if result.status != "diverged":
            with writing(folder.model), replacing(folder.model) as path:
                task.save(path, result.tensors)
        folder.write_summary(summary)
        if job.series:
            shutil.rmtree(folder.checkpoints, ignore_errors=True)
    return summary
