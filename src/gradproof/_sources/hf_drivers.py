"""The ways to run a Hugging Face model. A finding's script quotes them, so each uses nothing of gradproof."""

from typing import Any

import torch


def in_pieces(model: Any, args: Any, kwargs: Any, ends: Any, sliced: Any, growing: Any, cache: str, key: str) -> Any:
    memory, outputs = None, []
    for start, end in zip([0, *ends], ends, strict=False):
        piece = kwargs | {name: kwargs[name][:, start:end] for name in sliced}
        piece |= {name: kwargs[name][:, :end] for name in growing}
        if "cache_position" in kwargs:
            piece["cache_position"] = torch.arange(start, end, device=model.device)
        output = model(**piece | {cache: memory, "use_cache": True})
        memory = output.get(cache)
        if memory is None:
            raise RuntimeError(f"the model returns no {cache}")
        outputs.append(output[key])
    return {key: torch.cat(outputs, 1)}


def generated(model: Any, args: Any, kwargs: Any, prompt: int, tokens: str, mask: str) -> Any:
    def force_next_token(so_far: Any, scores: Any) -> Any:
        wanted = kwargs[tokens][:, so_far.shape[1], None]
        return torch.full_like(scores, -torch.inf).scatter(1, wanted, 0.0)

    inputs = {name: value for name, value in kwargs.items() if isinstance(value, torch.Tensor)}
    inputs |= {name: inputs[name][:, :prompt] for name in (tokens, mask) if name in inputs}
    inputs.pop("position_ids", None)  # generate() makes its own
    start = {} if tokens == "input_ids" else {"decoder_start_token_id": int(kwargs[tokens][0, 0])}
    generate = model.generate
    if "input_features" in inputs:  # Whisper's own would add a prompt, and cut the result
        from transformers import GenerationMixin

        generate = GenerationMixin.generate.__get__(model)
    output = generate(
        **inputs | start,
        max_new_tokens=kwargs[tokens].shape[1] - prompt,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        use_cache=True,
        logits_processor=[force_next_token],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return {"logits": torch.stack(output.logits, 1)}


def accumulated_like_trainer(model: Any, args: Any, kwargs: Any, micro_batches: Any) -> Any:
    model.zero_grad()
    count = sum((batch["labels"][:, 1:] != -100).sum() for _, batch in micro_batches)
    for _, batch in micro_batches:
        model(**batch, num_items_in_batch=count).loss.backward()
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {"gradient": {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in weights.items()}}
