"""How a file's rows become a model's inputs. What is learnt comes from training rows and is stored as JSON."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from thinwire.data import limits
from thinwire.data.arrays import from_arrays
from thinwire.data.moments import Moments
from thinwire.data.part import IN_MEMORY, Arrays, Part
from thinwire.data.wording import count
from thinwire.errors import InputError

if TYPE_CHECKING:  # files are read while PyTorch still loads
    from torch import Tensor

    from thinwire.data.pool import Pool

KINDS = {"table": "a table", "libsvm": "LIBSVM data", "vectors": "an array of vectors", "images": "images"}


@dataclass
class Features(ABC):
    kind: ClassVar[str]

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""

    @abstractmethod
    def encode(self, part: Any, rows: np.ndarray, notes: list[str]) -> Any:
        """These rows, in this order, as an array or as CSR. `notes` gains what the whole file needed filled in."""

    def encode_densely(self, part: Any, rows: np.ndarray, notes: list[str]) -> np.ndarray:
        X = self.encode(part, rows, notes)
        return X if isinstance(X, np.ndarray) else X.toarray()

    @property
    def known_columns(self) -> Sequence[str]:
        """The columns of the training table."""
        return ()

    def adopt(self, data: Any) -> Part:
        """Data in memory, as if it had come from a file."""
        return from_arrays(IN_MEMORY, np.asarray(data.toarray() if hasattr(data, "toarray") else data), None)

    def prepare(self, batch: Tensor) -> Tensor:
        """A batch of encoded rows as a network's input."""
        return batch.float()

    def matrix(self, X: Any, dtype: type) -> Any:
        """Encoded rows as a linear model's input."""
        return X.astype(dtype, copy=False)

    def name_of(self, feature: int) -> str:
        return f"feature {feature}"

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}

    def admit(self, part: Part, notes: list[str]) -> None:
        """Check that a file that training has not seen is of the same kind."""
        if part.kind != self.kind:
            raise InputError(f"{part.name} holds {KINDS[part.kind]}, but the training data is {KINDS[self.kind]}.")


def features_from_json(stored: dict[str, Any]) -> Features:
    fields = {key: value for key, value in stored.items() if key != "kind"}
    if stored["kind"] == "table":
        from thinwire.data.tables.columns import Columns

        return Columns.from_json(fields)
    return _ARRAY_FEATURES[stored["kind"]](**fields)


def fit_arrays(pool: Pool, training: Sequence[np.ndarray]) -> Features:
    return _ARRAY_FEATURES[pool.parts[0].kind].fit(pool, training)


@dataclass
class Vectors(Features):
    """Used as they are."""

    kind = "vectors"
    width: int

    @classmethod
    def fit(cls, pool: Pool, training: Sequence[np.ndarray]) -> Vectors:
        return cls(_common_shape(pool)[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    def encode(self, part: Arrays, rows: np.ndarray, notes: list[str]) -> np.ndarray:
        return _rows_of_shape(part, rows, self.shape)


@dataclass
class Images(Features):
    """Kept in their own type, often uint8, and normalised by channel one batch at a time."""

    kind = "images"
    size: list[int]
    mean: list[float]
    scale: list[float]
    # Whether pixels were whole numbers, such as 0 to 255.
    whole: bool

    @classmethod
    def fit(cls, pool: Pool, training: Sequence[np.ndarray]) -> Images:
        channels, *size = _common_shape(pool)
        by_part = pool.ask(_channel_moments, training)
        merged = [Moments.merge(part[channel] for part in by_part) for channel in range(channels)]
        whole = all(pool.ask(lambda part: part.X.dtype.kind != "f"))
        return cls(size, [one.mean for one in merged], [one.deviation or 1.0 for one in merged], whole)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.mean), *self.size)

    def encode(self, part: Arrays, rows: np.ndarray, notes: list[str]) -> np.ndarray:
        X = _rows_of_shape(part, rows, self.shape)
        if self.whole and X.dtype.kind == "f" and min(self.mean) > 1 and 0 < part.X.max() <= 1:
            raise InputError(
                f"{part.name} has pixels of at most 1, but the training images had whole numbers with a mean "
                f"of {self.mean[0]:.0f}. Give the pixels on the same scale."
            )
        return X if X.dtype == np.uint8 else X.astype(np.float32, copy=False)

    def prepare(self, batch: Tensor) -> Tensor:
        batch = batch.float()
        return (batch - batch.new_tensor(self.mean)[:, None, None]) / batch.new_tensor(self.scale)[:, None, None]

    def matrix(self, X: np.ndarray, dtype: type) -> np.ndarray:
        pixels: np.ndarray = X.astype(dtype).reshape(len(X), len(self.mean), -1)
        pixels -= np.array(self.mean, dtype)[:, None]
        pixels /= np.array(self.scale, dtype)[:, None]
        return pixels.reshape(len(X), -1)

    def name_of(self, feature: int) -> str:
        return "channel {}, row {}, column {}".format(*np.unravel_index(feature, self.shape))


