"""What a Hugging Face model says about itself: its ties, its tokens and its classes. Other models say nothing."""

import functools
import re
import sys
from typing import Any, NamedTuple

from torch import nn

_TOKEN_ROLES = ("pad", "eos", "bos", "sep", "cls", "decoder_start")
"""The special tokens, in the order in which they may stand in for padding."""


class DeclaredTies(NamedTuple):
    """Pairs of names within one model: those that must be tied, and those that may be."""

    required: list[list[str]]
    allowed: list[list[str]]


class SpecialTokens(NamedTuple):
    """The ids of the tokens that are not content, and the one among them to pad with."""

    ids: set[int]
    padding: int | None


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a model of transformers. That package is not imported for the answer."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(module, base)


def declared_ties(model: Any) -> DeclaredTies:
    """Its configuration's ties. Loading drops one for which the checkpoint has two values, as flan-t5's does."""
    if not hasattr(model, "get_expanded_tied_weights_keys"):
        return _declared_in_transformers_4(model)
    configured = model.get_expanded_tied_weights_keys(all_submodels=True)
    loaded = getattr(model, "all_tied_weights_keys", configured)
    required = [[source, target] for target, source in configured.items() if target in loaded]
    return DeclaredTies(required, [[source, target] for target, source in [*configured.items(), *loaded.items()]])


def _declared_in_transformers_4(model: Any) -> DeclaredTies:
    """transformers 4 names only the weight that is tied to another, so that other has to be found."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    heads = _heads(model)
    required = []
    allowed = []
    for target in _tied_targets(model, weights) | heads.keys():
        if target in heads and heads[target] is None:
            continue  # the class lists its head even where the configuration unties it
        if sharers := _other_names(target, weights):
            allowed += [[source, target] for source in sharers]
            continue
        # A head's bias is held by the module around the head too, as in BERT.
        source = heads.get(target) or re.sub(r"[^.]+\.bias$", "bias", target)
        if source != target and source in weights:
            required.append([source, target])
    return DeclaredTies(sorted(required), sorted(allowed + required))


def _other_names(name: str, weights: dict[str, nn.Parameter]) -> list[str]:
    return [other for other, weight in weights.items() if weight is weights[name] and other != name]


def _tied_targets(model: nn.Module, weights: dict[str, nn.Parameter]) -> set[str]:
    """The weights that some module lists as tied. Its list holds regular expressions."""
    found = set()
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        for pattern in _tied_patterns(module):
            found |= {name for name in weights if name.startswith(prefix) and re.search(pattern, name)}
    return found


def _tied_patterns(module: nn.Module) -> list[str]:
    fixed = getattr(module, "_tied_weights_keys", None) or ()
    dynamic = getattr(module, "_dynamic_tied_weights_keys", None) or ()
    return [*fixed, *dynamic]


def _heads(model: nn.Module) -> dict[str, str | None]:
    """The name of each output embedding's weight, with that of the input embedding if the two are to be tied."""
    paths = {module: path for path, module in model.named_modules()}
    found: dict[str, str | None] = {}
    parts: list[Any] = list(filter(is_pretrained, model.modules()))
    for part in parts:
        head = part.get_output_embeddings()
        if head in paths and isinstance(getattr(head, "weight", None), nn.Parameter):
            tied = part.config.get_text_config(decoder=True).tie_word_embeddings and not part.config.torchscript
            found[f"{paths[head]}.weight"] = f"{paths[part.get_input_embeddings()]}.weight" if tied else None
    return found


def tokenizer_of(model: Any) -> Any:
    """The tokenizer that was saved beside the model, if it is on this machine."""
    name = getattr(model.config, "name_or_path", "")
    tokenizer = _local_tokenizer(name) if name else None
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", 0)
    # Where its files are missing, transformers may still make one, of little more than the special tokens.
    return tokenizer if tokenizer is not None and len(tokenizer) >= vocabulary / 2 else None


def class_names(model: Any) -> dict[int, str]:
    """A classifier's name for each of its classes."""
    if not is_pretrained(model):
        return {}
    return dict(getattr(model.config, "id2label", None) or {})


def special_tokens(model: Any, tokenizer: Any) -> SpecialTokens:
    """From the tokenizer and from the model's configuration, either of which may be None."""
    config = None if model is None else model.config.get_text_config()
    with_role = [token for role in _TOKEN_ROLES for source in (tokenizer, config) for token in _ids_for(role, source)]
    # An unknown word is content, though its token is special.
    others = set(getattr(tokenizer, "all_special_ids", ())) - {getattr(tokenizer, "unk_token_id", None)}
    return SpecialTokens(set(with_role) | others, padding=with_role[0] if with_role else None)


def _ids_for(role: str, source: Any) -> list[int]:
    """A role may have one token, several, or none, which some write as -1."""
    value = getattr(source, f"{role}_token_id", None)
    listed = value if isinstance(value, list) else [value]
    return [token for token in listed if isinstance(token, int) and token >= 0]


@functools.lru_cache(4)
def _local_tokenizer(name: str) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, local_files_only=True)
    except Exception:  # any file may be missing
        return None
