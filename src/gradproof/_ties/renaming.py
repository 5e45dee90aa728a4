"""The change that would make a checkpoint's keys fit a model, such as to strip the "module." that DDP adds."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn

from gradproof._sources import hf_facts

_MOST_PARTS = 4
"""As in "module._orig_mod.base_model.model."."""

_MOST_REPLACED_PARTS = 2

Shapes = Mapping[str, tuple[int, ...] | None]
"""By key. None fits any shape."""


class Renaming(NamedTuple):
    """Takes the parts `old` out of a key and puts `new` in. Each is empty, or ends with a dot."""

    old: str
    new: str
    is_prefix: bool

    def describe(self) -> str:
        """An instruction about a checkpoint."""
        what = "the prefix" if self.is_prefix else "the part"
        if self.old and self.new:
            return f"Replace {what} {self.old!r} of its keys with {self.new!r}"
        if self.old:
            return f"Strip {what} {self.old!r} from its keys"
        return f"Add {what} {self.new!r} to its keys"

    def is_done_by_from_pretrained(self, model: nn.Module) -> bool:
        """Whether the model's own way to load a file makes this change by itself."""
        if not self.old and self.new.removesuffix(".") in getattr(model, "peft_config", ()):
            return True  # PEFT saves an adapter without its name
        if not hf_facts.is_pretrained(model) or not self.is_prefix:
            return False
        prefix = f"{model.base_model_prefix}."
        has_head = model.base_model is not model
        return (self.old, self.new) == (("", prefix) if has_head else (prefix, ""))


class _Cut(NamedTuple):
    """Some parts of a key, and the key without them."""

    parts: str
    rest: str
    is_prefix: bool


def best(saved: Shapes, wanted: Shapes) -> tuple[Renaming, dict[str, str]] | None:
    """The renaming that turns the most `saved` keys into `wanted` ones, with the saved key for each of those."""
    matches: dict[Renaming, dict[str, str]] = defaultdict(dict)
    for renaming, key, name in _candidates(saved, wanted):
        if shapes_fit(saved[key], wanted[name]):
            matches[renaming][name] = key
    return max(matches.items(), key=lambda match: len(match[1]), default=None)


def shapes_fit(a: tuple[int, ...] | None, b: tuple[int, ...] | None) -> bool:
    """Whether a tensor of one shape can be loaded into one of the other."""
    return a is None or b is None or a == b


def _candidates(saved: Shapes, wanted: Shapes) -> Iterator[tuple[Renaming, str, str]]:
    """Each renaming with a key and the name that it makes of it. The simpler come first, and so win a draw."""
    for key in saved:
        yield from ((Renaming(cut.parts, "", cut.is_prefix), key, cut.rest) for cut in _cuts(key) if cut.rest in wanted)
    for name in wanted:
        yield from (
            (Renaming("", cut.parts, cut.is_prefix), cut.rest, name) for cut in _cuts(name) if cut.rest in saved
        )

    prefixes_by_rest = defaultdict(list)
    for name in wanted:
        for cut in _short_prefixes(name):
            prefixes_by_rest[cut.rest].append(cut.parts)
    for key in saved:
        for cut in _short_prefixes(key):
            for prefix in prefixes_by_rest.get(cut.rest, ()):
                yield Renaming(cut.parts, prefix, is_prefix=True), key, prefix + cut.rest


def _cuts(key: str) -> Iterator[_Cut]:
    """Each way to take out a few parts in a row. The last part stays."""
    parts = key.split(".")
    for start in range(len(parts) - 1):
        for stop in range(start + 1, min(start + _MOST_PARTS + 1, len(parts))):
            yield _Cut(".".join(parts[start:stop]) + ".", ".".join(parts[:start] + parts[stop:]), is_prefix=start == 0)


def _short_prefixes(key: str) -> list[_Cut]:
    return [cut for cut in _cuts(key) if cut.is_prefix and cut.parts.count(".") <= _MOST_REPLACED_PARTS]
