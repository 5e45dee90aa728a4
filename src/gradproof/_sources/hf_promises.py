"""What a Hugging Face model promises about its forward, by its signature and its config."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn

from gradproof import _torch
from gradproof._sources import hf_facts

_CACHE_KEYWORDS = ("past_key_values", "cache_params", "cache", "state")


@dataclass(frozen=True)
class Promises:
    """Of the model within any wrapper of peft's or torch's.

    Attributes:
        is_causal: No position sees a later one. For an encoder-decoder that is about its decoder.
        cache: The keyword for its cache.
        counts_items: Trainer gives it `num_items_in_batch`, and then does not average over the micro-batches.
    """

    model: Any
    is_causal: bool
    is_two_sided: bool
    generates: bool
    has_attention: bool
    cache: str | None
    counts_items: bool
    tokens: hf_facts.SpecialTokens


def read(module: nn.Module) -> Promises | None:
    """None for any other model."""
    model: Any = _torch.unwrapped(module)
    model = model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model
    if not hf_facts.is_pretrained(model):
        return None
    config, parameters = model.config.get_text_config(decoder=True), inspect.signature(model.forward).parameters
    is_two_sided = "decoder_input_ids" in parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    is_causal = is_two_sided or _is_causal(model, config)
    generates = is_causal and model.can_generate()
    is_trained_on_tokens = generates and not is_two_sided and "labels" in parameters
    return Promises(
        model=model,
        is_causal=is_causal,
        is_two_sided=is_two_sided,
        generates=generates,
        has_attention=bool(getattr(config, "num_attention_heads", None)) and "cache_params" not in parameters,
        cache=next((name for name in _CACHE_KEYWORDS if name in parameters), None),
        counts_items=is_trained_on_tokens and bool(getattr(model, "accepts_loss_kwargs", takes_any)),
        tokens=hf_facts.special_tokens(model, None),
    )


def _is_causal(model: Any, config: Any) -> bool:
    """Families that also have an encoder, as BERT does, are causal only where their config says so."""
    from transformers.models.auto import modeling_auto

    settings = vars(config)
    if settings.get("use_bidirectional_attention") in (True, "all") or settings.get("attn_type") == "bi":
        return False
    for switch in ("is_causal", "causal"):
        if isinstance(settings.get(switch), bool):
            return bool(settings[switch])
    if settings.get("is_decoder"):
        return True
    if config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or "is_decoder" in _own_settings(config):
        return False
    return bool(model.can_generate()) or config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _own_settings(config: Any) -> set[str]:
    """Those that this family declares, beyond what every config has."""
    return set(inspect.signature(type(config).__init__).parameters)
