"""Hugging Face models by name, each with an input that suits it."""

import inspect
import math
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradproof._report import GradproofError
from gradproof._sources import hf_adapters, hf_facts, hf_loading

_TEXTS = [
    "A wrong gradient does not crash. The model trains a little worse, and nobody can say why.",
    "The river rose in the night, so the ferry stayed on the far bank until noon.",
]
_BATCH = len(_TEXTS)

_LONGEST_TEXT = 4096
"""In tokens, for the user's own texts."""

_MOST_CHARACTERS_PER_TOKEN = 64
"""A text is cut before it is tokenized, so that a huge one costs no time."""

# The default inputs.
_LONGEST_SAMPLE = 32
_FEWEST_DISTINCT_TOKENS = 8
_RANDOM_TOKENS = 16
_DECODER_TOKENS = 8
_IMAGE_SIZE = 224
_PATCHES_PER_SIDE = 8
_IMAGE_GRAIN = 0.2
_SAMPLE_RATE = 16_000
_LOWEST_PITCH = 150
_SOUND_NOISE = 0.3


class EncodedText(NamedTuple):
    """The model's keyword arguments for one text, and whether that was cut to the model's length."""

    inputs: dict[str, list[int]]
    was_cut: bool


def load(
    name: str, dtype: torch.dtype | None, inputs: bool = True, notes: list[str] | None = None
) -> tuple[nn.Module, dict[str, Any]]:
    """A model from the hub or a folder, in eval mode, and keyword arguments to call it with. Runs no remote code.

    A peft adapter's folder gives its base model with the adapter on it. What the user should know of the weights is
    added to `notes`.
    """
    _prepare_transformers()
    name = os.path.expanduser(name)
    if not name or (name.startswith((".", os.sep)) and not os.path.isdir(name)):
        raise GradproofError(f"There is no folder {name!r}. Write hf:owner/model, or hf: and a saved model's folder.")
    model, remarks = _load_adapted(name, dtype) if hf_adapters.is_adapter(name) else _load_whole(name, dtype)
    if notes is not None:
        notes += remarks
    return model.eval(), _default_inputs(name, _without_adapter(model)) if inputs else {}


def _load_whole(name: str, dtype: torch.dtype | None) -> tuple[Any, list[str]]:
    """The model, and the notes on its weights."""
    try:
        model, loading_info = _from_pretrained(name, dtype)
    except Exception as error:
        raise GradproofError(
            f"Cannot load hf:{name}. Check the name and the network, or give a folder from save_pretrained(). "
            f"transformers says: {hf_loading.reason(error)}"
        ) from error
    return model, hf_loading.review(name, model, loading_info)


def _load_adapted(folder: str, dtype: torch.dtype | None) -> tuple[Any, list[str]]:
    """The base model with the adapter on it, and the notes on the base's weights."""
    adapter = hf_adapters.read(folder)
    base, loading_info = _load_base(adapter, dtype)
    missing = [key for key in loading_info["missing_keys"] if key not in adapter.shapes]
    remarks = hf_loading.review(adapter.base, base, loading_info | {"missing_keys": missing})
    if labels := hf_adapters.other_label_count(adapter, base):
        del base  # so that two are never held
        base, _ = _load_base(adapter, dtype, num_labels=labels, ignore_mismatched_sizes=True)
    if tokens := hf_adapters.other_vocabulary(adapter, base):
        base.resize_token_embeddings(tokens, mean_resizing=False)
    return hf_adapters.attach(adapter, base), remarks


def _load_base(adapter: hf_adapters.Adapter, dtype: torch.dtype | None, **options: Any) -> tuple[Any, Any]:
    try:
        return _from_pretrained(adapter.base, dtype, adapter.class_name, adapter.config.revision, **options)
    except Exception as error:
        raise GradproofError(
            f"Cannot load {adapter.base}, the base model of the adapter hf:{adapter.folder}. Check the network, or set "
            f"base_model_name_or_path in {hf_adapters.CONFIG_FILE} to where it is now. "
            f"transformers says: {hf_loading.reason(error)}"
        ) from error


