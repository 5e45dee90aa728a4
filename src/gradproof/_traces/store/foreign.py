"""Dumps that other tools write: OLMo's folders of `.pt` files, and flat files of named outputs."""

import functools
import os
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import torch
from torch import Tensor

from gradproof import _torch
from gradproof._report import GradproofError
from gradproof._run import layout, memory, pickles
from gradproof._run.capture import Boundary
from gradproof._run.model import Call, MicroBatch, Port, Run
from gradproof._run.sites import natural
from gradproof._run.values import Value
from gradproof._traces.store import folder

MAX_CALLS = 100_000

_OLMO_STEP = re.compile(r"step([0-9]{1,18})")
_OLMO_FILE = re.compile(r"model(?:\.(.+))?_([0-9]{1,9})_output\.pt")


class _OlmoOutput(NamedTuple):
    """Stands in for OLMo's own class, so that reading a dump imports nothing."""

    logits: Any
    attn_key_values: Any = None
    hidden_states: Any = None


class Olmo:
    """The files that OLMo's trainer saves with `module_outputs_save_steps`."""

    detail = "full"

    def __init__(self, root: Path, places: dict[int, Path]) -> None:
        self._root, self._places = root, places
        self.steps = sorted(places)

    @classmethod
    def find(cls, root: Path) -> "Olmo | None":
        """Accepts the run's folder, its `traces` folder, or the folder of one step."""
        parent = root / "traces" if (root / "traces").is_dir() else root
        places = [*(path for path in parent.iterdir() if path.is_dir()), root]
        found = {int(m[1]): path for path in places if (m := _OLMO_STEP.fullmatch(path.resolve().name))}
        return cls(root, found) if found else None

    def read(self, number: int) -> Run:
        """One step. `k` counts on through the micro-batches, so the calls are dealt out among them."""
        place = self._places[number]
        matches = [match for name in os.listdir(place) if (match := _OLMO_FILE.fullmatch(name))]
        if not 0 < len(matches) <= MAX_CALLS:
            raise GradproofError(f"{place} must hold 1 to {MAX_CALLS:,} files named like model.norm_0_output.pt.")
        calls: dict[str, dict[Any, Call]] = {}
        for match in sorted(matches, key=lambda match: int(match[2])):
            path = ".".join(part for part in (match[1] or "").split(".") if part not in _torch.WRAPPER_NAMES)
            call = self._call(path, place / match[0])
            # A wrapper, or recomputation in the backward, saves the same call again.
            calls.setdefault(path, {}).setdefault(tuple(port.value.digest for port in call.ports), call)
        batches = _dealt_out({path: list(found.values()) for path, found in calls.items()})
        return Run(number, batches, ordered=False, complete=False)

    def _call(self, path: str, output_file: Path) -> Call:
        """OLMo saves each module's output, and beside it the first of its inputs."""
        call, input_file = Call(path), output_file.with_name(output_file.name.removesuffix("output.pt") + "input.pt")
        call.outputs, call.output_layout = self._ports(output_file, "output")
        call.inputs, first = self._ports(input_file, "args[0]")
        call.input_layout = {"tuple": [{"tuple": [first] if call.inputs else []}, {"dict": []}]}
        return call

    def _ports(self, path: Path, name: str) -> Boundary:
        folder.require_inside(self._root, path)
        found: dict[str, Tensor] = {}
        shape = layout.flatten(_load(path), name, found)

        def again(key: str) -> Tensor:
            tensors: dict[str, Tensor] = {}
            layout.flatten(_load(path), name, tensors)
            return tensors[key]

        keys = [key for key, tensor in found.items() if tensor.numel() and _torch.is_dense(tensor)]
        return Boundary({key: Port(_described(path, functools.partial(again, key))) for key in keys}, shape)


