"""Shortens the long prefix that wrappers give to a model's names, for the terminal.

`base_model.model.model.layers.0.mlp` becomes `*.layers.0.mlp`, and one line says what the star stands for. The short
name is a glob for the long one, so `allow=` takes it as it is printed.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

_STAR = "*."

_SHORTEST_PREFIX = 15
"""In characters. `model.decoder` is easier to read than a star."""

_LONGEST_NAME = 1000
"""In characters. A trace may hold any text as a name, and the prefixes of a huge one would fill the memory."""

_EVIDENCE_WITH_NAMES = ("sites", "tensor", "reference_site")


def legend(prefix: str) -> str:
    """The line that explains the star."""
    return f"In the names, * stands for {prefix}"


def choose(names: Collection[str], text: str) -> str | None:
    """The prefix whose removal shortens `text` most, if one is worth its legend. `names` are all that the model has."""
    if _STAR in text:  # the user's own glob would look like one of ours
        return None
    counts = Counter(prefix for name in names for prefix in _prefixes(name))
    # What only a few names share says where in the model they are, which is what the reader wants to see.
    common = [prefix for prefix, count in counts.items() if 2 * count > len(names)]
    savings = {prefix: len(text) - len(shorten(text, prefix)) - len(legend(prefix)) for prefix in sorted(common)}
    usable = [prefix for prefix in savings if savings[prefix] > 0 and not _is_ambiguous(prefix, names)]
    return max(usable, key=savings.__getitem__, default=None)


def _prefixes(name: str) -> Iterator[str]:
    """Those that leave a module with its weight, and a list of layers with its index."""
    parts = name[:_LONGEST_NAME].split(".")
    for length in range(1, len(parts) - 1):
        if parts[length].partition("#")[0].isdigit():
            return
        if len(prefix := ".".join(parts[:length])) >= _SHORTEST_PREFIX:
            yield prefix


def _is_ambiguous(prefix: str, names: Collection[str]) -> bool:
    """Whether a short name, read as a glob, would also match another name."""
    for name in names:
        for dot in re.finditer(r"\.", name[:_LONGEST_NAME]):
            other = prefix + name[dot.start() :]
            if other != name and other in names:
                return True
    return False


def shorten(text: str, prefix: str) -> str:
    """A name in quotes stays whole: it is a key of a checkpoint, or something to type."""
    return re.sub(rf"""(?<![\w./'"-]){re.escape(prefix)}\.(?=\w)""", _STAR, text)


def names_in(report: Mapping[str, Any]) -> set[str]:
    """The modules and weights that a report knows of."""
    names = {site["site"] for site in report["sites"]}
    names |= {row["name"] for row in report["coverage"] if row["part"] in ("site", "weight", "buffer")}
    for finding in (*report["findings"], *report["warnings"]):
        names |= {finding["site"], *finding["names"], *finding["evidence"].get("sites", ())}
    return {name for name in names if name}


def shortened(report: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """A copy of a report's data with short names wherever the terminal shows some."""
    findings = {key: [_short_finding(each, prefix) for each in report[key]] for key in ("findings", "warnings")}
    return _with_short(report, ("summary", "notes"), prefix) | findings


def _short_finding(finding: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    evidence = _with_short(finding["evidence"], _EVIDENCE_WITH_NAMES, prefix)
    return _with_short(finding, ("message", "site", "names"), prefix) | {"evidence": evidence}


def _with_short(data: Mapping[str, Any], keys: tuple[str, ...], prefix: str) -> dict[str, Any]:
    return {key: _short(value, prefix) if key in keys else value for key, value in data.items()}


def _short(value: Any, prefix: str) -> Any:
    if isinstance(value, list | tuple):
        return [_short(each, prefix) for each in value]
    return shorten(value, prefix) if isinstance(value, str) else value
