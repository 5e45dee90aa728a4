"""One column of a CSV file, as spreadsheets save it: with any separator, and perhaps a title above the header.

Nothing is guessed from statistics. The header is the row that has the column's name, and the separator is the one that
splits that row into the most cells.
"""

import csv
import io
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gradproof._cli import files
from gradproof._report import GradproofError, closest

MAX_BYTES = 2**26

_HEADER_WITHIN = 50
_SEPARATORS = ",;\t|\x1f"
"""The last occurs in no text, so it reads each line as one cell."""

_LONGEST_SUGGESTED_NAME = 39
_LEAST_SIMILARITY = 0.3
_ZIP_SIGNATURE = "PK\3\4"
"""How an .xlsx or .ods file begins."""


class CsvCell(NamedTuple):
    """A cell's text, and the line of the file on which its row begins."""

    line: int
    text: str


class _CsvRow(NamedTuple):
    """A row as one separator splits it. A quoted cell may make it span several lines, from `line` on."""

    line: int
    cells: list[str]
    separator: str


def read_column(path: str, column: str, encoding: str | None, notes: list[str]) -> list[CsvCell]:
    """The cells that are not empty. What the user should know of the reading is added to `notes`."""
    text = _read_text(path, encoding, notes)
    problems = []
    # A header of one column fits every separator, and its texts may hold any that it was not saved with.
    for header in _widest_headers(text, column, path):
        try:
            cells = _cells_below(header, text, column, path)
        except GradproofError as error:
            problems.append(error)
            continue
        filled = [cell for cell in cells if cell.text]
        if len(filled) < len(cells):
            notes.append(f"Rows without a text were left out: {len(cells) - len(filled)}.")
        return filled
    raise problems[0]


def _read_text(path: str, encoding: str | None, notes: list[str]) -> str:
    hint = "Explain a sample of its rows."
    try:
        text = files.read_text(path, MAX_BYTES, hint, encoding)
    except files.EncodingError:
        if encoding is not None:
            raise
        # Latin-1 takes any bytes, whereas Windows-1252 leaves a few undefined.
        text = files.read_text(path, MAX_BYTES, hint, "latin-1").encode("latin-1").decode("cp1252", "replace")
        notes.append(
            f"{path} is not Unicode, and was read as Windows-1252. If its letters look wrong, give --encoding."
        )
    if "\0" in text or text.startswith(_ZIP_SIGNATURE):
        raise GradproofError(f"{path} holds NUL bytes, so it is not plain text. Save the spreadsheet as CSV.")
    return text


def _widest_headers(text: str, column: str, path: str) -> list[_CsvRow]:
    """For each separator the first row that has the column's name, and of those the ones with the most cells."""
    headers = [header for separator in _SEPARATORS if (header := _header(text, separator, column))]
    if not headers:
        suggestion = closest(column, _possible_names(text), _LEAST_SIMILARITY)
        raise GradproofError(f"{path} has no column {column!r:.60} in its first {_HEADER_WITHIN} rows.{suggestion}")
    widest = max(len(header.cells) for header in headers)
    return [header for header in headers if len(header.cells) == widest]


def _header(text: str, separator: str, column: str) -> _CsvRow | None:
    wanted = _normalized(column)
    return next((row for row in _first_rows(text, separator) if wanted in map(_normalized, row.cells)), None)


def _possible_names(text: str) -> set[str]:
    rows = [row for separator in _SEPARATORS for row in _first_rows(text, separator)]
    return {cell.strip() for row in rows for cell in row.cells if len(cell) <= _LONGEST_SUGGESTED_NAME}


def _cells_below(header: _CsvRow, text: str, column: str, path: str) -> list[CsvCell]:
    """The column's cell in each row, empty or not. Blank rows and repetitions of the header are no rows."""
    index = _column_index(header, column, path)
    cells = []
    for row in _rows_from(header, text, path):
        if row.cells == header.cells or _is_blank(row.cells):
            continue
        if not _is_blank(row.cells[len(header.cells) :]):
            raise GradproofError(
                f"Line {row.line} of {path} has more cells than the header. Put a text with {header.separator!r} in "
                "quotes."
            )
        cells.append(CsvCell(row.line, row.cells[index].strip() if index < len(row.cells) else ""))
    if not any(cell.text for cell in cells):
        raise GradproofError(f"The column {column!r:.60} of {path} is empty.")
    return cells


def _column_index(header: _CsvRow, column: str, path: str) -> int:
    """The name as it was given wins over one in another case."""
    indices = [index for index, cell in enumerate(header.cells) if cell.strip() == column]
    if not indices:
        indices = [index for index, cell in enumerate(header.cells) if _normalized(cell) == _normalized(column)]
    if len(indices) > 1:
        raise GradproofError(f"{path} has {len(indices)} columns named {column!r:.60}. Rename all but one.")
    return indices[0]


def _first_rows(text: str, separator: str) -> Iterator[_CsvRow]:
    """The rows among which to look for the header. The separator may be the wrong one, so errors only end them."""
    try:
        yield from itertools.islice(_rows(text, separator, first_line=1, strict=False), _HEADER_WITHIN)
    except _InvalidCsvError:
        return


def _rows_from(header: _CsvRow, text: str, path: str) -> Iterator[_CsvRow]:
    """The header and all rows below it. A title above it need not be valid CSV."""
    try:
        yield from _rows(text, header.separator, first_line=header.line, strict=True)
    except _InvalidCsvError as error:
        raise GradproofError(f"Line {error.line} of {path} is not valid CSV: {error}. Check its quotes.") from error


class _InvalidCsvError(Exception):
    """The parser's error, with the line on which the row began."""

    def __init__(self, error: csv.Error, line: int) -> None:
        super().__init__(str(error))
        self.line = line


def _rows(text: str, separator: str, first_line: int, strict: bool) -> Iterator[_CsvRow]:
    lines = itertools.islice(io.StringIO(text), first_line - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for cells in reader:
            yield _CsvRow(line, cells, separator)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise _InvalidCsvError(error, line) from error


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _normalized(name: str) -> str:
    return " ".join(name.split()).casefold()
