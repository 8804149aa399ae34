"""From a request to this process's shards: who reads what, what is held out, and who gets which rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from thinwire import seeds
from thinwire.cluster.cluster import workers_of
from thinwire.cluster.group import Group
from thinwire.data import ahead, files, formats
from thinwire.data.features import KINDS, Features, fit_arrays
from thinwire.data.files import Source
from thinwire.data.part import Part
from thinwire.data.pool import Pool
from thinwire.data.request import TASKS, Request
from thinwire.data.splits import BY_COLUMN, BY_FILE, parse_split, split_rows
from thinwire.data.target import Target
from thinwire.data.wording import count, joined
from thinwire.errors import InputError, unknown

TEST_SHARE = 0.1
# A linear model's training data with no more places than this is dense, which needs no kernel compiled or loaded.
SMALL = 1 << 18


class Rows(NamedTuple):
    X: Any
    y: np.ndarray


@dataclass
class Dataset:
    # This process's workers' shards, one after another.
    train: Rows
    # The rows of every worker, in all processes.
    sizes: list[int]
    # This process's part of the test and validation rows.
    held_out: dict[str, Rows | None]
    features: Features
    target: Target
    model: str
    split: str
    notes: list[str]
    digests: dict[str, list[str]]


def load(request: Request, workers: int | None, split: str | None, seed: int, group: Group) -> Dataset:
    """Call this in every process."""
    _check(request, split)
    sources, marked = group.together(lambda: files.find(request.data or [files.DIGITS]))
    group.require_same({"the number of data files": len(sources)})
    pool, file_counts = _open(sources, workers, split, group)
    split = split or (BY_FILE if file_counts else "iid")
    kind = pool.parts[0].kind
    model = request.model or ("cnn" if kind == "images" else "linear")
    notes: list[str] = []

    roles = None
    if kind == "table":
        from thinwire.data.tables.roles import Roles

        roles = Roles.choose(pool, request, split)
    elif request.label or request.ignore or split.startswith(BY_COLUMN):
        raise InputError(
            f"--label, --ignore and --split column: name a table's columns, but {sources[0].name} holds "
            f"{KINDS[kind]}. Leave them out."
        )
    target = Target.fit(pool, roles.label if roles else None, request.task)
    labelled = _Labelled(pool, target, notes)
    tests = _tests(request, marked, pool, roles.names if roles else ())

    owners = None
    if file_counts:
        owners = np.repeat(np.repeat(np.arange(len(file_counts)), file_counts), labelled.counts)
    elif roles and roles.site:
        owners = roles.owners(pool, labelled.rows, workers, notes)
    shares = {"test": TEST_SHARE * (model != "linear" and not tests), "validation": request.validation}
    training, held = _hold_out(labelled.total, shares, owners, seed)
    if owners is None:
        classes = None if target.classes is None else labelled.y[training]
        sizes, mine = _mine(training, split_rows(split, len(training), workers or group.size, classes, seed), group)
    else:
        sizes, mine = _mine(training, _by_owner(owners[training]), group)

    if roles:
        features: Features = roles.fit(pool, labelled.by_part(training), target, notes)
    else:
        features = fit_arrays(pool, labelled.by_part(training))
    width = math.prod(features.shape)
    dense_rows = 8 * SMALL // width if model == "linear" and len(training) * width <= SMALL else 0
    train = labelled.take(mine, features, dense_rows, [])
    held_out = {name: labelled.take(labelled.my_share(rows), features, dense_rows, []) for name, rows in held.items()}
    notes += [
        f"Held out {count(len(rows), 'row')}, chosen by the seed, as the {name} set." for name, rows in held.items()
    ]
    if tests:
        tests.each(lambda part: features.admit(part, notes))
        tested = _Labelled(tests, target, notes)
        notes.append(f"Test set: {count(tested.total, 'row')} from {_origin(tests)}.")
        held_out["test"] = tested.take(tested.my_share(np.arange(tested.total)), features, dense_rows, notes)

    shape = "×".join(map(str, features.shape))
    inputs = f"images of {shape}" if kind == "images" else count(width, "feature")
    notes[:0] = [
        f"Training on {count(len(training), 'row')} from {_origin(pool)}: {inputs}.",
        target.describe(),
    ]
    digests = {
        "data": pool.ask(lambda part: part.digest),
        "test": tests.ask(lambda part: part.digest) if tests else [],
    }
    group.require_same({f"the content of the {name} files": value for name, value in digests.items()})
    assert train
    return Dataset(train, sizes, held_out, features, target, model, split, notes, digests)


def _check(request: Request, split: str | None) -> None:
    if request.task not in (None, *TASKS):
        raise unknown("task", request.task, TASKS)
    if not 0 <= request.validation < 1:
        raise InputError(f"The validation share must be at least 0 and below 1, not {request.validation}.")
    if split and split != BY_FILE and not split.startswith(BY_COLUMN):
        parse_split(split)


def _open(sources: list[Source], workers: int | None, split: str | None, group: Group) -> tuple[Pool, list[int]]:
    """The pool, and how many files each worker has if workers keep to their own files."""
    wanted = workers or len(sources)
    by_file = split == BY_FILE or (split is None and wanted == len(sources) >= max(2, group.size))
    if by_file and wanted > len(sources):
        raise InputError(f"--split files needs a file for each of {wanted} workers, but has {len(sources)}.")
    if by_file:
        dealt = [workers_of(worker, wanted, len(sources)) for worker in range(wanted)]
        mine = [sources[at] for worker in workers_of(group.rank, group.size, wanted) for at in dealt[worker]]
    else:
        mine = sources
    pool = Pool(group.together(lambda: [ahead.read(source) for source in mine]), group, spread=by_file)
    facts = pool.ask(lambda part: [part.name, part.kind, part.rows])
    first, kind, _ = facts[0]
    for name, theirs, _ in facts:
        if theirs != kind:
            raise InputError(f"{name} holds {KINDS[theirs]}, but {first} holds {KINDS[kind]}. Give one kind.")
    # Spark and Dask write a file for an empty partition too.
    filled = [source for source, (_, _, rows) in zip(sources, facts, strict=True) if rows]
    if not filled:
        raise InputError(f"{first} has no rows of data.")
    if len(filled) < len(sources):
        return _open(filled, workers, split, group)
    if by_file and not (split or workers or kind in ("table", "libsvm") or wanted == group.size):
        # Arrays come in several files to keep them small, not because they belong to several sites.
        return _open(sources, workers, "iid", group) if group.size > 1 else (pool, [])
    return pool, [len(theirs) for theirs in dealt] if by_file else []


def _tests(request: Request, marked: list[Source], pool: Pool, known: Sequence[str]) -> Pool | None:
    def read() -> list[Part]:
        sources = marked
        if request.test:
            unmarked, sources = files.find([request.test])
            sources = sources or unmarked
        return [formats.read_for_testing(source, known) for source in sources]

    if request.test or marked:
        return Pool(pool.group.together(read), pool.group)
    if all(pool.ask(lambda part: part.test is not None)):
        return Pool([part.test for part in pool.parts], pool.group, pool.spread)
    return None


def _origin(pool: Pool) -> str:
    names = pool.ask(lambda part: part.name)
    return names[0] if len(names) == 1 else f"{len(names):,} files ({joined(names, 3)})"


class _Labelled:
    """The rows that have a label, numbered through all files of all processes."""

    def __init__(self, pool: Pool, target: Target, notes: list[str]) -> None:
        self.pool = pool
        labels, self.rows = zip(*pool.each(target.encode), strict=True)
        self.y = np.concatenate([y[rows] for y, rows in zip(labels, self.rows, strict=True)])
        facts = pool.ask(lambda part, rows: [part.name, part.rows, len(rows), pool.group.rank], self.rows)
        for name, rows, kept, _ in facts:
            if not kept and (rows or len(facts) == 1):
                raise InputError(f"{name} has no row with a label.")
            if kept < rows:
                notes.append(f"{name}: left out {count(rows - kept, 'row')} without a label.")
        self.counts = [kept for _, _, kept, _ in facts]
        self.total = sum(self.counts)
        first = sum(kept for _, _, kept, rank in facts if rank < pool.group.rank)
        self.bounds = first + np.cumsum([0, *map(len, self.rows)])

    def by_part(self, numbers: np.ndarray) -> list[np.ndarray]:
        """For each of this process's parts, its own row numbers of those rows that lie in it."""
        spans = zip(self.rows, self.bounds, self.bounds[1:], strict=False)
        return [rows[numbers[(numbers >= start) & (numbers < stop)] - start] for rows, start, stop in spans]

    def my_share(self, numbers: np.ndarray) -> np.ndarray:
        if self.pool.spread:
            return numbers[(numbers >= self.bounds[0]) & (numbers < self.bounds[-1])]
        return np.array_split(numbers, self.pool.group.size)[self.pool.group.rank]

    def take(self, numbers: np.ndarray, features: Features, dense_rows: int, notes: list[str]) -> Rows | None:
        """Up to `dense_rows` rows come as an array, even if the features are sparse."""
        encode = features.encode_densely if 0 < len(numbers) <= dense_rows else features.encode
        blocks = self.pool.each(lambda part, rows: encode(part, rows, notes), self.by_part(numbers))
        if not len(numbers):
            return None
        X = blocks[0]
        if len(blocks) > 1:
            X, homes = _stacked(blocks), self.bounds.searchsorted(numbers, side="right")
            if (np.diff(homes) < 0).any():
                X = X[homes.argsort(kind="stable").argsort()]
        return Rows(X, self.y[numbers - self.bounds[0]])


