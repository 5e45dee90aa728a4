"""A peft adapter's folder: which base model it needs, and that model with the adapter on it.

peft's own `AutoPeftModel` is not used. It imports a library that the folder names, and only warns of missing weights.
"""

import os
import warnings
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradproof._report import GradproofError
from gradproof._report.words import counted, listing
from gradproof._sources.hf_loading import reason

CONFIG_FILE = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_SAVE_AGAIN = "Save the adapter again with save_pretrained()."

_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_TASKS_WITH_LABELS = ("SEQ_CLS", "TOKEN_CLS", None)


@dataclass(frozen=True)
class Adapter:
    """What the folder holds.

    Attributes:
        config: peft's.
        shapes: Of the saved tensors, by the names that the base model would give them.
    """

    folder: str
    config: Any
    shapes: dict[str, tuple[int, ...]]

    @property
    def base(self) -> str:
        """The base model's id on the hub, or its folder."""
        return os.path.expanduser(str(self.config.base_model_name_or_path))

    @property
    def class_name(self) -> str | None:
        """The class in transformers that it was made for, which may have another head than the base's files."""
        mapping = self.config.auto_mapping
        saved = mapping.get("base_model_class") if isinstance(mapping, dict) else None
        return _AUTO_CLASSES.get(self.config.task_type) or (saved if isinstance(saved, str) else None)


def is_adapter(name: str) -> bool:
    """Whether it is a folder that peft has written."""
    return any(os.path.isfile(os.path.join(name, file)) for file in (CONFIG_FILE, *_WEIGHT_FILES))


def read(folder: str) -> Adapter:
    """The adapter in a folder, without its base model."""
    config = _read_config(folder)
    shapes = {_name_in_base(key): tuple(tensor.shape) for key, tensor in _read_weights(folder).items()}
    adapter = Adapter(folder, config, shapes)
    if is_adapter(adapter.base):
        raise GradproofError(
            f"The base model of hf:{folder}, {adapter.base}, is an adapter too. Set base_model_name_or_path in "
            f"{CONFIG_FILE} to a whole model."
        )
    return adapter


def _peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise GradproofError("An adapter's folder needs peft. Install it with: pip install peft") from error
    return peft


def _read_config(folder: str) -> Any:
    peft = _peft()
    path = os.path.join(folder, CONFIG_FILE)
    if not os.path.isfile(path):  # peft would look for it on the hub
        raise GradproofError(f"hf:{folder} has an adapter's weights, but no {CONFIG_FILE}. {_SAVE_AGAIN}")
    try:
        config = peft.PeftConfig.from_pretrained(folder)
    except Exception as error:
        raise GradproofError(
            f"{path} is damaged, or from a newer peft. {_SAVE_AGAIN} peft says: {type(error).__name__}: {reason(error)}"
        ) from error
    for key in ("peft_type", "base_model_name_or_path"):
        if not isinstance(getattr(config, key), str) or not getattr(config, key):
            raise GradproofError(f"{path} names no {key}. Fill that in, or save the adapter again.")
    if getattr(config, "megatron_config", None):
        config.megatron_config = None  # peft would import a module that the file names; transformers needs none
    return config


def _read_weights(folder: str) -> dict[str, Tensor]:
    """peft reads a `.bin` file with `weights_only=True`."""
    if not any(os.path.isfile(os.path.join(folder, file)) for file in _WEIGHT_FILES):  # or it would ask the hub
        raise GradproofError(f"hf:{folder} has no {_WEIGHT_FILES[0]}, which holds the adapter's weights. {_SAVE_AGAIN}")
    unreadable = f"The adapter's weights in {folder} are damaged, or hold more than tensors. {_SAVE_AGAIN}"
    try:
        weights = _peft().load_peft_weights(folder, device="cpu")
    except Exception as error:  # torch's own message would advise unpickling the file
        raise GradproofError(unreadable) from error
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise GradproofError(unreadable)
    return weights


def _name_in_base(key: str) -> str:
    return key.removeprefix("base_model.").removeprefix("model.").replace(".base_layer.", ".")


