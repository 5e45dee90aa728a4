"""One column of a CSV file, as spreadsheets save it: with any separator, and perhaps a title above the header.

Nothing is guessed from statistics. The header is the row that has the column's name, and the separator is the one that
splits that row into the most cells. A row that lies within a table which began above it is data, whatever it says.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gradproof._cli import files
from gradproof._report import GradproofError, closest
from gradproof._report.words import listing

MAX_BYTES = 2**26

_HEADER_WITHIN = 50
_SEPARATORS = ",;\t|\x1f"
"""The last occurs in no text, so it reads each line as one cell."""

_LONGEST_SUGGESTED_NAME = 39
_MOST_COLUMNS_LISTED = 20
_LEAST_SIMILARITY = 0.3
_ONE_WORD = re.compile(r"[\w.-]+")
_NUMBER_OR_DATE = re.compile(r"[-+]?\d[\d.,:/ -]*")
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
    with _cells_of_any_length():
        return _filled_cells(text, column, path, notes)


@contextmanager
def _cells_of_any_length() -> Iterator[None]:
    """The parser stops at 131,072 characters, and its limit is one for the whole process."""
    before = csv.field_size_limit(MAX_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _filled_cells(text: str, column: str, path: str, notes: list[str]) -> list[CsvCell]:
    problems = []
    # A header of one column fits every separator, and its texts may hold any that it was not saved with.
    for header in _widest_headers(text, column, path):
        try:
            cells = _cells_below(header, text, column, path)
        except GradproofError as error:
            problems.append(error)
            continue
        if len(header.cells) == 1 and header.line > 1:  # with one column, a title looks much like a header
            notes.append(f"Line {header.line} was taken for the header, and what is above it for a title.")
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
    readings = [list(_first_rows(text, separator)) for separator in _SEPARATORS]
    matches = [match for rows in readings if (match := _first_with(column, rows))]
    headers = [row for row in matches if not _is_data(row, readings)]
    if not headers:
        raise _no_such_column(column, readings, matches, path)
    widest = max(len(header.cells) for header in headers)
    return [header for header in headers if len(header.cells) == widest]


def _first_with(column: str, rows: list[_CsvRow]) -> _CsvRow | None:
    wanted = _normalized(column)
    return next((row for row in rows if wanted in map(_normalized, row.cells)), None)


def _is_data(row: _CsvRow, readings: list[list[_CsvRow]]) -> bool:
    """Whether a row lies below another header. The wrong separator can cut a name out of a text, so all are asked."""
    for rows in readings:
        # With another separator, the line may lie within a quoted cell.
        place = sum(other.line <= row.line for other in rows) - 1
        if place > 0 and _continues_table(rows, place, lone_column=len(row.cells) == 1):
            return True
    return False


def _continues_table(rows: list[_CsvRow], place: int, lone_column: bool) -> bool:
    """Whether the rows above a place are the beginning of its table, and not a title or a list of settings."""
    cells = _filled(rows[place])
    above = [_filled(row) for row in rows[:place]]
    # An empty row sets a table off from what is above it, unless all its rows are spaced so.
    is_set_off = not above[-1] and any(map(_filled, rows[place + 1 : place + 2]))
    if len(cells) < 2:  # a title has several words, where the name of a column has one
        return lone_column and not is_set_off and any(row and all(map(_ONE_WORD.fullmatch, row)) for row in above)
    if _has_number(cells):
        return any(len(row) > 1 for row in above)
    return not is_set_off and any(len(row) >= len(cells) and not _has_number(row) for row in above)


def _filled(row: _CsvRow) -> list[str]:
    return [cell.strip() for cell in row.cells if cell.strip()]


def _has_number(cells: list[str]) -> bool:
    return any(map(_NUMBER_OR_DATE.fullmatch, cells))


def _no_such_column(column: str, readings: list[list[_CsvRow]], data_rows: list[_CsvRow], path: str) -> GradproofError:
    """`data_rows` have the name, but are no headers."""
    names = _likely_names(readings)
    message = f"{path} has no column {column!r:.60}."
    if names:
        message += f" Name one of these with --column: {listing(names, _MOST_COLUMNS_LISTED)}."
    if data_rows:
        return GradproofError(
            f"{message} Line {data_rows[0].line} has that word, but looks like data. If it is the header, remove the "
            "lines above it."
        )
    return GradproofError(message + closest(column, names, _LEAST_SIMILARITY))


def _likely_names(readings: list[list[_CsvRow]]) -> list[str]:
    """The first of the widest rows that hold only short names."""
    rows = sorted((row for rows in readings for row in rows), key=lambda row: row.line)
    short = [cells for cells in map(_filled, rows) if all(len(cell) <= _LONGEST_SUGGESTED_NAME for cell in cells)]
    return max([cells for cells in short if not _has_number(cells)] or short, key=len, default=[])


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
