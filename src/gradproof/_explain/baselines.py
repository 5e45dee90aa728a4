"""The baseline of each input: the value that stands for its absence, and at which the path starts."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._explain.inputs import NamedInputs
from gradproof._explain.lookups import EmbeddingLookup
from gradproof._report import GradproofError
from gradproof._run import tree
from gradproof._sources import hf_facts


def default_baselines(
    inputs: NamedInputs, lookups: Mapping[str, EmbeddingLookup], model: nn.Module, tokenizer: Any
) -> dict[str, Tensor]:
    """Zeros for floats, and padding for tokens. Integers that feed no embedding have none, and keep their values."""
    baselines = {}
    for name in filter(inputs.is_content, inputs.tensors):
        tensor = inputs.tensors[name]
        site = next((site for site, lookup in lookups.items() if name in lookup.inputs), None)
        if tensor.is_floating_point():
            baselines[name] = torch.zeros_like(tensor)
        elif site is not None:
            baselines[name] = _padded(tensor, lookups[site], pretrained_around(model, site), tokenizer)
    return baselines


def _padded(tokens: Tensor, lookup: EmbeddingLookup, pretrained: Any, tokenizer: Any) -> Tensor:
    """The padding token in place of each token that is not special."""
    known = hf_facts.special_tokens(pretrained, tokenizer_for(pretrained, tokenizer))
    padding = known.padding
    if padding is None:
        padding = lookup.padding or 0
    special = torch.tensor(sorted(known.ids), dtype=torch.int64, device=tokens.device)
    return torch.where(torch.isin(tokens, special), tokens, padding)


def pretrained_around(model: nn.Module, site: str) -> Any:
    """The outermost Hugging Face model that holds a call site, or None."""
    module: object = _torch.unwrapped(model)
    for part in site.partition("#")[0].split("."):
        if not isinstance(module, nn.Module) or hf_facts.is_pretrained(module):
            break
        module = getattr(module, part, None)
    return module if isinstance(module, nn.Module) and hf_facts.is_pretrained(module) else None


def tokenizer_for(pretrained: Any, given: Any) -> Any:
    """The user's tokenizer, or else the one that was saved with the Hugging Face model, or None."""
    if given:
        return given
    return None if pretrained is None else hf_facts.tokenizer_of(pretrained)


def given_baselines(inputs: NamedInputs, baselines: Any) -> dict[str, Tensor]:
    """The user's `baselines=`, by the names of the inputs and in their shapes."""
    if isinstance(baselines, numbers.Number):
        content = filter(inputs.is_content, inputs.tensors)
        return {name: _shaped_like(name, inputs.tensors[name], baselines) for name in content}
    # Where the only argument is a dict, a dict of baselines mirrors that argument.
    takes_one_dict = len(inputs.args) == 1 and isinstance(inputs.args[0], Mapping)
    if isinstance(baselines, Mapping) and not takes_one_dict:
        return _by_parameter_name(inputs, baselines)
    if baselines is not None and not isinstance(baselines, tuple | list):  # a lone one is the first argument's
        baselines = (baselines, *(None for _ in inputs.args[1:]))
    return dict(_mirrored("args", inputs.args, baselines))


def _by_parameter_name(inputs: NamedInputs, baselines: Mapping[Any, Any]) -> dict[str, Tensor]:
    named = {inputs.parameter_names.get(index): (f"args[{index}]", value) for index, value in enumerate(inputs.args)}
    named |= {key: (f"kwargs[{key!r}]", value) for key, value in inputs.kwargs.items()}
    for key in baselines:
        if key not in named:
            raise GradproofError(f"baselines= names {key!r:.60}, which is not among the inputs {list(named)}.")
    found: dict[str, Tensor] = {}
    for key, baseline in baselines.items():
        name, value = named[key]
        found.update(_mirrored(name, value, baseline))
    return found


def _mirrored(name: str, value: Any, baseline: Any) -> Iterator[tuple[str, Tensor]]:
    """Walk an argument and its baseline together, and give the name and the baseline of each tensor."""
    if baseline is None:
        return
    if isinstance(value, Tensor):
        yield name, _shaped_like(name, value, baseline)
    elif tree.tensors(value):
        yield from _mirrored_parts(name, value, baseline)
    elif name == "args":
        raise GradproofError("The inputs are keyword arguments, so give baselines= as a dict by their names.")


def _mirrored_parts(name: str, container: Any, baseline: Any) -> Iterator[tuple[str, Tensor]]:
    parts = {key: (suffix, part) for suffix, key, part in tree.children(container)}
    baseline_parts = {key: part for _, key, part in tree.children(baseline)}
    # A dict may leave keys out. In a shorter tuple, a baseline could easily land on the wrong argument.
    wrong_length = isinstance(container, tuple | list) and len(parts) != len(baseline_parts)
    if not baseline_parts or not baseline_parts.keys() <= parts.keys() or wrong_length:
        raise GradproofError(
            f"baselines= must mirror {name}, which has {len(parts)} parts. Put None where the default will do."
        )
    for key, baseline_part in baseline_parts.items():
        suffix, part = parts[key]
        yield from _mirrored(name + suffix, part, baseline_part)


def _shaped_like(name: str, tensor: Tensor, baseline: Any) -> Tensor:
    """A number or a tensor, with the shape, the dtype and the device of the input `tensor`."""
    try:
        value = torch.as_tensor(baseline).detach().to(tensor.device).expand_as(tensor)
    except (RuntimeError, TypeError, ValueError) as error:
        if isinstance(baseline, Tensor):
            problem = f"has the shape {list(baseline.shape)}"
        else:
            problem = f"is a {type(baseline).__name__}"
        raise GradproofError(
            f"The baseline of {name} {problem}. Give a number, or a tensor like its {list(tensor.shape)}."
        ) from error
    if not tensor.is_floating_point() and bool((value.to(tensor.dtype) != value).any()):
        raise GradproofError(f"{name} holds integers, so its baseline must too.")
    return value.to(tensor.dtype)