def _stacked(blocks: list[Any]) -> Any:
    if isinstance(blocks[0], np.ndarray):
        return np.concatenate(blocks)
    from scipy import sparse

    return sparse.vstack(blocks, format="csr")


def _hold_out(
    total: int, shares: dict[str, float], owners: np.ndarray | None, seed: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The training rows and each held-out set. Every owner keeps a row to train on."""
    if not any(shares.values()):
        return np.arange(total), {}
    order = seeds.generator(seed, "hold out").permutation(total)
    kept = np.zeros(1, int) if owners is None else np.unique(owners[order], return_index=True)[1]
    spare, held, left = np.delete(order, kept), {}, total
    for name, share in shares.items():
        if share and len(spare):
            taken, spare = np.split(spare, [max(1, round(share * left))])
            held[name], left = np.sort(taken), left - len(taken)
    return np.sort(np.concatenate([order[kept], spare])), held


def _mine(training: np.ndarray, places: list[np.ndarray], group: Group) -> tuple[list[int], np.ndarray]:
    """The size of every worker's shard, and the rows of this process's."""
    own = [places[worker] for worker in workers_of(group.rank, group.size, len(places))]
    return list(map(len, places)), training[np.concatenate(own)]


def _by_owner(owners: np.ndarray) -> list[np.ndarray]:
    return np.split(owners.argsort(kind="stable"), np.bincount(owners).cumsum()[:-1])
