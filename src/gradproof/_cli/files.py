"""Files that users write by hand: JSON or TOML, in whatever encoding their editor chose."""

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradproof._report import GradproofError

MAX_BYTES = 2**20
_MAX_DEPTH = 64
_EXAMPLE = 'Write {"layers.*": "blocks.*"} in JSON, or "layers.*" = "blocks.*" in TOML.'
_RULE = 'Write {"*.bias": {"decay_mult": 0}} in JSON, or "*.bias" = {decay_mult = 0} in TOML.'


def read_names(path: str) -> dict[str, str]:
    """A map of module names. A bare dotted key of TOML, which is a nest of tables, is a dotted name."""
    table = _read(path, _EXAMPLE)
    if isinstance(table, dict) and list(table) == ["names"] and isinstance(table["names"], dict):
        table = table["names"]
    if not isinstance(table, dict) or not table:
        raise GradproofError(f"{path} holds no map of names. {_EXAMPLE}")
    return _unique(list(_flat(table, path, ())), path)


def read_rules(path: str) -> dict[str, dict[str, Any]]:
    """Rules by glob, in the file's order, since the first that matches wins."""
    table = _read(path, _RULE)
    if (
        isinstance(table, dict)
        and list(table) == ["rules"]
        and all(isinstance(v, dict) for v in _parts(table["rules"]))
    ):
        table = table["rules"]
    if not isinstance(table, dict) or not table:
        raise GradproofError(f"{path} holds no rules. {_RULE}")
    for glob, rule in table.items():
        if not isinstance(rule, dict):
            raise GradproofError(f"{path} maps {glob!r:.80} to {rule!r:.40}, which is not a rule. {_RULE}")
        if any(isinstance(value, dict) for value in rule.values()):  # TOML's nesting would change the rules' order
            raise GradproofError(
                f"{path} has a table inside the rule {glob!r:.80}. Put a glob with dots in quotes. {_RULE}"
            )
    return _unique([(glob.strip(), rule) for glob, rule in table.items()], path)


def _parts(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else [None]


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
        if found.setdefault(key, value) is not value and found[key] != value:
            raise GradproofError(f"{path} gives {key!r:.80} two different values. Keep one.")
    return found


def _read(path: str, example: str) -> Any:
    text, suffix = read_text(path, MAX_BYTES, "Use patterns with * to shorten it."), Path(path).suffix.lower()
    if not text.strip():
        raise GradproofError(f"{path} is empty. {example}")
    is_json = suffix == ".json" or (suffix != ".toml" and text.lstrip().startswith("{"))
    try:
        return (
            json.loads(text, object_pairs_hook=lambda pairs: _unique(pairs, path)) if is_json else tomllib.loads(text)
        )
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else f"{error}{_quoted(error, text)}"
        raise GradproofError(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {reason}. {example}") from error


def _quoted(error: ValueError, text: str) -> str:
    """The text up to and at a parser's error, escaped so that a no-break space or the like shows."""
    place = re.search(r"line (\d+),? column (\d+)", str(error))
    if place is None:
        return ""
    *above, line = text.split("\n")[: int(place[1])]
    before, rest = line[: int(place[2]) - 1], line[int(place[2]) - 1 :]
    if "\n".join([*above, before]).rstrip().endswith(",") and rest.startswith(("}", "]")):
        return f". Remove the comma before the {rest[0]}"
    return f", in {before[-40:] + rest[:40]!r}"


def read_text(path: str, most: int, hint: str, encoding: str | None = None) -> str:
    """A file of up to `most` bytes, with plain line ends. By default it is UTF-8, or UTF-16 or 32 if it looks so."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise GradproofError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > most:
        raise GradproofError(f"{path} is larger than {most // 2**20} MiB. {hint}")
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except LookupError as error:
        raise GradproofError(f"There is no text encoding {encoding!r:.40}. Try utf-8, cp1252 or shift_jis.") from error
    except UnicodeError as error:
        at = f", at byte {error.start}" if isinstance(error, UnicodeDecodeError) else ""
        raise EncodingError(f"{path} is not {encoding or 'Unicode'} text{at}. Save it as UTF-8.") from error
    text = text.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff").rstrip("\x1a")
    fenced = re.fullmatch(
        r"```\w*(\n.*\n)```", text.rstrip(), re.DOTALL
    )  # pasted from Markdown; lines keep their numbers
    return fenced[1] if fenced else text


class EncodingError(GradproofError):
    """A file's bytes are not text in the encoding that was tried."""
