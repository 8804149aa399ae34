"""Arrays in NumPy's files or in memory, and the digits."""

import io
import math
import re
import tokenize
import warnings
import zipfile
from importlib.util import find_spec
from pathlib import Path
from typing import IO

import numpy as np

from thinwire.data import files, limits
from thinwire.data.part import Arrays
from thinwire.data.wording import listing
from thinwire.errors import InputError

_INPUTS = ("x", "images", "image", "data", "features", "inputs")
_LABELS = ("y", "labels", "label", "target", "targets")
_MOST_CHANNELS = 4


def from_arrays(name: str, X: np.ndarray, y: np.ndarray | None) -> Arrays:
    """Check the arrays, and put images' channels first."""
    if X.dtype.kind not in "buif" or not 2 <= X.ndim <= 4 or 0 in X.shape:
        raise InputError(
            f"{name} holds inputs of type {X.dtype} and shape {X.shape}. They must be numbers, as "
            "[rows, features], [rows, height, width] or images with channels, and not empty."
        )
    if math.prod(X.shape[1:]) > limits.FEATURES:
        raise InputError(f"{name} has rows of shape {X.shape[1:]}, past the limit of {limits.FEATURES:,}.")
    _require_finite(name, "inputs", X)
    X = X.astype(X.dtype.newbyteorder("="), copy=False)
    if X.ndim == 3:
        X = X[:, None]
    elif X.ndim == 4 and X.shape[3] <= _MOST_CHANNELS and X.shape[3] < X.shape[2]:
        X = X.transpose(0, 3, 1, 2)
    return Arrays(name, "images" if X.ndim == 4 else "vectors", X, None if y is None else _labels(name, y, X))


def _labels(name: str, y: np.ndarray, X: np.ndarray) -> np.ndarray:
    if y.dtype.kind in "buif" and y.ndim == 2 and y.shape[1] > 1:
        is_one_hot = ((y == 1).sum(axis=1) == 1).all() and np.count_nonzero(y) == len(y)
        y = y.argmax(axis=1) if is_one_hot else y
    if y.dtype.kind not in "buifSU" or y.shape not in ((len(X),), (len(X), 1)):
        raise InputError(
            f"{name} has {len(X):,} rows, but labels of type {y.dtype} and shape {y.shape}. "
            "It needs one label for each row."
        )
    _require_finite(name, "labels", y)
    return y.ravel()


def _require_finite(name: str, what: str, array: np.ndarray) -> None:
    if array.dtype.kind == "f" and not (np.isfinite(array.min()) and np.isfinite(array.max())):
        row = int(np.isfinite(array).reshape(len(array), -1).all(axis=1).argmin())
        raise InputError(f"{name}, row {row + 1}: the {what} hold NaN or infinity. Fill or drop such rows.")


def digits() -> Arrays:
    # Read in place, because importing sklearn.datasets takes a second.
    spec = find_spec("sklearn")
    assert spec and spec.origin
    table = np.loadtxt(Path(spec.origin).parent / "datasets/data/digits.csv.gz", delimiter=",")
    return from_arrays(files.DIGITS, table[:, :-1].astype(np.uint8).reshape(-1, 8, 8), table[:, -1].astype(int))


def read_npy(name: str, content: bytes) -> Arrays:
    return from_arrays(name, _array(name, io.BytesIO(content), len(content)), None)


def read_npz(name: str, content: bytes) -> Arrays:
    """Inputs and labels under their usual names. `x_train` with `x_test` is a training and a test set."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        arrays = {
            member.filename.removesuffix(".npy"): _array(name, archive.open(member), member.file_size)
            for member in archive.infolist()
            if _role(member.filename.removesuffix(".npy"))
        }
    except InputError:
        raise
    except (*files.DAMAGE, ValueError) as error:
        raise files.damaged(name, error) from None
    roles = {_role(key): array for key, array in arrays.items()}
    if not {"X", "test X"} & set(roles) or len(roles) < len(arrays) or "indptr.npy" in archive.namelist():
        held = listing(member.removesuffix(".npy") for member in archive.namelist())
        raise InputError(f"{name} holds {held}. Save it with np.savez(file, X=inputs, y=labels).")
    train, test = (
        from_arrays(name, roles[prefix + "X"], roles.get(prefix + "y")) if prefix + "X" in roles else None
        for prefix in ("", "test ")
    )
    if train is None:
        assert test
        return test
    train.test = test
    return train


def _role(key: str) -> str | None:
    words = set(re.split(r"[_\W]+", {"arr_0": "x", "arr_1": "y"}.get(key, key.lower())))
    prefix = "test " if "test" in words else ""
    noun = " ".join(words - {"train", "test"})
    return prefix + "X" if noun in _INPUTS else prefix + "y" if noun in _LABELS else None


def _array(name: str, stream: IO[bytes], size: int) -> np.ndarray:
    """NumPy's own reader allocates whatever the header claims, so only the header is left to it."""
    try:
        old = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):
            shape, fortran, dtype = read_header(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise files.damaged(name, error) from None
    if dtype.hasobject:
        raise InputError(f"{name} holds pickled Python objects, which are never loaded. Save plain arrays.")
    claimed = math.prod(shape) * dtype.itemsize
    if claimed <= size:
        limits.require_memory(2 * claimed, name)
    content = stream.read(claimed) if 0 < claimed <= size and min(shape, default=1) > 0 else b""
    if not content or len(content) != claimed or dtype.shape:
        raise InputError(
            f"{name} is empty, damaged or cut short: a header claims the shape {shape}, of {claimed:,} bytes, "
            f"and there are {size:,}."
        )
    return np.frombuffer(content, dtype).reshape(shape, order="F" if fortran else "C")
