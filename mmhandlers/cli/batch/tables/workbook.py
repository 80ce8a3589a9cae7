"""Read one sheet of an Excel workbook, with each cell as the text that it shows. Nothing is evaluated."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime, time
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils.escape import unescape

from mmhandlers.cli.batch.columns import Columns
from mmhandlers.cli.batch.tables import grid
from mmhandlers.cli.batch.tables.grid import Faulty, Header, Line, Records, Uncalculated
from mmhandlers.cli.batch.tables.merges import filled, merged_down
from mmhandlers.errors import InputError
from mmhandlers.settings import MB

MOST_UNPACKED_BYTES = 500 * MB
MOST_EXPANSION, ALWAYS_ALLOWED_BYTES = 200, 20 * MB  # real sheets unpack to 5 to 30 times their size
LAST_ROW = 1_048_576  # Excel's own
# A number format of digits and fixed characters, as for codes: 000, 000-0000 or "SKU-"0000.
FORMAT_PIECE = re.compile(r'"([^"]*)"|\\(.)|([0 ()/+-])')
LITERAL = re.compile(r'"[^"]*"|\\.')
LAYOUT = re.compile(rf"({LITERAL.pattern})|[_*].|\[[^\]]*\]")  # padding, colours and locales show no text
PERCENT = re.compile(r"\\?%")
DECIMALS = re.compile(r"0\.(0+)")


def read_workbook(path: Path, sheet_name: str | None, columns: Columns, header: Header) -> Records:
    with ExitStack() as stack, _reading():

        @cache
        def book(values: bool) -> Any:
            with warnings.catch_warnings(
                action="ignore"
            ):  # about styles and extensions, which are not needed
                opened = openpyxl.load_workbook(path, read_only=True, data_only=values, keep_links=False)
            return stack.enter_context(closing(opened))

        _inspect(path, header)
        title, (first, cells) = _choose(book, sheet_name, columns)
        if len(book(True).worksheets) > 1 or first > 1:
            header.notes.add(f"The header is row {first} of the sheet {title!r}.")
        names = grid.column_names(cells, f"row {first}", columns, header)
        below = (line for line in _lines(book, title) if line[0] > first and any(map(str.strip, line[1])))
        for number, cells in filled(below, merged_down(book(True)[title])):
            grid.refuse_second_header(names, cells, f"row {number}")
            yield f"row {number}", grid.record_of(names, cells, f"row {number}", columns)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (InputError, PermissionError):
        raise
    except Exception as error:  # openpyxl lets the errors of zip, XML and its own types through
        raise InputError(
            f"as a workbook, is damaged, locked by a password or of another format ({type(error).__name__}). "
            "Save it as a plain .xlsx, or as CSV UTF-8."
        ) from None


def _inspect(path: Path, header: Header) -> None:
    """Refuse a workbook that unpacks to too much, by the sizes that it declares and zipfile holds it to."""
    with zipfile.ZipFile(path) as archive:
        parts = archive.infolist()
    size, packed = sum(part.file_size for part in parts), path.stat().st_size
    most = min(MOST_UNPACKED_BYTES, max(ALWAYS_ALLOWED_BYTES, MOST_EXPANSION * packed))
    if size > most:
        raise InputError(
            f"once unpacked, takes {size // MB:,} MB, and the limit for a workbook of its size is "
            f"{most // MB} MB. Save the sheet as CSV UTF-8."
        )
    if any(part.filename.startswith("xl/media/") for part in parts):
        header.notes.add(
            "Pictures pasted into the workbook are not read. A cell names one by its path or URL."
        )


def _choose(book: Callable[[bool], Any], name: str | None, columns: Columns) -> tuple[str, Line]:
    """Find the sheet that was named, or else the only visible one with a fitting header."""
    sheets = book(True).worksheets
    if name is None:
        titles = [sheet.title for sheet in sheets if sheet.sheet_state == "visible"]
    else:
        titles = [sheet.title for sheet in sheets if sheet.title.strip().lower() == name.strip().lower()]
    if not titles:
        raise InputError(f"has no such sheet. Give --sheet one of {[sheet.title for sheet in sheets]}.")
    starts = {title: grid.first_rows(_lines(book, title)) for title in titles}
    found = [(title, line) for title, rows in starts.items() if (line := grid.find_header(rows, columns))]
    if len(found) > 1:
        raise InputError(f"has several such tables. Give --sheet one of {[title for title, _ in found]}.")
    if not found:
        title = max(titles, key=lambda each: len(starts[each]))
        raise grid.no_header(starts[title], columns, f"sheet {title!r}, row")
    return found[0]


def _lines(book: Callable[[bool], Any], title: str) -> Iterator[Line]:
    formulas = enumerate(_rows(book, False, title), start=1)  # read only if a cell has no value
    for number, row in enumerate(_rows(book, True, title), start=1):
        if number > LAST_ROW:
            raise InputError(f"has more rows than Excel's {LAST_ROW:,}. Save the sheet as CSV UTF-8.")
        cells = ["" if cell.value is None else _text(cell) for cell in row]
        # A formula that gave an empty text has the type "str".
        if any(cell is not EMPTY_CELL and cell.value is None and cell.data_type == "n" for cell in row):
            written = next(each for at, each in formulas if at == number)
            pairs = zip(cells, written, strict=True)
            cells = [
                Uncalculated("=")
                if cell.data_type == "f" and value.value is None and value.data_type == "n"
                else text
                for (text, cell), value in zip(pairs, row, strict=True)
            ]
        yield number, cells


def _rows(book: Callable[[bool], Any], values: bool, title: str) -> Iterator[tuple[Any, ...]]:
    sheet = book(values)[title]
    sheet.reset_dimensions()  # some programs declare too few rows, and the rest would be lost
    yield from sheet.iter_rows()


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        return Faulty(value) if cell.data_type == "e" else unescape(value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, _shown(cell.number_format))
    return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)


@lru_cache(maxsize=256)
def _shown(form: str) -> str:
    return LAYOUT.sub(lambda found: found[1] or "", form.partition(";")[0])


def _number(value: float, form: str) -> str:
    """Add the zeros, fixed characters and percent sign of a number's format. It is never rounded."""
    if "%" in form:
        scale = 100 if "%" in LITERAL.sub("", form) else 1  # a quoted sign is only a sign
        return f"{_number(float(f'{value * scale:.15g}'), PERCENT.sub('', form))}%"
    text = grid.number_text(value)
    if (decimals := DECIMALS.search(form)) and "e" not in text:
        whole, _, fraction = text.partition(".")
        return f"{whole}.{fraction.ljust(len(decimals[1]), '0')}"
    if FORMAT_PIECE.sub("", form) or not text.isdecimal():
        return text
    pieces = FORMAT_PIECE.findall(form)
    places = sum(plain == "0" for _, _, plain in pieces)
    if not places:
        return text
    padded = text.zfill(places)
    spare = len(padded) - places  # digits beyond the format's places go to its first
    digits = iter([padded[: spare + 1], *padded[spare + 1 :]])
    return "".join(next(digits) if piece[2] == "0" else "".join(piece) for piece in pieces)
