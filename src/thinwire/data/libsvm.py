"""LIBSVM's text format. Column j of the result is the file's index j, whatever the file's base."""

import io
import re
from typing import NoReturn

import numpy as np
from scipy import sparse
from scipy.io import mmread

from thinwire.data import limits
from thinwire.data.part import Arrays
from thinwire.data.wording import quote
from thinwire.errors import InputError

_NUMBER = rb"[-+]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?+\d++)?+"
_PAIRS = rb"(?:[ \t]++\d++:" + _NUMBER + rb")*+[ \t]*+\n"
_LINES = {
    True: re.compile(rb"(?:[ \t]*+(?:" + _NUMBER + rb")?+" + _PAIRS + rb")*+"),
    False: re.compile(rb"(?:" + _PAIRS + rb")*+"),
}
_REMARKS = re.compile(rb"#[^\n]*|(?<=[ \t])qid:\d+")
_CHUNK = 1 << 22
_ONE_A_LINE = bytes.maketrans(b": \t", b"\n\n\n")


def read(name: str, content: bytes) -> Arrays:
    """scikit-learn's reader refuses unsorted indices and names no line, so a pattern checks and SciPy parses."""
    text = content.removeprefix(b"\xef\xbb\xbf")
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"#" in text or b"q" in text:
        text = _REMARKS.sub(b"", text)
    labelled = not re.match(rb"\s*+\d++:", text)
    stream, chunks, first_line = io.BytesIO(text), [], 1
    while lines := stream.readlines(_CHUNK):
        chunks.append(_parse(name, lines, first_line, labelled))
        first_line += len(lines)
    if not any(len(chunk[0]) for chunk in chunks):
        raise InputError(f"{name} has no rows.")
    line_numbers, lengths, labels, indices, values = map(np.concatenate, zip(*chunks, strict=True))
    shape = (len(lengths), int(indices.max(initial=0)) + 1)
    X = sparse.csr_matrix((values, indices, np.append(0, lengths.cumsum())), shape=shape)
    X.sum_duplicates()
    part = Arrays(name, "libsvm", X, labels if labelled else None, line_numbers)
    if X.nnz < len(values):
        raise InputError(f"{part.where(int((np.diff(X.indptr) < lengths).argmax()))} has an index twice.")
    return part


def _parse(name: str, lines: list[bytes], first_line: int, labelled: bool) -> tuple[np.ndarray, ...]:
    """Each row's line, length and label, and all indices and values."""
    text = b" " + b" ".join(lines).removesuffix(b"\n") + b"\n"
    valid = _LINES[labelled].match(text)
    assert valid
    if valid.end() < len(text):
        bad = text.count(b"\n", 0, valid.end())
        _refuse(f"{name}, line {first_line + bad}", lines[bad], labelled)
    filled = np.flatnonzero([not line.isspace() for line in lines])
    lengths = np.array([line.count(b":") for line in lines])[filled]
    stops = (2 * lengths + labelled).cumsum()
    numbers = _numbers(text, stops[-1]) if len(filled) else np.empty(0)
    label_places = stops - 2 * lengths - 1 if labelled else stops[:0]
    indices, values = np.delete(numbers, label_places).reshape(-1, 2).T
    if indices.max(initial=0) > limits.FEATURES:
        row = lengths.cumsum().searchsorted(indices.argmax(), side="right")
        raise InputError(
            f"{name}, line {first_line + filled[row]}: the index {indices.max():.0f} is past the limit of "
            f"{limits.FEATURES:,} features. Number the features from 1 without large gaps."
        )
    if not (finite := np.isfinite(numbers)).all():
        row = stops.searchsorted(finite.argmin(), side="right")
        raise InputError(f"{name}, line {first_line + filled[row]}: a number is too large for float64.")
    return first_line + filled, lengths, numbers[label_places], indices.astype(np.int32), values.copy()


def _numbers(text: bytes, count: int) -> np.ndarray:
    """As a Matrix Market column, whose reader is ten times as fast as NumPy's but takes no plus signs."""
    header = b"%%%%MatrixMarket matrix array real general\n%d 1\n" % count
    return mmread(io.BytesIO(header + text.translate(_ONE_A_LINE, b"+"))).ravel()


def _refuse(where: str, line: bytes, labelled: bool) -> NoReturn:
    words = line.split()
    shapes = [_NUMBER] * labelled + [rb"\d+:" + _NUMBER] * len(words)
    bad = next((word for word, shape in zip(words, shapes, strict=False) if not re.fullmatch(shape, word)), line)
    shown = quote(bad.decode(errors="replace"))
    if re.fullmatch(rb"(\d+:)?[-+]?(nan|inf|infinity)", bad, re.I):
        raise InputError(f"{where}: {shown} is NaN or infinity. Fill or drop such rows.")
    raise InputError(f"{where}: {shown} does not fit LIBSVM's `label index:value index:value …`.")
