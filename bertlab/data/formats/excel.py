"""Rows from a sheet of an Excel or OpenDocument workbook. Formulas give their stored values."""

import io
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from bertlab.data.formats.csv import HEADER_SEARCH_LINES, Naming, find_heading, is_empty, named_rows
from bertlab.data.formats.text import open_bytes
from bertlab.data.rows import Row
from bertlab.errors import UserError, did_you_mean

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # A zip archive, and Office's older container.

Sheet = dict[int, list[str]]  # The rows that are not empty, by their numbers.


def read_workbook(path: Path, wanted: str | None, naming: Naming) -> tuple[list[str], Iterator[Row]]:
    """The column names and the rows."""
    sheets = _load(path, wanted)
    name = wanted or _sheet_with_data(path, sheets, naming)
    top = {number: {"": cells} for number, cells in islice(sheets[name].items(), HEADER_SEARCH_LINES)}
    heading = find_heading(path, top, naming)
    body = (record for record in sheets[name].items() if record[0] > heading.line)
    return heading.names, named_rows(body, heading, naming, f"{path}, sheet {name!r}, row")


def _load(path: Path, wanted: str | None) -> dict[str, Sheet]:
    """The wanted sheet, or else all that are visible."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with open_bytes(path) as file:
        content = io.BytesIO(file.read())
    try:
        with CalamineWorkbook.from_filelike(content) as book:
            sheets = {it.name: it.visible for it in book.sheets_metadata if it.typ == SheetTypeEnum.WorkSheet}
            if wanted and wanted not in sheets:
                raise UserError(f"{path} has no data.sheet={wanted}. {did_you_mean(wanted, sheets)}")
            names = [wanted] if wanted else [it for it in sheets if sheets[it] == SheetVisibleEnum.Visible]
            return {
                it: _numbered(book.get_sheet_by_name(it).to_python(skip_empty_area=False)) for it in names
            }
    except BaseException as error:
        # Some damage to an .xls file ends in a panic of the Rust library, whose type cannot be imported.
        if not isinstance(error, CalamineError) and type(error).__name__ != "PanicException":
            raise
        raise UserError(
            f"{path} is a zip archive, or an Excel workbook that is damaged or locked ({error}). "
            "Unpack it, or save it again without a password."
        ) from None


def _sheet_with_data(path: Path, sheets: dict[str, Sheet], naming: Naming) -> str:
    """Beside the table there may be a sheet of notes, which has no header."""
    filled = [name for name, rows in sheets.items() if rows]
    if not filled:
        raise UserError(f"{path} is empty. Check the export or download that made it.")
    if len(filled) == 1:
        return filled[0]
    tops = {name: islice(sheets[name].values(), HEADER_SEARCH_LINES) for name in filled}
    tables = [name for name, top in tops.items() if any(naming.count_known(cells) > 1 for cells in top)]
    several, advice = f"{path} has several sheets: {', '.join(filled)}.", "with data.sheet=NAME."
    if len(tables) != 1 or naming.given:
        raise UserError(f"{several} Choose one {advice}")
    naming.remark("sheets", f"{several} Only {tables[0]!r} is read. Choose another {advice}")
    return tables[0]


def _numbered(grid: Iterable[Iterable[object]]) -> Sheet:
    rows = enumerate((list(map(_as_typed, row)) for row in grid), start=1)
    return {number: cells for number, cells in rows if not is_empty(cells)}


def _as_typed(cell: object) -> str:
    """A workbook stores 7 as 7.0."""
    if isinstance(cell, bool):
        return str(cell).lower()
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
