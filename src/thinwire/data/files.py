"""Finding a user's files, and getting their bytes."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from thinwire.data import limits
from thinwire.data.wording import first_line, listing
from thinwire.errors import InputError

OPENML = "openml:"
DIGITS = "scikit-learn's digits"

_UNPACKERS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
# What Spark, Dask, office programs and publishers of data sets leave beside the data.
_NOT_DATA = re.compile(
    r"^([._]|~\$|readme|licen[cs]e)|\.(crc|md|html|json|names|meta\.txt)$|labels.idx1|-mapping\.txt$", re.I
)
_FOR_TESTING = re.compile(r"(?<![a-z])(test|t10k)(?![a-z])|\.t(\.\w+)?$", re.I)
# zipfile raises RuntimeError for a password, and its subclass NotImplementedError for an unknown packing.
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError)


@dataclass(frozen=True)
class Source:
    """One file, or one named data set."""

    name: str
    # Columns that a folder such as `site=north/` holds in its name, and not in its files.
    partitions: tuple[tuple[str, str], ...] = ()


def find(names: Sequence[str]) -> tuple[list[Source], list[Source]]:
    """The files that `names` stand for, and apart from them those that a folder marks as its test set.

    No file is opened, and none need exist yet: on several hosts each has only its own.
    """
    sources: list[Source] = []
    tests: list[Source] = []
    for name in names:
        if not Path(name).is_dir():
            sources.append(Source(name))
            continue
        inside = _folder(Path(name))
        marked = [_FOR_TESTING.search(str(Path(one.name).relative_to(name))) for one in inside]
        for source, mark in zip(inside, marked, strict=True):
            (tests if mark and not all(marked) and not source.partitions else sources).append(source)
    return sources, tests


def _folder(folder: Path) -> list[Source]:
    sources = []
    for path in sorted(folder.rglob("*"), key=_in_counting_order):
        steps = path.relative_to(folder).parts
        if path.is_file() and path.stat().st_size and not any(map(_NOT_DATA.search, steps)):
            pairs = [step.replace("__HIVE_DEFAULT_PARTITION__", "").partition("=") for step in steps[:-1]]
            partitions = tuple((unquote(key), unquote(value)) for key, equals, value in pairs if equals)
            sources.append(Source(str(path), partitions))
    if not sources:
        raise InputError(f"The folder {folder} holds no data files.")
    return sources


def _in_counting_order(path: Path) -> str:
    """So that part.2 comes before part.10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


def read(name: str) -> bytes:
    """The file's content, unpacked if it is gzip, bzip2, xz, or a zip of one data file."""
    with _opened(name) as file:
        limits.require_memory(2 * Path(name).stat().st_size, name)
        content = file.read()
        for signature, unpack in _UNPACKERS.items():
            if re.match(signature, content):
                content = _drain(unpack(io.BytesIO(content)), name)
                break
        if content.startswith(b"PK\x03\x04"):
            content = _unzipped(content, name)
    if not content or content.isspace():
        raise InputError(f"{name} is empty.")
    return content


def digest(content: bytes) -> str:
    """It tells a changed file from the same one, and is no guard against forgery."""
    return f"{len(content)} bytes, CRC {zlib.crc32(content):08x}"


@contextmanager
def _opened(name: str) -> Iterator[io.BufferedReader]:
    try:
        file = Path(name).open("rb")  # noqa: SIM115
    except FileNotFoundError:
        raise InputError(f"{name} does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{name} cannot be opened: {first_line(error)}.") from None
    try:
        with file:
            yield file
    except InputError:
        raise
    except (*DAMAGE, ValueError) as error:
        raise damaged(name, error) from None


def damaged(name: str, error: BaseException) -> InputError:
    return InputError(f"{name} is damaged or cut short ({first_line(error)}). Get a whole copy of it.")


def _unzipped(content: bytes, name: str) -> bytes:
    """The only file of a zip archive. Formats that are themselves zip archives stay as they are."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    members = archive.namelist()
    if any(member.endswith(".npy") or member in ("[Content_Types].xml", "mimetype") for member in members):
        return content
    data = [one for one in members if one[-1:] != "/" and not any(map(_NOT_DATA.search, one.split("/")))]
    if len(data) != 1:
        raise InputError(f"{name} is an archive of {listing(data) or 'nothing'}. Unpack it and name a file.")
    return _drain(archive.open(data[0]), name)


def _drain(stream: Any, name: str) -> bytes:
    content = io.BytesIO()
    while chunk := stream.read(1 << 24):
        content.write(chunk)
        limits.require_memory(4 * content.tell(), f"Unpacked, {name}")
    return content.getvalue()
