"""What a Hugging Face model says about itself: its ties and its tokens. Other models say nothing."""

import functools
import re
import sys
from typing import Any, NamedTuple

from torch import nn


class Declared(NamedTuple):
    """Pairs of names within one model: those that must be tied, and those that may be."""

    required: list[list[str]]
    allowed: list[list[str]]


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a model of transformers. That package is not imported for the answer."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(module, base)


def declared_ties(model: Any) -> Declared:
    """Its configuration's ties. Loading drops one for which the checkpoint has two values, as flan-t5's does."""
    if not hasattr(model, "get_expanded_tied_weights_keys"):
        return _declared_before_5(model)
    configured = model.get_expanded_tied_weights_keys(all_submodels=True)
    loaded = getattr(model, "all_tied_weights_keys", configured)
    required = [[source, target] for target, source in configured.items() if target in loaded]
    return Declared(required, [[source, target] for target, source in [*configured.items(), *loaded.items()]])


def _declared_before_5(model: Any) -> Declared:
    """transformers 4 names only the weight that is tied to another, so that other has to be found."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    heads = _heads(model)
    declared = Declared([], [])
    for target in _tied_targets(model, weights) | heads.keys():
        if target in heads and heads[target] is None:
            continue  # the class lists its head even where the configuration unties it
        sharers = [name for name, weight in weights.items() if weight is weights[target] and name != target]
        declared.allowed.extend([source, target] for source in sharers)
        # A head's bias is held by the module around the head too, as in BERT.
        source = heads.get(target) or re.sub(r"[^.]+\.bias$", "bias", target)
        if not sharers and source != target and source in weights:
            declared.required.append([source, target])
    return Declared(sorted(declared.required), sorted(declared.allowed + declared.required))


def _tied_targets(model: nn.Module, weights: dict[str, nn.Parameter]) -> set[str]:
    """The weights that some module lists as tied. Its list holds regular expressions."""
    found = set()
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        for attribute in ("_tied_weights_keys", "_dynamic_tied_weights_keys"):
            for pattern in getattr(module, attribute, None) or ():
                found |= {name for name in weights if name.startswith(prefix) and re.search(pattern, name)}
    return found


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
    size = getattr(model.config.get_text_config(), "vocab_size", 0)
    return tokenizer if tokenizer is not None and size / 2 <= len(tokenizer) else None


def token_ids(model: Any, tokenizer: Any) -> tuple[int | None, set[int]]:
    """The padding token, and the special ones. An unknown word is content, though its token is special."""
    config = None if model is None else model.config.get_text_config()
    kinds = ("pad", "eos", "bos", "sep", "cls", "decoder_start")
    named = [getattr(source, f"{kind}_token_id", None) for kind in kinds for source in (tokenizer, config)]
    ids = [
        each
        for value in named
        for each in (value if isinstance(value, list) else [value])
        if isinstance(each, int) and each >= 0
    ]
    extra = set(getattr(tokenizer, "all_special_ids", ())) - {getattr(tokenizer, "unk_token_id", None)}
    return next(iter(ids), None), set(ids) | extra


@functools.lru_cache(4)
def _local_tokenizer(name: str) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, local_files_only=True)
    except Exception:  # any file may be missing
        return None
