"""Words for the tokens and the classes of an explanation. They hold no reference to the model."""

from collections.abc import Mapping
from typing import Any

import torch

from gradproof._explain.inputs import pretrained_around
from gradproof._explain.path import Path
from gradproof._explain.runner import Runner
from gradproof._sources import hf_facts


class Names:
    """Finds, for each site, the integer input that has one entry for each of its tokens."""

    def __init__(self, runner: Runner, path: Path, shapes: Mapping[str, torch.Size], tokenizer: Any) -> None:
        self._sources: dict[str, tuple[torch.Tensor, Any, int | None]] = {}
        self._labels: Mapping[int, str] = {}
        self._vocabulary: Any = None
        self._is_function = runner.target.function is not None
        fed = {name for lookup in runner.lookups.values() for name in lookup.inputs}
        for name, site in path.sites.items():
            inputs = runner.lookups[site].inputs if site in runner.lookups else fed
            options = [t for n, t in runner.inputs.tensors.items() if n in inputs and t.shape[1:] == shapes.get(name)]
            if len(options) == 1 and len(options[0]) == runner.inputs.rows:
                owner = pretrained_around(runner.model, site)
                words = tokenizer or (owner and hf_facts.tokenizer_of(owner))
                self._sources[name] = options[0].cpu().clone(), words, hf_facts.token_ids(owner, words)[0]
                self._vocabulary = words if runner.target.last_position and owner and owner.can_generate() else None
        if hf_facts.is_pretrained(runner.model) and not self._vocabulary:
            self._labels = dict(getattr(runner.model.config, "id2label", None) or {})

    def tokens(self, name: str, row: int) -> list[str | None] | None:
        """The text of each token, and None for padding."""
        if name not in self._sources:
            return None
        ids, tokenizer, padding = self._sources[name]
        listed = ids[row].reshape(-1).tolist()
        return [None if i == padding else str(i) if tokenizer is None else _text(tokenizer, i) for i in listed]

    def label(self, target: int) -> str:
        """The name of a class."""
        if self._vocabulary is not None:
            return repr(self._vocabulary.decode([target]))
        return "the target" if self._is_function else str(self._labels.get(target, f"class {target}"))


def _text(tokenizer: Any, token: int) -> str:
    return str(tokenizer.decode([token]).strip() or tokenizer.convert_ids_to_tokens(token))