def _from_pretrained(
    name: str, dtype: torch.dtype | None, class_name: str | None = None, revision: str | None = None, **options: Any
) -> tuple[Any, Any]:
    """The model, and what transformers says of its keys. The class is by default the one that saved it."""
    import transformers

    source = {"revision": revision or "main", "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(name, **source)
    architecture = class_name or next(iter(config.architectures or ()), "")
    loader = getattr(transformers, architecture, transformers.AutoModel)
    model, loading_info = loader.from_pretrained(
        name, dtype=dtype or torch.float32, output_loading_info=True, **source, **options
    )
    return model, loading_info


def _without_adapter(model: Any) -> Any:
    """peft's wrapper takes any keyword, so only the model within says which it really takes."""
    return model if hf_facts.is_pretrained(model) else model.get_base_model()


def loading_code(name: str, model: Any) -> str:
    """Code that loads what `load` has loaded, without gradproof."""
    if not hf_facts.is_pretrained(model):
        lines = hf_adapters.loading_code(model, os.path.expanduser(name))
        return "\n".join([*lines, f"model.train({model.training})"])
    kind = type(model).__name__
    loading = f"model = {kind}.from_pretrained({model.name_or_path!a}).train({model.training})"
    return f"from transformers import {kind}\n\n{loading}"


def _prepare_transformers() -> None:
    try:
        import transformers
        from transformers import dynamic_module_utils
    except ImportError as error:
        raise GradproofError("hf: models need transformers. Install it with: pip install 'gradproof[hf]'") from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Some adapters make peft load a second model. Refuse its code too, where transformers would ask the user.
    dynamic_module_utils.TIME_OUT_REMOTE_CODE = 0


def _saved_tokenizer(name: str, model: Any) -> Any:
    """An adapter that was saved without a tokenizer uses that of its base model."""
    import transformers

    if hf_adapters.is_adapter(name) and not os.path.isfile(os.path.join(name, "tokenizer_config.json")):
        name = model.name_or_path
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: str, model: Any) -> Any:
    """The tokenizer of a model that `load` has loaded."""
    try:
        tokenizer = _saved_tokenizer(os.path.expanduser(name), model)
    except Exception:
        tokenizer = None
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # made from no files at all
        raise GradproofError(f"hf:{name} has no tokenizer, so it cannot read text. Save one beside the model.")
    return tokenizer


def text_inputs(model: Any, tokenizer: Any, texts: list[str]) -> list[EncodedText]:
    """Each text as the model takes it. A model that generates from an encoder is asked for its first token."""
    model = _without_adapter(model)
    accepted = inspect.signature(model.forward).parameters
    if "input_ids" not in accepted:
        raise GradproofError(f"{type(model).__name__} does not take text. Use gp.explain on its own kind of input.")
    longest = _shortest(_LONGEST_TEXT, tokenizer.model_max_length, _positions(model.config))
    start = getattr(model.config, "decoder_start_token_id", None) if model.config.is_encoder_decoder else None
    found = []
    for text in texts:
        encoded = tokenizer(text[: _MOST_CHARACTERS_PER_TOKEN * longest], truncation=True, max_length=longest)
        inputs = {key: value for key, value in encoded.items() if key in accepted}
        if start is not None and model.can_generate():
            inputs["decoder_input_ids"] = [start]
        found.append(EncodedText(inputs, was_cut=len(encoded["input_ids"]) == longest))
    return found


