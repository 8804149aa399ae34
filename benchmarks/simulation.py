"""Many simulated workers: a step's time beside a plain per-worker PyTorch loop, and the memory of 1,000.

python -m benchmarks.simulation speed PATH_TO_A9A
python -m benchmarks.simulation memory METHOD
"""

import argparse
import resource
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from sklearn.datasets import load_digits, load_svmlight_file
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.plain_loop import BATCH, PlainLoop
from benchmarks.timing import race, verdict
from thinwire.problems import Network, Softmax
from thinwire.problems.base import Problem
from thinwire.problems.networks import build
from thinwire.runs.loop import Run
from thinwire.runs.settings import Settings

SPEED_UP, ALLOWANCE = 10, 1e9


def _logistic(scores: Tensor, y: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(scores[:, 0], y)


def cases(a9a: str) -> Iterator[tuple[str, Problem, tuple]]:
    """Each problem for thinwire, and the same as (module, X, y, loss) for the loop."""
    sparse, signs = load_svmlight_file(a9a, dtype=np.float32)
    X, y = torch.from_numpy(sparse.toarray()), torch.from_numpy(signs > 0).long()
    plain = (nn.Linear(X.shape[1], 1), X, y.float(), _logistic)
    yield "a9a, logistic, sparse", Softmax(sparse, y), plain
    yield "a9a, logistic, dense", Softmax(X, y), plain
    module = nn.Sequential(nn.Linear(X.shape[1], 32), nn.ReLU(), nn.Linear(32, 2))
    yield "a9a, 123-32-2", Network(module, X, y), (module, X, y, functional.cross_entropy)
    X, y = digits(copies=4)
    module = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    yield "digits, 64-32-10", Network(module, X, y), (module, X, y, functional.cross_entropy)
    module = build("mlp", (64,), 10)
    yield "digits, 64-256-128-10", Network(module, X, y), (module, X, y, functional.cross_entropy)


def digits(copies: int) -> tuple[Tensor, Tensor]:
    """Repeated, so that every worker has a full batch."""
    X, y = load_digits(return_X_y=True)
    return torch.tensor(X / 16, dtype=torch.float32).repeat(copies, 1), torch.tensor(y).repeat(copies)


def simulation(problem: Problem, method: str, workers: int, steps: int = 10_000, **options: str) -> Run:
    sizes = [len(shard) for shard in np.array_split(np.arange(problem.rows), workers)]
    return Run(problem, sizes, Settings.of(method=method, batch=BATCH, steps=steps, **options))


def speed(a9a: str, workers: int = 100) -> None:
    """The loop computes the all-gather's iterates. The default exchange may be the flat one, which does more."""
    print("problem                parameters  method     loop ms   all-gather: ms, speed-up    default: ms, speed-up")
    for name, problem, plain in cases(a9a):
        for method in ("hes", "ef21-sgdm"):
            runs = {way: simulation(problem, method, workers, exchange=way) for way in ("all-gather", "auto")}
            steps = {way: partial(run.method.step, run.oracle) for way, run in runs.items()}
            # Enough calls that laying out batches, which happens every 64 steps, is paid for.
            calls = 16 if len(problem.x0) < 10_000 else 2
            seconds = race(steps | {"loop": PlainLoop(method, *plain, workers).step}, 5, calls)
            loop = seconds.pop("loop")
            cells = [f"{1e3 * s:8.2f} {loop / s:5.1f}x {verdict(loop / s >= SPEED_UP):<8}" for s in seconds.values()]
            chosen = runs["auto"].method.choices()["exchange"]
            print(f"{name:<21}  {len(problem.x0):10,}  {method:<9}  {1e3 * loop:7.1f}", *cells, chosen, sep="  ")


def memory(method: str, hidden: int, workers: int = 1000) -> None:
    """The whole process's peak, with PyTorch and the data, over a short run with its logging."""
    X, y = digits(copies=18)
    module = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))
    run = simulation(Network(module, X, y), method, workers, steps=3)
    run.finish()
    own = sum(stack.nbytes for stack in run.method.state(run.method.per_worker).values())
    beyond = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - own
    print(
        f"{method}, {workers:,} workers of {len(run.problem.x0):,} parameters: {own / 1e9:.2f} GB of its own "
        f"vectors, and {beyond / 1e9:.2f} GB beyond them: {verdict(beyond <= ALLOWANCE)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("speed").add_argument("a9a")
    sized = commands.add_parser("memory")
    sized.add_argument("method")
    sized.add_argument("--hidden", type=int, default=512)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    speed(arguments.a9a) if arguments.command == "speed" else memory(arguments.method, arguments.hidden)


if __name__ == "__main__":
    main()
