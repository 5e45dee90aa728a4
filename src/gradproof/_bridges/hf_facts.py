"""What a Hugging Face model says about itself: its ties and its tokens. Other models say nothing."""

import functools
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
    configured = model.get_expanded_tied_weights_keys(all_submodels=True)
    loaded = getattr(model, "all_tied_weights_keys", configured)
    required = [[source, target] for target, source in configured.items() if target in loaded]
    return Declared(required, [[source, target] for target, source in [*configured.items(), *loaded.items()]])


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