def _positions(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def _shortest(*limits: int | None) -> int:
    """The tightest limit on a length. A model without one says None, 0 or, as XLNet does, -1."""
    return min(limit for limit in limits if limit is not None and limit > 0)


def inputs_for(model: Any) -> dict[str, Any]:
    """The default inputs for a model that the user has loaded, on its device."""
    inputs = _default_inputs(model.name_or_path, model)
    return {key: value.to(model.device) if isinstance(value, Tensor) else value for key, value in inputs.items()}


def _default_inputs(name: str, model: Any) -> dict[str, Any]:
    """Keyword arguments with the kinds of input that the model takes, the same on every run."""
    generator = torch.Generator().manual_seed(0)
    accepted = inspect.signature(model.forward).parameters
    main_names = _main_input_names(model)
    inputs: dict[str, Any] = {}
    for key in main_names:
        if key == "input_ids":
            text = _text(name, model, generator)
            inputs |= {keyword: text[keyword] for keyword in text if keyword in accepted}
        else:
            inputs[key] = _signal(key, model, generator).to(model.dtype)
    if model.config.is_encoder_decoder and "decoder_input_ids" in accepted:
        vocabulary = model.config.get_text_config(decoder=True).vocab_size
        rows = len(inputs[main_names[0]])
        inputs["decoder_input_ids"] = torch.randint(vocabulary, (rows, _DECODER_TOKENS), generator=generator)
    if "use_cache" in accepted:
        inputs["use_cache"] = False
    return inputs


def _main_input_names(model: Any) -> list[str]:
    if hasattr(model.config, "text_config") and hasattr(model, "get_image_features") and not model.can_generate():
        return ["input_ids", "pixel_values"]  # two towers, as in CLIP
    main = model.main_input_name
    return [main] if isinstance(main, str) else list(main)


def _signal(key: str, model: Any, generator: torch.Generator) -> Tensor:
    """The float input that is called `key`."""
    if key == "pixel_values":
        return _images(model.config, generator)
    if key in ("input_features", "input_values") and hasattr(model.config, "num_mel_bins"):
        return _spectrogram(model.config, generator, time_last=key == "input_features")
    if key == "input_values":
        return _sound(generator)
    raise GradproofError(
        f"There is no default input for {type(model).__name__}, which takes {key}. Write a function that returns "
        "(model, args, kwargs), and name it as file.py:function."
    )


def _text(name: str, model: Any, generator: torch.Generator) -> dict[str, Tensor]:
    """Two sentences, cut to equal length; random tokens for a model that comes without a tokenizer."""
    vocabulary = model.config.get_text_config().vocab_size
    longest = _shortest(_LONGEST_SAMPLE, _positions(model.config))
    try:
        rows = _saved_tokenizer(name, model)(_TEXTS)["input_ids"]
    except Exception:  # any file may be missing
        rows = [[]]
    length = min(longest, *map(len, rows))
    ids = torch.tensor([row[: length - 1] + row[-1:] for row in rows])  # the last token may be the end token
    # A tokenizer that was made from no files knows no word, and one of another model gives ids beyond the table.
    if len(ids.unique()) < _FEWEST_DISTINCT_TOKENS or ids.max() >= vocabulary:
        ids = torch.randint(vocabulary, (_BATCH, min(longest, _RANDOM_TOKENS)), generator=generator)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _images(config: Any, generator: torch.Generator) -> Tensor:
    """Smooth patches of colour with some grain, on the scale of normalised photographs."""
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(vision, "image_size", None) or _IMAGE_SIZE
    size = (size, size) if isinstance(size, int) else tuple(size)
    channels = getattr(vision, "num_channels", 3)
    coarse = torch.randn(_BATCH, channels, _PATCHES_PER_SIDE, _PATCHES_PER_SIDE, generator=generator)
    smooth: Tensor = nn.functional.interpolate(coarse, size, mode="bicubic")
    return smooth + _IMAGE_GRAIN * torch.randn(smooth.shape, generator=generator)


def _sound(generator: torch.Generator) -> Tensor:
    """A second of rising tones over noise."""
    time = torch.arange(_SAMPLE_RATE) / _SAMPLE_RATE
    pitch = _LOWEST_PITCH * torch.arange(1, _BATCH + 1)[:, None]
    tones = (2 * math.pi * pitch * (time + time**2)).sin()
    return tones + _SOUND_NOISE * torch.randn(_BATCH, len(time), generator=generator)


def _spectrogram(config: Any, generator: torch.Generator, time_last: bool) -> Tensor:
    """Noise of the one length that such a model takes. Whisper's first layers halve the number of frames."""
    frames = 2 * config.max_source_positions if hasattr(config, "max_source_positions") else config.max_length
    values = 0.5 * torch.randn(1, config.num_mel_bins, frames, generator=generator)
    return values if time_last else values.mT.contiguous()
