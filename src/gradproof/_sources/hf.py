"""Hugging Face models by name, each with an input that suits it."""

import inspect
import math
import os
from typing import Any

import torch
from torch import Tensor, nn

from gradproof._report import GradproofError

_TEXTS = [
    "A wrong gradient does not crash. The model trains a little worse, and nobody can say why.",
    "The river rose in the night, so the ferry stayed on the far bank until noon.",
]
_BATCH = len(_TEXTS)
_SAMPLE_RATE = 16_000


def load(name: str, dtype: torch.dtype | None, inputs: bool = True) -> tuple[nn.Module, dict[str, Any]]:
    """A model from the hub or a folder, in eval mode, and keyword arguments to call it with. Runs no remote code."""
    try:
        import transformers
    except ImportError as error:
        raise GradproofError("hf: models need transformers. Install it with: pip install 'gradproof[hf]'") from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = os.path.expanduser(name)
    if not name or (name.startswith((".", os.sep)) and not os.path.isdir(name)):
        raise GradproofError(f"There is no folder {name!r}. Write hf:owner/model, or hf: and a saved model's folder.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        architecture = next(iter(config.architectures or ()), "")
        loader = getattr(transformers, architecture, transformers.AutoModel)
        model = loader.from_pretrained(name, dtype=dtype or torch.float32, trust_remote_code=False)
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise GradproofError(
            f"Cannot load hf:{name}. Check the name and the network, or give a folder from save_pretrained(). "
            f"transformers says: {reason}"
        ) from error
    return model.eval(), _inputs(transformers, name, model) if inputs else {}


def load_tokenizer(name: str) -> Any:
    """The tokenizer of a model that `load` has loaded."""
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
    except Exception:
        tokenizer = None
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # made from no files at all
        raise GradproofError(f"hf:{name} has no tokenizer, so it cannot read text. Save one beside the model.")
    return tokenizer


def text_inputs(model: Any, tokenizer: Any, texts: list[str]) -> list[tuple[dict[str, list[int]], bool]]:
    """For each text, the model's keyword arguments, and whether it was cut to the model's length."""
    accepted = inspect.signature(model.forward).parameters
    if "input_ids" not in accepted:
        raise GradproofError(f"{type(model).__name__} does not take text. Use gp.explain on its own kind of input.")
    longest = _shortest(4096, tokenizer.model_max_length, _positions(model.config))
    start = getattr(model.config, "decoder_start_token_id", None) if model.config.is_encoder_decoder else None
    found = []
    for text in texts:
        encoded = tokenizer(text[: 64 * longest], truncation=True, max_length=longest)
        inputs = {key: value for key, value in encoded.items() if key in accepted}
        if start is not None and model.can_generate():
            inputs["decoder_input_ids"] = [start]
        found.append((inputs, len(encoded["input_ids"]) == longest))
    return found


def _positions(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def _shortest(*limits: int | None) -> int:
    """The tightest limit on a length. A model without one says None, 0 or, as XLNet does, -1."""
    return min(limit for limit in limits if limit is not None and limit > 0)


def _inputs(transformers: Any, name: str, model: Any) -> dict[str, Any]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    accepted = inspect.signature(model.forward).parameters
    main = model.main_input_name
    wanted = [main] if isinstance(main, str) else list(main)
    if hasattr(config, "text_config") and hasattr(model, "get_image_features") and not model.can_generate():
        wanted = ["input_ids", "pixel_values"]  # two towers, as in CLIP

    inputs: dict[str, Any] = {}
    for key in wanted:
        if key == "input_ids":
            inputs |= {k: v for k, v in _text(transformers, name, config, generator).items() if k in accepted}
        elif key == "pixel_values":
            inputs[key] = _images(config, generator)
        elif key == "input_values" and not hasattr(config, "num_mel_bins"):
            inputs[key] = _sound(generator)
        elif key in ("input_features", "input_values") and hasattr(config, "num_mel_bins"):
            inputs[key] = _spectrogram(config, generator, time_last=key == "input_features")
        else:
            raise GradproofError(
                f"There is no default input for {type(model).__name__}, which takes {key}. Write a function that "
                "returns (model, args, kwargs), and name it as file.py:function."
            )
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        vocabulary = config.get_text_config(decoder=True).vocab_size
        inputs["decoder_input_ids"] = torch.randint(vocabulary, (len(inputs[wanted[0]]), 8), generator=generator)
    if "use_cache" in accepted:
        inputs["use_cache"] = False
    floats = {key: value for key, value in inputs.items() if isinstance(value, Tensor) and value.is_floating_point()}
    return inputs | {key: value.to(model.dtype) for key, value in floats.items()}


def _text(transformers: Any, name: str, config: Any, generator: torch.Generator) -> dict[str, Tensor]:
    """Two sentences, cut to equal length; random tokens for a model that comes without a tokenizer."""
    text = config.get_text_config()
    longest = _shortest(32, _positions(config))
    try:
        rows = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)(_TEXTS)["input_ids"]
    except Exception:
        rows = [[]]
    length = min(longest, *map(len, rows))
    ids = torch.tensor([row[: length - 1] + row[-1:] for row in rows])
    if len(ids.unique()) < 8 or ids.max() >= text.vocab_size:
        ids = torch.randint(text.vocab_size, (_BATCH, min(longest, 16)), generator=generator)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _images(config: Any, generator: torch.Generator) -> Tensor:
    """Smooth patches of colour with some grain, on the scale of normalised photographs."""
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(vision, "image_size", None) or 224
    size = (size, size) if isinstance(size, int) else tuple(size)
    coarse = torch.randn(_BATCH, getattr(vision, "num_channels", 3), 8, 8, generator=generator)
    smooth: Tensor = nn.functional.interpolate(coarse, size, mode="bicubic")
    return smooth + 0.2 * torch.randn(smooth.shape, generator=generator)


def _sound(generator: torch.Generator) -> Tensor:
    """A second of rising tones over noise."""
    time = torch.arange(_SAMPLE_RATE) / _SAMPLE_RATE
    pitch = 150 * torch.arange(1, _BATCH + 1)[:, None]
    return (2 * math.pi * pitch * (time + time**2)).sin() + 0.3 * torch.randn(_BATCH, len(time), generator=generator)


def _spectrogram(config: Any, generator: torch.Generator, time_last: bool) -> Tensor:
    frames = 2 * config.max_source_positions if hasattr(config, "max_source_positions") else config.max_length
    values = 0.5 * torch.randn(1, config.num_mel_bins, frames, generator=generator)
    return values if time_last else values.mT.contiguous()
