"""One column of a CSV file, as spreadsheets save it."""

import csv
import io
import itertools
from collections.abc import Iterator

from gradproof._cli import files
from gradproof._report import GradproofError, closest

MAX_BYTES = 2**26

_HEADER_WITHIN = 50
_SEPARATORS = ",;\t|"
_NONE = "\x1f"


def read_column(path: str, column: str, encoding: str | None, notes: list[str]) -> list[tuple[int, str]]:
    """The cells that are not empty, each with its line. The column's name shows the header and the separator."""
    text = _text(path, encoding, notes)
    wanted, seen = _plain(column), set()
    headers = []
    for separator in _SEPARATORS + _NONE:
        for line, cells in itertools.islice(_records(text, separator, path, strict=False), _HEADER_WITHIN):
            seen |= {cell.strip() for cell in cells if len(cell) < 40}
            if wanted in map(_plain, cells):
                headers.append((separator, line, cells))
                break
    if not headers:
        raise GradproofError(
            f"{path} has no column {column!r:.60} in its first {_HEADER_WITHIN} rows." + closest(column, seen, 0.3)
        )
    problems = []
    widest = max(len(cells) for *_, cells in headers)
    for separator, line, cells in [header for header in headers if len(header[2]) == widest]:
        try:  # a lone column may hold any separator that it was not saved with
            return _cells(text, separator, line, cells, column, path, notes)
        except GradproofError as error:
            problems.append(error)
    raise problems[0]


def _cells(
    text: str, separator: str, start: int, header: list[str], column: str, path: str, notes: list[str]
) -> list[tuple[int, str]]:
    places = [index for index, cell in enumerate(header) if cell.strip() == column]
    places = places or [index for index, cell in enumerate(header) if _plain(cell) == _plain(column)]
    if len(places) > 1:
        raise GradproofError(f"{path} has {len(places)} columns named {column!r:.60}. Rename all but one.")
    found, empty = [], 0
    for line, cells in _records(text, separator, path, strict=True, start=start):
        if line <= start or cells == header or not any(cell.strip() for cell in cells):
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise GradproofError(
                f"Line {line} of {path} has more cells than the header. Put a text with {separator!r} in quotes."
            )
        cell = "".join(cells[places[0] : places[0] + 1]).strip()
        found += [(line, cell)] * bool(cell)
        empty += not cell
    if not found:
        raise GradproofError(f"The column {column!r:.60} of {path} is empty.")
    notes += [f"Rows without a text were left out: {empty}."] * bool(empty)
    return found


def _records(text: str, separator: str, path: str, strict: bool, start: int = 1) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        itertools.islice(io.StringIO(text), start - 1, None), delimiter=separator, skipinitialspace=True, strict=strict
    )
    line = start
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        if strict:
            raise GradproofError(f"Line {line} of {path} is not valid CSV: {error}. Check its quotes.") from error


def _text(path: str, encoding: str | None, notes: list[str]) -> str:
    hint = "Explain a sample of its rows."
    try:
        text = files.read_text(path, MAX_BYTES, hint, encoding)
    except files.EncodingError:
        if encoding is not None:
            raise
        text = files.read_text(path, MAX_BYTES, hint, "latin-1").encode("latin-1").decode("cp1252", "replace")
        notes.append(
            f"{path} is not Unicode, and was read as Windows-1252. If its letters look wrong, give --encoding."
        )
    if "\0" in text or text.startswith("PK\3\4"):
        raise GradproofError(f"{path} holds NUL bytes, so it is not plain text. Save the spreadsheet as CSV.")
    return text


def _plain(name: str) -> str:
    return " ".join(name.split()).casefold()
