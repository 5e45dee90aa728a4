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
_QUOTED_CHARACTERS = 40
_DOS_END_OF_FILE = "\x1a"
_NAMES_EXAMPLE = 'Write {"layers.*": "blocks.*"} in JSON, or "layers.*" = "blocks.*" in TOML.'
_RULES_EXAMPLE = 'Write {"*.bias": {"decay_mult": 0}} in JSON, or "*.bias" = {decay_mult = 0} in TOML.'


class EncodingError(GradproofError):
    """A file's bytes are not text in the encoding that was tried."""


def read_names(path: str) -> dict[str, str]:
    """A map of module names. A bare dotted key of TOML, which is a nest of tables, is a dotted name."""
    table = _parse(path, _NAMES_EXAMPLE)
    if _is_only_section(table, "names"):
        table = table["names"]
    if not isinstance(table, dict) or not table:
        raise GradproofError(f"{path} holds no map of names. {_NAMES_EXAMPLE}")
    return _without_contradictions(list(_dotted_names(table, path)), path)


def read_rules(path: str) -> dict[str, dict[str, Any]]:
    """Rules by glob, in the file's order, since the first that matches wins."""
    table = _parse(path, _RULES_EXAMPLE)
    # With numbers directly in it, "rules" is the glob of a rule and not a heading.
    if _is_only_section(table, "rules") and all(isinstance(rule, dict) for rule in table["rules"].values()):
        table = table["rules"]
    if not isinstance(table, dict) or not table:
        raise GradproofError(f"{path} holds no rules. {_RULES_EXAMPLE}")
    for glob, rule in table.items():
        _validate_rule(glob, rule, path)
    return _without_contradictions([(glob.strip(), rule) for glob, rule in table.items()], path)


def read_text(path: str, max_bytes: int, hint: str, encoding: str | None = None) -> str:
    """A file with plain line ends. By default it is UTF-8, or UTF-16 or 32 if it looks so.

    `hint` ends the error about a file that is larger than `max_bytes`.
    """
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise GradproofError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > max_bytes:
        raise GradproofError(f"{path} is larger than {max_bytes // 2**20} MiB. {hint}")
    text = _decoded(data, encoding, path)
    text = text.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff").rstrip(_DOS_END_OF_FILE)
    return _without_code_fence(text)


def _decoded(data: bytes, encoding: str | None, path: str) -> str:
    try:
        return data.decode(encoding or json.detect_encoding(data))
    except LookupError as error:
        raise GradproofError(f"There is no text encoding {encoding!r:.40}. Try utf-8, cp1252 or shift_jis.") from error
    except UnicodeError as error:
        at = f", at byte {error.start}" if isinstance(error, UnicodeDecodeError) else ""
        raise EncodingError(f"{path} is not {encoding or 'Unicode'} text{at}. Save it as UTF-8.") from error


def _without_code_fence(text: str) -> str:
    """For text that was pasted from Markdown. Its lines keep their numbers."""
    fenced = re.fullmatch(r"```\w*(\n.*\n)```", text.rstrip(), re.DOTALL)
    return fenced[1] if fenced else text


def _parse(path: str, example: str) -> Any:
    """JSON or TOML, by the file's suffix or else by its first character. `example` ends each error."""
    text = read_text(path, MAX_BYTES, "Use patterns with * to shorten it.")
    if not text.strip():
        raise GradproofError(f"{path} is empty. {example}")
    suffix = Path(path).suffix.lower()
    is_json = suffix == ".json" or (suffix != ".toml" and text.lstrip().startswith("{"))
    invalid = f"{path} is not valid {'JSON' if is_json else 'TOML'}"
    try:
        if is_json:  # its parser would silently keep the last of two equal keys
            return json.loads(text, object_pairs_hook=lambda pairs: _without_contradictions(pairs, path))
        return tomllib.loads(text)
    except RecursionError as error:
        raise GradproofError(f"{invalid}: it is nested too deeply. {example}") from error
    except ValueError as error:
        raise GradproofError(f"{invalid}: {error}{_text_at_error(error, text)}. {example}") from error


def _text_at_error(error: ValueError, text: str) -> str:
    """The text around a parser's error, escaped so that a no-break space or the like shows."""
    # Before Python 3.14, tomllib tells the place only in its message.
    place = re.search(r"line (?P<line>\d+),? column (?P<column>\d+)", str(error))
    if place is None:
        return ""
    *lines_above, line = text.split("\n")[: int(place["line"])]
    column = int(place["column"]) - 1
    before, rest = line[:column], line[column:]
    follows_comma = "\n".join([*lines_above, before]).rstrip().endswith(",")
    if follows_comma and rest.startswith(("}", "]")):
        return f". Remove the comma before the {rest[0]}"
    return f", in {before[-_QUOTED_CHARACTERS:] + rest[:_QUOTED_CHARACTERS]!r}"


def _is_only_section(table: Any, heading: str) -> bool:
    """Whether all that the file holds is under one heading, such as `[names]`."""
    return isinstance(table, dict) and list(table) == [heading] and isinstance(table[heading], dict)


def _validate_rule(glob: str, rule: object, path: str) -> None:
    if not isinstance(rule, dict):
        raise GradproofError(f"{path} maps {glob!r:.80} to {rule!r:.40}, which is not a rule. {_RULES_EXAMPLE}")
    if any(isinstance(value, dict) for value in rule.values()):  # TOML's nesting would change the rules' order
        raise GradproofError(
            f"{path} has a table inside the rule {glob!r:.80}. Put a glob with dots in quotes. {_RULES_EXAMPLE}"
        )


def _dotted_names(table: dict[str, Any], path: str, outer_keys: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        keys = (*outer_keys, key.strip())
        name = ".".join(keys)
        if isinstance(value, dict) and len(keys) < _MAX_DEPTH:
            yield from _dotted_names(value, path, keys)
        elif isinstance(value, str) or type(value) is int:  # a Sequential's children are numbers
            yield name, str(value).strip()
        else:
            raise GradproofError(f"{path} maps {name!r:.80} to {value!r:.40}, which is not a name. {_NAMES_EXAMPLE}")


def _without_contradictions(pairs: list[tuple[str, Any]], path: str) -> dict[str, Any]:
    """A key may be repeated only with the same value."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        earlier = found.setdefault(key, value)
        if earlier is not value and earlier != value:  # NaN is not equal to itself
            raise GradproofError(f"{path} gives {key!r:.80} two different values. Keep one.")
    return found
