"""The model's inputs by name, their rows, and the baseline of each."""

import inspect
import numbers
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._explain.lookups import Lookup
from gradproof._report import GradproofError
from gradproof._run import tree
from gradproof._sources import hf_facts

_STRUCTURE = re.compile(r"mask|position_ids|positions|type_ids|segment_ids|labels|lengths|offsets")


class Inputs:
    """Arguments whose tensors can be exchanged by name.

    Attributes:
        tensors: By names such as `args[0]`.
        rows: The size of dim 0 of the first.
        structural: The names of those that arrange the content, as masks and positions do, and keep their values.
    """

    def __init__(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = tree.replace((args, kwargs), Tensor.detach)  # one tensor given twice is two inputs
        self.tensors = dict(tree.tensors(self._args, "args") + tree.tensors(self._kwargs, "kwargs"))
        self._names = {id(tensor): name for name, tensor in self.tensors.items()}
        self.rows = next((len(tensor) for tensor in self.tensors.values() if tensor.ndim), 0)
        if not self.rows:
            raise GradproofError("There is no row to explain. Pass tensors with one row or more along dim 0.")
        self._positional = _positional_names(model)
        self.structural = {
            n for n, tensor in self.tensors.items() if tensor.dtype == torch.bool or _STRUCTURE.search(self.spoken(n))
        }

    def spoken(self, name: str) -> str:
        """A name with the parameter's own in place of `args[0]`."""
        return re.sub(r"^args\[(\d+)\]", lambda m: f"kwargs[{self._positional.get(int(m[1]), m[1])!r}]", name)

    def has_rows(self, name: str) -> bool:
        """Whether an input has an entry for each row, and is not shared by all."""
        return self.tensors[name].shape[:1] == (self.rows,)

    def picked(self, rows: Tensor, values: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Copies of some rows of each input, or of `values` where it has one."""
        tensors = self.tensors | dict(values or {})
        return {n: t[rows.to(t.device)] if self.has_rows(n) else t.clone() for n, t in tensors.items()}

    def arguments(self, tensors: Mapping[str, Tensor]) -> tuple[Any, Any]:
        """The `args` and `kwargs` with these tensors in them."""
        args, kwargs = tree.snapshot((self._args, self._kwargs), lambda tensor: tensors[self._names[id(tensor)]])
        return args, kwargs

    def given_baselines(self, baselines: Any) -> dict[str, Tensor]:
        """The user's baselines, by name and in the inputs' shapes."""
        if isinstance(baselines, Mapping) and not (len(self._args) == 1 and isinstance(self._args[0], Mapping)):
            named = {**{self._positional.get(i): (f"args[{i}]", arg) for i, arg in enumerate(self._args)}}
            named |= {key: (f"kwargs[{key!r}]", value) for key, value in self._kwargs.items()}
            for key in baselines.keys() - named.keys():
                raise GradproofError(f"baselines= names {key!r:.60}, which is not among the inputs {list(named)}.")
            return dict(pair for key, value in baselines.items() for pair in _mirrored(*named[key], value))
        if isinstance(baselines, numbers.Number):
            return {
                n: _like(n, t, baselines)
                for n, t in self.tensors.items()
                if n not in self.structural and self.has_rows(n)
            }
        listed = baselines is None or isinstance(baselines, tuple | list)
        return dict(
            _mirrored("args", self._args, baselines if listed else (baselines, *[None] * (len(self._args) - 1)))
        )


def default_baselines(inputs: Inputs, lookups: Mapping[str, Lookup], model: Any, tokenizer: Any) -> dict[str, Tensor]:
    """Zeros for floats. For what feeds an embedding, the padding token wherever the token is not special."""
    found = {}
    for name, tensor in inputs.tensors.items():
        fed = [(site, lookup) for site, lookup in lookups.items() if name in lookup.inputs]
        if name in inputs.structural or not inputs.has_rows(name):
            continue
        if tensor.is_floating_point():
            found[name] = torch.zeros_like(tensor)
        elif fed:
            owner = pretrained_around(model, fed[0][0])
            padding, special = hf_facts.token_ids(owner, tokenizer or (owner and hf_facts.tokenizer_of(owner)))
            padding = next((index for index in (padding, fed[0][1].padding) if index is not None), 0)
            kept = torch.isin(tensor, torch.tensor(sorted(special), dtype=torch.int64, device=tensor.device))
            found[name] = torch.where(kept, tensor, padding)
    return found


def pretrained_around(model: nn.Module, site: str) -> Any:
    """The outermost Hugging Face model that holds a call site, or None."""
    module: Any = _torch.unwrapped(model)
    for part in site.partition("#")[0].split("."):
        if not isinstance(module, nn.Module) or hf_facts.is_pretrained(module):
            break
        module = getattr(module, part, None)
    return module if isinstance(module, nn.Module) and hf_facts.is_pretrained(module) else None


def _positional_names(model: Callable[..., Any]) -> dict[int, str]:
    try:
        parameters = inspect.signature(
            _torch.unwrapped(model).forward if isinstance(model, nn.Module) else model
        ).parameters
    except (TypeError, ValueError):
        return {}
    return {index: name for index, (name, p) in enumerate(parameters.items()) if p.kind <= p.POSITIONAL_OR_KEYWORD}


def _mirrored(name: str, value: Any, baseline: Any) -> Iterator[tuple[str, Tensor]]:
    if baseline is None:
        return
    if isinstance(value, Tensor):
        yield name, _like(name, value, baseline)
    elif tree.tensors(value):
        ours, theirs = (
            {key: (suffix, part) for suffix, key, part in tree.children(each)} for each in (value, baseline)
        )
        if (
            not theirs
            or not theirs.keys() <= ours.keys()
            or (isinstance(value, tuple | list) and len(ours) != len(theirs))
        ):
            raise GradproofError(
                f"baselines= must mirror {name}, which has {len(ours)} parts. Put None where the default will do."
            )
        for key, (_, part) in theirs.items():
            yield from _mirrored(name + ours[key][0], ours[key][1], part)
    elif name == "args":
        raise GradproofError("The inputs are keyword arguments, so give baselines= as a dict by their names.")


def _like(name: str, tensor: Tensor, baseline: Any) -> Tensor:
    try:
        value = torch.as_tensor(baseline).detach().to(tensor.device).expand_as(tensor)
    except (RuntimeError, TypeError, ValueError) as error:
        what = (
            f"has the shape {list(baseline.shape)}"
            if isinstance(baseline, Tensor)
            else f"is a {type(baseline).__name__}"
        )
        raise GradproofError(
            f"The baseline of {name} {what}. Give a number, or a tensor like its {list(tensor.shape)}."
        ) from error
    if not tensor.is_floating_point() and bool((value.to(tensor.dtype) != value).any()):
        raise GradproofError(f"{name} holds integers, so its baseline must too.")
    return value.to(tensor.dtype)
