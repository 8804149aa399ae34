"""How large data may be. Each check comes before the allocation that it guards."""

import os
from functools import cache
from pathlib import Path

from thinwire.errors import InputError

FEATURES = 100_000_000
CLASSES = 50_000
COLUMNS = 50_000
CATEGORIES = 1_000_000


@cache
def memory() -> int:
    """The bytes of this machine's memory, or of this container's if that is less."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    container = Path("/sys/fs/cgroup/memory.max")
    allowed = container.read_text().strip() if container.exists() else ""
    return min(physical, int(allowed)) if allowed.isdigit() else physical


def threads() -> int:
    """Launchers share the cores out among processes by this variable, which DuckDB and NumPy's loops do not read.

    0 leaves the choice to the library.
    """
    given = os.environ.get("OMP_NUM_THREADS", "")
    return int(given) if given.isdecimal() else 0


def require_memory(needed: int, what: str, advice: str = "Give each host a part of it.") -> None:
    if needed > memory():
        raise InputError(
            f"{what} would need about {needed / 1e9:,.1f} GB of memory, and this machine has "
            f"{memory() / 1e9:,.1f} GB. {advice}"
        )
