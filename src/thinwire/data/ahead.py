"""Reading a file while PyTorch is imported, which keeps one core busy for over a second."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from thinwire.data import formats
from thinwire.data.files import Source
from thinwire.data.part import Part

_started: dict[Source, Future[Part]] = {}


def start(names: Sequence[str]) -> None:
    """Only a single file is read ahead. Of several, it is not yet known which are this process's."""
    _started.clear()
    if len(names) == 1 and Path(names[0]).is_file():
        pool = ThreadPoolExecutor(1)
        _started[Source(names[0])] = pool.submit(_read_and_look, Source(names[0]))
        pool.shutdown(wait=False)


def read(source: Source) -> Part:
    return _started.pop(source).result() if source in _started else formats.read(source)


def _read_and_look(source: Source) -> Part:
    part = formats.read(source)
    part.look_ahead()
    return part
