"""Whether `from_pretrained` filled a model. It draws what it does not find at random, and only logs that."""

import re
from collections.abc import Mapping
from typing import Any

from gradproof._report import GradproofError
from gradproof._report.words import counted, listing

_OPTIONAL_PART = re.compile(r"(^|\.)(pooler|masked_spec_embed|mask_token)(\.|$)")
"""Parts of a base model that only some tasks use, and that checkpoints for the others lack."""

_REASON_CHARACTERS = 300


def reason(error: Exception) -> str:
    """The start of another library's error, on one line."""
    return " ".join(str(error).split())[:_REASON_CHARACTERS]


def review(name: str, model: Any, loading_info: Mapping[str, Any]) -> list[str]:
    """Notes on a fresh task head, and on saved weights that were ignored.

    Raises:
        GradproofError: Any other weight was not loaded, so a check would be about random numbers.
    """
    missing_keys = set(loading_info["missing_keys"])
    learned = _learned_names(model)
    missing = [key for key in learned if key in missing_keys]
    ignored = sorted(loading_info["unexpected_keys"])
    lost = [key for key in missing if not _is_head(key, model) or _saved_as(key, ignored)]
    if lost:
        raise GradproofError(
            f"hf:{name} leaves {len(lost)} of the model's {counted(len(learned), 'weight')} random: {listing(lost)}. "
            f"{_way_out(lost[0], ignored)}"
        )
    notes = []
    if missing:
        notes.append(f"hf:{name} has no values for {listing(missing)}, so those are random.")
    if ignored:
        notes.append(f"hf:{name} holds weights that the model does not use: {listing(ignored)}.")
    return notes


def _learned_names(model: Any) -> list[str]:
    """The parameters and the running statistics. Other buffers are computed from the configuration."""
    statistics = [key for key, _ in model.named_buffers() if key.endswith(("running_mean", "running_var"))]
    return [key for key, _ in model.named_parameters()] + statistics


def _is_head(key: str, model: Any) -> bool:
    if _OPTIONAL_PART.search(key):
        return True
    if model.base_model is not model:
        return not key.startswith(f"{model.base_model_prefix}.")
    # A model such as T5 has its head beside its other parts.
    return model.get_submodule(key.rpartition(".")[0]) is model.get_output_embeddings()


def _saved_as(key: str, ignored: list[str]) -> str | None:
    """The ignored key that is this one behind a prefix."""
    return next((saved for saved in ignored if saved.endswith(f".{key}")), None)


def _way_out(key: str, ignored: list[str]) -> str:
    if saved := _saved_as(key, ignored):
        return (
            f"Its keys have the prefix {saved.removesuffix(key)!r}. Strip that, or save the model without its wrapper."
        )
    if ignored:
        return f"It has keys such as {ignored[0]!r} instead. Rename them, or mend its config.json."
    return "Save the whole model with save_pretrained(), or mend its config.json."