class Flat:
    """One `.safetensors` or `.npz` file that maps call sites to their outputs."""

    detail = "full"

    def __init__(self, path: Path) -> None:
        self._path, self._is_npz = path, path.suffix.lower() == ".npz"
        self.steps = [0]
        self._keys: list[str] = self._with_file(lambda file: list(file.keys()))
        if not 0 < len(self._keys) <= MAX_CALLS:
            raise GradproofError(f"{path} must hold 1 to {MAX_CALLS:,} arrays, each named after a module.")

    def read(self, number: int) -> Run:
        """The only step. An `.npz` keeps the order of writing, which counts unless it is merely alphabetical."""
        calls: dict[str, list[Call]] = {}
        for key in self._keys:
            value = _described(self._path, functools.partial(self._tensor, key))
            call = Call(key.replace("/", "."), outputs={"output": Port(value)}, output_layout={"tensor": "output"})
            calls.setdefault(call.path, []).append(call)
        for found in calls.values():
            found.sort(key=lambda call: natural(call.site))
        ordered = self._is_npz and self._keys not in (sorted(self._keys), sorted(self._keys, key=natural))
        return Run(number, [_nested(calls)], ordered=ordered, complete=False)

    def _tensor(self, key: str) -> Tensor:
        result: Tensor = self._with_file(lambda file: _from_numpy(file, key) if self._is_npz else file.get_tensor(key))
        return result

    def _with_file(self, use: Callable[[Any], Any]) -> Any:
        try:
            if self._is_npz and not zipfile.is_zipfile(self._path):
                raise ValueError("it is cut short, or is not an archive from numpy.savez")
            opened = (
                np.load(self._path, allow_pickle=False) if self._is_npz else safetensors.safe_open(self._path, "pt")
            )
            with opened as file:
                return use(file)
        except GradproofError:
            raise
        except Exception as error:  # zip, zlib and numpy each have errors of their own
            raise folder.damaged(self._path, error) from error


def _described(path: Path, load: Callable[[], Tensor]) -> Value:
    try:
        return Value.loaded_by(load)
    except (RuntimeError, TypeError) as error:
        raise folder.damaged(path, error) from error


def _from_numpy(file: Any, key: str) -> Tensor:
    size = max(info.file_size for info in file.zip.infolist() if info.filename in (key, f"{key}.npy"))
    if size > 2**24 and size > (memory.available(torch.device("cpu")) or size) / 4:
        raise ValueError(f"{key!r:.60} unpacks to {size / 2**30:.1f} GiB, more than the memory has room for")
    array = file[key]
    if array.dtype == np.dtype("V2"):  # how NumPy saves JAX's bfloat16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.kind not in "biufc":
        raise GradproofError(f"The array {key!r:.60} in {file.zip.filename} does not hold numbers. Leave it out.")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _load(path: Path) -> Any:
    try:
        return pickles.load(path, [(_OlmoOutput, "olmo.model.OLMoOutput")])
    except Exception as error:  # the unpickler raises whatever the bytes lead it to
        raise folder.damaged(
            path, "it is cut short, or holds objects other than tensors, which are never loaded"
        ) from error


def _dealt_out(calls: dict[str, list[Call]]) -> list[MicroBatch]:
    """One micro-batch for each call of the whole model, with an equal share of each module's calls."""
    count = len(calls.get("", [])) or 1
    return [_nested({path: _share(found, index, count) for path, found in calls.items()}) for index in range(count)]


def _share(calls: list[Call], index: int, count: int) -> list[Call]:
    size = len(calls) // count
    return [] if len(calls) % count else calls[index * size : (index + 1) * size]


def _nested(calls: dict[str, list[Call]]) -> MicroBatch:
    """Put each call under the nearest module that its name lies in."""
    batch = MicroBatch()
    for path, found in calls.items():
        parts = path.split(".") if path else []
        if len(parts) > 64:
            raise GradproofError(f"The name {path[:40]}... has more than 64 parts. Name each array after a module.")
        outer = (".".join(parts[:length]) for length in reversed(range(len(parts))))
        parents = next((calls[name] for name in outer if calls.get(name)), [])
        for index, call in enumerate(found):
            call.site = f"{path}#{index}" if index else path
            siblings = parents[index * len(parents) // len(found)].children if parents else batch.calls
            siblings.append(call)
    if calls.get(""):
        batch.inputs, batch.input_layout = calls[""][0].inputs, calls[""][0].input_layout
    return batch
