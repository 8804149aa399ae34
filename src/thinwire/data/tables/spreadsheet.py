"""Tables from spreadsheets."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Sequence
from functools import reduce

from thinwire.data import files, limits
from thinwire.data.tables import delimited
from thinwire.data.tables.table import Table
from thinwire.data.tables.text import Text
from thinwire.data.wording import quote
from thinwire.errors import InputError

# The reader's own cell, and Python's.
_BYTES_A_CELL = 64
_STATED_CORNER = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,9})"')
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,9})"[^<>/]*>\s*<[^/]')


def read(name: str, content: bytes, known: Sequence[str]) -> Table:
    """The largest visible sheet, by way of CSV, so that titles and headers are found in one place."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        _require_room(name, content)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = [
            workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
            for sheet in workbook.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
        ]
    except (CalamineError, *files.DAMAGE) as error:
        raise files.damaged(name, error) from None
    if not (sheets := [sheet for sheet in sheets if sheet.start]):
        raise InputError(f"{name} is empty.")
    sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    assert sheet.start
    lines = io.StringIO()
    lines.write("\n" * sheet.start[0])
    csv.writer(lines, lineterminator="\n").writerows(map(_as_text, row) for row in sheet.to_python())
    text = Text.of(name, lines.getvalue().encode(), separator=",")
    table = delimited.from_text(name, text, known, lambda: text)
    if len(sheets) > 1:
        table.notes.append(f"has {len(sheets)} sheets, and only the largest, {quote(sheet.name)}, was read")
    return table


def _as_text(value: object) -> str:
    if not isinstance(value, float):
        return " ".join(str(value).split())
    text = repr(value).removesuffix(".0")
    # A fourth decimal, so that a number such as 1.234 is never taken for a thousand and more.
    return text + "0" if text[-4:-3] == "." and "e" not in text else text


def _require_room(name: str, content: bytes) -> None:
    """The reader allocates every cell up to an xlsx sheet's far corner, and aborts the process if it cannot."""
    if not content.startswith(b"PK"):
        return
    archive = zipfile.ZipFile(io.BytesIO(content))
    for member in archive.infolist():
        if not re.fullmatch(r"xl/worksheets/[^/]+\.xml", member.filename):
            continue
        limits.require_memory(member.file_size, f"Unpacked, {name}")
        with archive.open(member) as sheet:
            stated = _STATED_CORNER.search(head := sheet.read(4096))
            # A stated size also counts cells that are only formatted, so a large one proves nothing.
            if stated and _extent([stated])[1] <= limits.memory():
                continue
            corner, needed = _extent(_FILLED_CELL.finditer(head + sheet.read()))
        limits.require_memory(needed, f"{name}, whose cells reach to {corner},", "Delete any stray cells far out.")


def _extent(cells: Iterable[re.Match[bytes]]) -> tuple[str, int]:
    """The far corner of these cells, and the bytes of all up to it."""
    letters, rows = b"", 0
    for cell in cells:
        if (len(cell[1]), cell[1]) > (len(letters), letters):
            letters = cell[1]
        rows = max(rows, int(cell[2]))
    columns = reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0)
    return f"{letters.decode()}{rows}", _BYTES_A_CELL * rows * columns