@dataclass
class Indexed(Features):
    """LIBSVM values as they are, with one base and one width for all files."""

    kind = "libsvm"
    base: int
    width: int

    @classmethod
    def fit(cls, pool: Pool, training: Sequence[np.ndarray]) -> Indexed:
        spans = pool.ask(lambda part: [int(part.X.indices.min(initial=1)), part.X.shape[1]])
        base = min(lowest for lowest, _ in spans)
        return cls(base, max(1, max(stop for _, stop in spans) - base))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    def encode(self, part: Arrays, rows: np.ndarray, notes: list[str]) -> Any:
        indices, stop = part.X.indices, self.base + self.width
        if part.X.shape[1] < stop and indices.min(initial=1) < self.base:
            raise InputError(
                f"{part.name} numbers its features from 0 to {part.X.shape[1] - 1}, and the training data from "
                f"1 to {self.width}, so its columns seem shifted. Write both with the same base."
            )
        if unseen := len(np.unique(indices[(indices < self.base) | (indices >= stop)])):
            notes.append(f"{part.name}: ignored {count(unseen, 'feature')} that the training data lacks.")
        X = part.X[rows]
        X.resize(len(rows), stop)
        return X[:, self.base :] if self.base else X

    def adopt(self, data: Any) -> Part:
        """A matrix's first column is the first feature, whatever the files' base was."""
        from scipy import sparse

        X = sparse.csr_matrix(data if sparse.issparse(data) else np.asarray(data), dtype=np.float64)
        if not np.isfinite(X.data).all():
            raise InputError(f"{IN_MEMORY} holds NaN or infinity. Fill or drop such rows.")
        shape = (X.shape[0], X.shape[1] + self.base)
        return Arrays(IN_MEMORY, self.kind, sparse.csr_matrix((X.data, X.indices + self.base, X.indptr), shape), None)

    def name_of(self, feature: int) -> str:
        return f"feature {feature + self.base}"


_ARRAY_FEATURES: dict[str, Any] = {features.kind: features for features in (Vectors, Images, Indexed)}


def _common_shape(pool: Pool) -> list[int]:
    (first, shape), *others = pool.ask(lambda part: [part.name, list(part.X.shape[1:])])
    for name, theirs in others:
        if theirs != shape:
            raise InputError(f"{name} has rows of shape {tuple(theirs)}, but {first} has {tuple(shape)}.")
    return shape


def _rows_of_shape(part: Arrays, rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if part.X.shape[1:] != shape:
        raise InputError(f"{part.name} has rows of shape {part.X.shape[1:]}, but training had {shape}.")
    limits.require_memory(4 * len(rows) * math.prod(shape), part.name)
    return np.ascontiguousarray(part.X[rows])


def _channel_moments(part: Arrays, rows: np.ndarray) -> list[Moments]:
    blocks = np.array_split(rows, 1 + len(rows) * part.X[0].size // (1 << 18))
    channels = range(part.X.shape[1])
    return [Moments.merge(Moments.of(part.X[block, channel]) for block in blocks) for channel in channels]
