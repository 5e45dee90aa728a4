"""Words for the tokens and the classes of an explanation. They hold no reference to the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradproof._explain.baselines import pretrained_around, tokenizer_for
from gradproof._explain.columns import ColumnNames
from gradproof._explain.runner import LayerRunner
from gradproof._sources import hf_facts

_UNNAMED_CLASS = "LABEL_0"
"""What transformers calls a class that nobody has named."""


@dataclass(frozen=True)
class _TokenIds:
    """The ids behind one site's attributions, and what it takes to spell them."""

    ids: Tensor
    tokenizer: Any
    padding: int | None

    def text(self, token: int) -> str | None:
        if token == self.padding:
            return None
        if self.tokenizer is None:
            return str(token)
        # A token of white space would not show, so it goes by its name in the vocabulary.
        return str(self.tokenizer.decode([token]).strip() or self.tokenizer.convert_ids_to_tokens(token))


@dataclass(frozen=True)
class ExplanationLabels:
    """Spells tokens and classes.

    Attributes:
        token_ids: By the name of an attribution, where it has a number for each token of an input.
        class_names: A classifier's own.
        vocabulary: The tokenizer of a language model, whose classes are its tokens; else None.
        score_name: What to call the target where there are no classes; else None.
        column_names: By the name of an input that is a table.
    """

    token_ids: dict[str, _TokenIds]
    class_names: dict[int, str]
    vocabulary: Any
    score_name: str | None
    column_names: ColumnNames

    def tokens(self, name: str, row: int) -> list[str | None] | None:
        """The text of each token, and None for padding. None as a whole if `name` is not about tokens."""
        found = self.token_ids.get(name)
        if found is None:
            return None
        return [found.text(token) for token in found.ids[row].reshape(-1).tolist()]

    def label(self, target: int) -> str:
        """The name of a class."""
        if self.score_name is not None:
            return self.score_name
        if self.vocabulary is not None:
            return repr(self.vocabulary.decode([target]))
        return str(self.class_names.get(target, f"class {target}"))


def find_labels(
    runner: LayerRunner,
    sites: Mapping[str, str],
    token_shapes: Mapping[str, torch.Size],
    tokenizer: Any,
    column_names: ColumnNames,
) -> ExplanationLabels:
    """`sites` has the call site of each attribution that has one, and `token_shapes` the shape of a row's tokens."""
    token_ids = {}
    vocabulary = None
    for name, site in sites.items():
        ids = _ids_behind(runner, site, token_shapes.get(name))
        if ids is None:
            continue
        pretrained = pretrained_around(runner.model, site)
        own_tokenizer = tokenizer_for(pretrained, tokenizer)
        padding = hf_facts.special_tokens(pretrained, own_tokenizer).padding
        token_ids[name] = _TokenIds(ids.cpu().clone(), own_tokenizer, padding)
        predicts_tokens = runner.target.reads_last_position and pretrained is not None and pretrained.can_generate()
        vocabulary = own_tokenizer if predicts_tokens else None
    class_names = hf_facts.class_names(runner.model) if vocabulary is None else {}
    return ExplanationLabels(token_ids, class_names, vocabulary, _score_name(runner, class_names), column_names)


def _score_name(runner: LayerRunner, class_names: dict[int, str]) -> str | None:
    """A single logit speaks for the positive class, so to call it "class 0" would turn its meaning round."""
    if runner.target.function is not None:
        return "the target"
    if not runner.target.has_one_score:
        return None
    has_own_name = len(class_names) == 1 and class_names.get(0, _UNNAMED_CLASS) != _UNNAMED_CLASS
    return str(class_names[0]) if has_own_name else "the output"


def _ids_behind(runner: LayerRunner, site: str, token_shape: torch.Size | None) -> Tensor | None:
    """The integer input that has one entry for each token of a site, if exactly one has."""
    if site in runner.lookups:
        candidates = runner.lookups[site].inputs
    else:  # a later layer keeps the positions of whichever input was embedded
        candidates = frozenset().union(*(lookup.inputs for lookup in runner.lookups.values()))
    fitting = [name for name in candidates if runner.inputs.tensors[name].shape[1:] == token_shape]
    if len(fitting) == 1 and runner.inputs.has_rows(fitting[0]):
        return runner.inputs.tensors[fitting[0]]
    return None
