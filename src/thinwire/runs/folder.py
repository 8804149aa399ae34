"""A run's folder: claiming it, writing to it safely, and reading it back. This loads nothing heavy."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thinwire.errors import InputError, RunError

VERSION = 1


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoint"

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def holds_a_run(self) -> bool:
        names = ("run.json", "summary.json", "metrics.jsonl", self.model.name, self.report.name, self.checkpoints.name)
        return any((self.path / name).exists() for name in names)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system lifts the lock when its process ends, however it ends."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another run is writing to {self.path}. Wait for it, or name another --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Name another --out.") from None
        try:
            yield
        finally:
            lock.release()

    def require_free(self) -> None:
        if self.holds_a_run():
            raise InputError(f"{self.path} already holds a run. Add --resume to go on with it, or name another --out.")

    def begun_by(self, launchers: Sequence[str]) -> bool:
        """Whether one of these has worked on the run before, so that this is its restart."""
        if not launchers or not (self.path / "run.json").exists():
            return False
        return bool(set(launchers) & set(self._read("run.json").get("launchers", ())))

    def require_same_run(self, identity: Mapping[str, Any]) -> None:
        asked, stored = json.loads(to_json(identity)), self._read("run.json")["identity"]
        differences = [
            f"{name} was {stored.get(name)!r} and is now {asked.get(name)!r}"
            for name in asked | stored
            if stored.get(name) != asked.get(name)
        ]
        if differences:
            raise InputError(
                f"{self.path} holds another run: {'; '.join(differences)}. Resume with the same data and settings, "
                "or name another --out."
            )

    def begin(
        self, identity: Mapping[str, Any], history: Sequence[Mapping[str, Any]], launchers: Sequence[str] = ()
    ) -> None:
        """Mark the folder as this run's, in progress, with just the rows that its checkpoint holds."""
        self._write("run.json", to_json({"version": VERSION, "identity": identity, "launchers": launchers}, indent=2))
        (self.path / "summary.json").unlink(missing_ok=True)
        self.write_rows(history)

    def write_rows(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._write("metrics.jsonl", "".join(map(to_json, rows)))

    def append_row(self, row: Mapping[str, Any]) -> None:
        path = self.path / "metrics.jsonl"
        with writing(path), path.open("a", encoding="utf-8") as file:
            file.write(to_json(row))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self._write("summary.json", to_json({"version": VERSION, **summary}, indent=2))

    def summary(self) -> dict[str, Any]:
        return self._read("summary.json")

    def rows(self) -> list[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        try:
            return [json.loads(line) for line in path.read_bytes().splitlines()]
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path}: {error}. Resuming the run writes it again.") from error

    def _read(self, name: str) -> dict[str, Any]:
        path = self.path / name
        try:
            stored = json.loads(path.read_bytes())
            version = stored["version"]
        except FileNotFoundError:
            raise InputError(f"{self.path} has no {name}. Name the folder of a run that has ended.") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error
        if version != VERSION:
            raise InputError(f"{path} has format {version}, but this thinwire reads {VERSION}. Upgrade it.")
        return stored

    def _write(self, name: str, text: str) -> None:
        with writing(self.path / name), replacing(self.path / name) as partial:
            partial.write_text(text, encoding="utf-8")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Put a full disk in the user's terms."""
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, SafetensorError) as error:
        advice = "Free some space, then add --resume to go on from the last checkpoint."
        raise RunError(f"Cannot write {path}: {error}. {advice}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write to the path that this yields. A kill or a full disk leaves `path` whole, old or new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
        with suppress(OSError):  # not every file system can
            _flush(path.parent)  # or a power cut could lose the new name, yet keep the removal of what it succeeds
    finally:
        partial.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(_finite(value), indent=indent, allow_nan=False) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no inf or NaN, so they are stored as null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
