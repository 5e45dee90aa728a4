"""Files that users write by hand: JSON or TOML, in whatever encoding their editor chose."""

import codecs
import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradproof._report import GradproofError

MAX_BYTES = 2**20
_MAX_DEPTH = 64
_EXAMPLE = 'Write {"layers.*": "blocks.*"} in JSON, or "layers.*" = "blocks.*" in TOML.'


def read_names(path: str) -> dict[str, str]:
    """A map of module names. A bare dotted key of TOML, which is a nest of tables, is a dotted name."""
    table = _read(path)
    if isinstance(table, dict) and list(table) == ["names"] and isinstance(table["names"], dict):
        table = table["names"]
    if not isinstance(table, dict) or not table:
        raise GradproofError(f"{path} holds no map of names. {_EXAMPLE}")
    return _unique(list(_flat(table, path, ())), path)


def _flat(table: dict[str, Any], path: str, above: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        name = (*above, key.strip())
        if isinstance(value, dict) and len(name) < _MAX_DEPTH:
            yield from _flat(value, path, name)
        elif isinstance(value, str) or type(value) is int:  # a Sequential's children are numbers
            yield ".".join(name), str(value).strip()
        else:
            raise GradproofError(
                f"{path} maps {'.'.join(name)!r:.80} to {value!r:.40}, which is not a name. {_EXAMPLE}"
            )


def _unique(pairs: list[tuple[str, Any]], path: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise GradproofError(f"{path} gives {key!r:.80} two different values. Keep one.")
    return found


def _read(path: str) -> Any:
    text, suffix = _text(path), Path(path).suffix.lower()
    is_json = suffix == ".json" or (suffix != ".toml" and text.lstrip().startswith("{"))
    try:
        return (
            json.loads(text, object_pairs_hook=lambda pairs: _unique(pairs, path)) if is_json else tomllib.loads(text)
        )
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise GradproofError(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {reason}. {_EXAMPLE}") from error


def _text(path: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise GradproofError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > MAX_BYTES:
        raise GradproofError(f"{path} is larger than {MAX_BYTES // 2**20} MiB. Use patterns with * to shorten it.")
    marked = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if marked else json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise GradproofError(f"{path} is not Unicode text, at byte {error.start}. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