def other_vocabulary(adapter: Adapter, base: Any) -> int | None:
    """The number of tokens, if some were added for the training. peft then saves the whole embedding."""
    embedding = getattr(base.get_input_embeddings(), "weight", None) if base.main_input_name == "input_ids" else None
    return next((rows for weight, rows in _other_row_counts(adapter, base) if weight is embedding), None)


def other_label_count(adapter: Adapter, base: Any) -> int | None:
    """The number of classes, if the adapter brings a head for another number. No config records it."""
    if adapter.config.task_type not in _TASKS_WITH_LABELS:
        return None
    counts = _other_row_counts(adapter, base)
    return next((rows for weight, rows in counts if len(weight) == base.config.num_labels), None)


def _other_row_counts(adapter: Adapter, base: Any) -> list[tuple[Tensor, int]]:
    """The base's weights that the adapter replaces with longer or shorter ones, each with its new length."""
    saved = [(weight, adapter.shapes.get(name)) for name, weight in base.named_parameters(remove_duplicate=False)]
    return [(weight, shape[0]) for weight, shape in saved if shape and weight.ndim and shape[0] != len(weight)]


def attach(adapter: Adapter, base: Any) -> Any:
    """The base model with the adapter on it. The adapter is trainable, and the rest is frozen."""
    try:
        model, loading = _load_onto(base, adapter)
    except Exception as error:
        raise GradproofError(
            f"The adapter hf:{adapter.folder} does not fit {adapter.base}. Check that {CONFIG_FILE} and the weights "
            f"are from one run, on that model. peft says: {type(error).__name__}: {reason(error)}"
        ) from error
    if missing := loading.missing_keys:
        raise GradproofError(
            f"hf:{adapter.folder} has no values for {counted(len(missing), 'weight')} of the adapter: "
            f"{listing(missing, 2)}. {_way_out(loading.unexpected_keys)}"
        )
    if unused := loading.unexpected_keys:
        raise GradproofError(
            f"hf:{adapter.folder} holds {counted(len(unused), 'weight')} that the adapter has no place for: "
            f"{listing(unused, 2)}. Check target_modules and base_model_name_or_path in {CONFIG_FILE}."
        )
    return model


def _load_onto(base: Any, adapter: Adapter) -> tuple[Any, Any]:
    """The steps of `PeftModel.from_pretrained`, which does not return the keys that it missed."""
    config = adapter.config
    # A saved prompt is the output of its encoder, which peft would build anew for training.
    config.inference_mode = config.is_prompt_learning
    renames = None if config.is_prompt_learning else getattr(base, "_checkpoint_conversion_mapping", None)
    with warnings.catch_warnings(action="ignore"):  # of those keys, and of settings that peft corrects itself
        model = _peft().get_peft_model(base, config)
        loading = model.load_adapter(
            adapter.folder, "default", is_trainable=True, torch_device="cpu", key_mapping=renames
        )
    if config.is_prompt_learning:
        model.prompt_encoder.requires_grad_(True)
    return model, loading


def _way_out(unused: list[str]) -> str:
    if unused:
        return f"It has keys such as {unused[0]!r} instead. Save the model without its wrapper, or rename them."
    return _SAVE_AGAIN


def loading_code(model: Any, folder: str) -> list[str]:
    """Lines of a script that load what `attach` has made, into `model`."""
    base = model.get_base_model()
    kind = type(base).__name__
    head = f", num_labels={base.config.num_labels}, ignore_mismatched_sizes=True"
    lines = ["from peft import PeftModel", f"from transformers import {kind}", ""]
    lines.append(f"model = {kind}.from_pretrained({base.name_or_path!a}{head if 'Classification' in kind else ''})")
    if base.main_input_name == "input_ids":
        lines.append(f"model.resize_token_embeddings({base.config.get_text_config().vocab_size})")
    is_trainable = not model.active_peft_config.is_prompt_learning
    return [*lines, f"model = PeftModel.from_pretrained(model, {folder!a}, is_trainable={is_trainable})"]
