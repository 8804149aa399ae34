"""What a run shows while it trains, on standard error."""

import sys
import time
from typing import TYPE_CHECKING

from thinwire.runs.job import Observer

if TYPE_CHECKING:
    from thinwire.runs.loop import Run

REDRAW_SECONDS = 0.1
# A log file gets a line this often, in place of the bar.
LINE_SECONDS = 10.0


class ProgressBar(Observer):
    def begin(self, run: "Run", notes: list[str]) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        plan, cluster = run.plan, run.cluster
        spec = plan.identity()["compressor"]
        method = plan.name if spec == "none" else f"{plan.name} with {spec}"
        sizes = f"parameters: {len(run.method.x):,}, workers: {cluster.workers:,}, processes: {cluster.group.size}"
        resumed = [f"Resuming after step {run.step:,}."] if run.step else []
        print(*notes, f"Training by {method} ({sizes}).", *resumed, sep="\n", file=sys.stderr)

        console = Console(stderr=True)
        columns = (BarColumn(bar_width=16), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        self.live = console.is_terminal
        self.bar = Progress(
            *columns, TimeRemainingColumn(), console=console, auto_refresh=False, transient=True, disable=not self.live
        )
        self.task = self.bar.add_task("", total=plan.steps, completed=run.step)
        if self.live:
            self.bar.start()
        self.shown = time.monotonic()
        self.began: tuple[int, float] | None = None

    def step(self, run: "Run") -> None:
        now = time.monotonic()
        if self.began is None:  # the first row measures all the data, which says nothing of the steps' pace
            self.began, self.shown = (run.step, now), now
        if now - self.shown < (REDRAW_SECONDS if self.live else LINE_SECONDS):
            return
        from rich.filesize import decimal

        self.shown, row = now, run.history[-1]
        accuracy = row.get("test_accuracy", row.get("validation_accuracy"))
        parts = [f"loss {row['loss']:.4g}", f"sent {decimal(run.cluster.ledger.bytes_wire)}"]
        if accuracy is not None:
            parts.insert(1, f"accuracy {accuracy:.1%}")
        if self.live:
            self.bar.update(self.task, completed=run.step, description="  ".join(parts), refresh=True)
            return
        left = (now - self.began[1]) / max(1, run.step - self.began[0]) * (run.plan.steps - run.step)
        print(f"step {run.step:,}/{run.plan.steps:,}", *parts, f"{left:,.0f} s left", sep="  ", file=sys.stderr)

    def end(self) -> None:
        if self.live:
            self.bar.stop()
