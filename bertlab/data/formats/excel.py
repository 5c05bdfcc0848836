"""Rows from a sheet of an Excel or OpenDocument workbook. Formulas give their stored values."""

import io
from itertools import islice
from pathlib import Path

from bertlab.data.columns import Header, Table
from bertlab.data.formats.table import HEADER_SEARCH_LINES, HeaderHints, find_header, is_empty, named_rows
from bertlab.data.formats.text import EmptyFile, open_bytes
from bertlab.errors import UserError, did_you_mean

WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # A zip archive, and Office's older container.

Sheet = list[list[str]]


def read_workbook(path: Path, wanted: str | None, hints: HeaderHints) -> Table:
    sheets = {name: sheet for name, sheet in _load(path, wanted).items() if _first_rows(sheet)}
    if not sheets:
        raise EmptyFile(path)
    name = next(iter(sheets)) if len(sheets) == 1 else _sheet_with_data(path, sheets, hints)
    header = find_header(path, {number: {"": row} for number, row in _first_rows(sheets[name])}, hints)
    body = islice(enumerate(sheets[name], start=1), header.number, None)
    return Header(path, header.names), named_rows(body, header, f"{path}, sheet {name!r}, row")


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
            grids = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names}
    except BaseException as error:
        # Some damage to an .xls file ends in a panic of the Rust library, whose type cannot be imported.
        if not isinstance(error, CalamineError) and type(error).__name__ != "PanicException":
            raise
        raise UserError(
            f"{path} is a zip archive, or an Excel workbook that is damaged or locked ({error}). "
            "Unpack it, or save it again without a password."
        ) from None
    return {name: [list(map(_as_typed, row)) for row in grid] for name, grid in grids.items()}


def _first_rows(sheet: Sheet) -> list[tuple[int, list[str]]]:
    filled = ((number, row) for number, row in enumerate(sheet, start=1) if not is_empty(row))
    return list(islice(filled, HEADER_SEARCH_LINES))


def _sheet_with_data(path: Path, sheets: dict[str, Sheet], hints: HeaderHints) -> str:
    """Beside the table there may be sheets of notes, which have no header and no rows of several cells."""

    def known(name: str) -> int:
        return max(hints.count_known(row) for _, row in _first_rows(sheets[name]))

    def is_table(name: str) -> bool:
        return sum(sum(map(bool, row)) > 1 for _, row in _first_rows(sheets[name])) > 2

    tables = [name for name in sheets if known(name) or is_table(name)]
    if len(tables) != 1 or known(tables[0]) < 2 or hints.given:
        raise UserError(f"{path} has several sheets: {', '.join(sheets)}. Choose one with data.sheet=NAME.")
    hints.inform("sheets", f"Of the sheets of {path}, only {tables[0]!r} is a table, so that one is read.")
    return tables[0]


def _as_typed(cell: object) -> str:
    """A workbook stores 7 as 7.0."""
    if isinstance(cell, bool):
        return str(cell).lower()
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
