"""CSV and its relatives. We find the table in the text, and DuckDB parses it."""

import csv
import io
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import duckdb

from thinwire.data import files
from thinwire.data.tables.header import Row, find_start, table_width
from thinwire.data.tables.table import Table, made_up_name, require_size
from thinwire.data.tables.text import Text
from thinwire.data.wording import count, first_line, quote
from thinwire.errors import InputError

_LONGEST_LINE = 1 << 21
_LARGE = 1 << 23
# No code with leading zeros, and no id too long for a float.
_PLAIN = re.compile(r"(-?(0|[1-9][0-9]{0,11})(\.[0-9]+)?(e[-+]?[0-9]+)?)?")
_TOTALS = re.compile(rb'[ \t,;|"]*((grand )?totals?|sum|summe|gesamt):?[ "]*[\t,;|]', re.I)


def read(name: str, content: bytes, known: Sequence[str]) -> Table:
    text = Text.of(name, content)
    kept = None if Path(name).is_file() else text  # a pipe cannot be read twice
    return from_text(name, text, known, lambda: kept or Text.of(name, files.read(name)))


def from_text(name: str, text: Text, known: Sequence[str], again: Callable[[], Text]) -> Table:
    """`again` gives the text once more, to find a cell's line for a message without keeping it all."""
    head = text.head()
    if not head:
        raise InputError(f"{name} has no rows, or starts with a quote that is never closed.")
    rows = _without_final_separators([record.cells for record in head])
    width = table_width(rows)
    require_size(name, len(text.content) * head[-1].last_line // text.start_of(head[-1].last_line + 1), width)
    skipped, has_header = find_start(rows, known)
    start = head[skipped].last_line + 1 if has_header else head[skipped].first_line
    header = head[skipped].cells if has_header else None
    names = rows[skipped] if has_header else [made_up_name(at) for at in range(width)]

    table = Table(name)
    table.named, table.separator, table.complete = has_header, text.separator, text.complete
    if text.encoding == "cp1252":
        table.notes.append("is not UTF-8, and was read as Windows-1252")
    if skipped:
        table.notes.append(f"has {count(skipped, 'row')} above the table, from {quote(rows[0][0])}: skipped")
    if not has_header and len(head[skipped].cells) > width:
        table.notes.append(f"has nothing in its last column, so {names[-1]} counts as the last")
    header_line = text.content[text.start_of(head[skipped].first_line) : text.start_of(start)]
    try:
        with tempfile.TemporaryDirectory(prefix="thinwire-") as folder:
            path = Path(folder, "table.csv")
            path.write_bytes(_body(text.content, text.start_of(start), header_line, table.notes))
            is_large = len(text.content) > _LARGE and text.separator == ","
            _fill(table, names, path, rows[skipped + has_header :] if is_large else [])
    except duckdb.Error as error:
        raise _malformed(name, text, start, width, error) from None
    except OSError as error:
        raise InputError(f"{name} cannot be copied for parsing: {error.strerror}. Set TMPDIR elsewhere.") from None

    def line_of(row: int) -> int:
        data = (one for one in again().records() if one.first_line >= start and one.cells != header)
        return next((one.first_line for one in islice(data, row, None)), start + row)

    table.line_of = line_of
    return table


def _without_final_separators(rows: list[list[str]]) -> list[Row]:
    """Separators at the ends of lines make columns without a name or a value."""
    width = table_width(rows)
    used = max(at + 1 for row in rows if len(row) <= width for at, cell in enumerate(row) if cell)
    return [row if any(row[used:]) else row[:used] for row in rows]


def _body(content: bytes, start: int, header_line: bytes, notes: list[str]) -> memoryview:
    """The rows of data: without the header, which files that were joined repeat, and without totals."""
    if header_line and content.find(repeated := b"\n" + header_line, start) >= 0:
        content = content[:start] + content[start:].replace(repeated, b"\n\n")
    end = len(content)
    while end > start and content[end - 1] == ord("\n"):
        end -= 1
    last = content.rfind(b"\n", start, end) + 1
    if last and (totals := _TOTALS.match(content, last)) and content.find(totals[1], start, last) < 0:
        notes.append(f"ends with a row of totals, {quote(content[last:end].decode(), 30)}: left out")
        return memoryview(content)[start:last]
    return memoryview(content)[start:]


def _fill(table: Table, names: Row, path: Path, first_rows: list[Row]) -> None:
    """Columns that start with plain numbers are parsed straight into numbers, unless a later cell objects."""
    columns = zip(*(row for row in first_rows if len(row) == len(names)), strict=True)
    if hoped := ["DOUBLE" if any(cells) and all(map(_PLAIN.fullmatch, cells)) else "VARCHAR" for cells in columns]:
        with suppress(duckdb.ConversionException):
            return table.fill(names, _query(hoped), [str(path), table.separator])
    return table.fill(names, _query(["VARCHAR"] * len(names)), [str(path), table.separator])


def _query(types: list[str]) -> str:
    columns = {f"c{at}": kind for at, kind in enumerate(types)}
    return rf"""FROM read_csv(?, delim = ?, columns = {columns}, auto_detect = false, header = false,
        quote = '"', escape = '"', new_line = '\n', compression = 'none', hive_partitioning = false,
        max_line_size = {_LONGEST_LINE}, buffer_size = {2 * _LONGEST_LINE})
        {"WHERE c0 IS NOT NULL" if len(types) == 1 else ""}"""


def _malformed(name: str, text: Text, start: int, width: int, error: duckdb.Error) -> InputError:
    """DuckDB counts rows, which may span several lines, so the line is looked up here."""
    row = re.search(r"on Line: (\d+)", str(error))
    if row is None:
        return InputError(f"{name} cannot be read as a table: {first_line(error)}.")
    lines = map(bytes.decode, islice(io.BytesIO(text.content), start - 1, None))
    reader = csv.reader(lines, delimiter=text.separator, skipinitialspace=True)
    with suppress(csv.Error):
        for _ in islice(reader, int(row[1]) - 1):
            pass
    where = f"{name}, line {start + reader.line_num}: {quote(next(lines, '').rstrip())}"
    cells = re.search(r"Expected Number of Columns: \d+ Found: (\d+)", str(error))
    if cells is None:
        return InputError(
            f"{where} has a quote that is not closed, or is over 2 MB long. The file may be cut short. "
            'A quote inside a quoted cell is written as "".'
        )
    cause = (
        f"too many cells. A cell that holds {text.separator!r} needs quotes, and each column needs a name"
        if int(cells[1]) > width
        else "too few cells. The file may be cut short"
    )
    return InputError(f"{where} has {cause}. The table has {count(width, 'column')}: correct or remove that line.")
