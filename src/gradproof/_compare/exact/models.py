"""One model, recorded as a `Run` with a tape beside it."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._compare.exact.draws import Draws
from gradproof._numerics import measures
from gradproof._run import scratch, sites
from gradproof._run.model import Call, Port, Run, Weight
from gradproof._run.scratch import Kept
from gradproof._run.subject import Subject
from gradproof._run.values import Value
from gradproof._shadow.options import Options
from gradproof._shadow.recording import Recording, record
from gradproof._shadow.tape import Buffer, Ref, Tape, refs

OPTIONS = Options(poison=False, soften=False, calls=True, widen=True)


class Autocast(NamedTuple):
    """An autocast region."""

    device_type: str
    dtype: torch.dtype


@dataclass(eq=False, repr=False, kw_only=True)
class TapedWeight(Weight):
    """A parameter, buffer, captured tensor or argument of a live model. Its `value` is from before the run.

    Attributes:
        ref: Where it is on the tape, if the run touched it.
        kept_gradient: What the recorded backward gave it.
    """

    tensor: Tensor
    ref: Ref | None
    kept_gradient: Kept | None = None

    @property
    def real_gradient(self) -> Tensor | None:
        """That gradient."""
        return None if self.kept_gradient is None else self.kept_gradient.tensor()

    @property
    def gets_gradient(self) -> bool:
        return self.kept_gradient is not None and not self.kept_gradient.is_zero()


@dataclass(eq=False, repr=False)
class RecordedModel:
    """A model and one recorded run of it.

    Attributes:
        arguments: Its tensor arguments that the run touched. They are shared out like weights, but are not in `run`.
        autocast: The coarsest autocast region that it entered or ran in.
        redrawn: Its random draws were replaced, so a real run does not repeat this recording.
        written: By name, the arguments, buffers and weights that its forward changed, if its subject tells.
    """

    subject: Subject
    recording: Recording
    run: Run
    arguments: list[TapedWeight]
    autocast: Autocast | None
    redrawn: bool
    written: Mapping[str, Port] = field(default_factory=dict)

    @property
    def tape(self) -> Tape:
        """Its tape."""
        return self.recording.tape

    @property
    def root(self) -> Call:
        """Its outermost call."""
        return self.run.micro_batches[0].calls[0]

    @property
    def tensors(self) -> list[TapedWeight]:
        """Its arguments, and then its weights."""
        return [*self.arguments, *map(taped, self.run.weights)]

    @property
    def main_dtype(self) -> torch.dtype | None:
        """The dtype of most of its weights."""
        weight = main_weight(next(iter(self.subject.sites.roots.values()), None))
        return None if weight is None else weight.dtype

    @functools.cached_property
    def precision(self) -> torch.dtype:
        """The coarsest precision that it declares, through its weights, or else its inputs, or through autocast."""
        parameters: list[Tensor] = [tensor for _, tensor in self.subject.named() if isinstance(tensor, nn.Parameter)]
        tensors = parameters or [tensor for _, tensor in self.subject.arguments]
        dtypes = [tensor.dtype.to_real() for tensor in tensors if measures.is_float(tensor.dtype)] or [torch.float32]
        return measures.coarsest(dtypes if self.autocast is None else [*dtypes, self.autocast.dtype])


def record_model(subject: Subject, draws: Draws, options: Options = OPTIONS) -> RecordedModel:
    """Run a model once, forward and backward, with the random draws of the first recording."""
    with _autocast_regions() as regions:
        recording = record(subject, replace(options, draws=draws))
    subject.accumulate = recording.tape.reentrant
    subject.guard.reset()  # the forward may have pointed a weight at other memory
    assert recording.run is not None
    calls = recording.run.micro_batches[0].calls
    written = calls.pop().outputs if len(calls) > 1 else {}  # see `ComparedSubject`
    given = {id(tensor) for _, tensor in subject.arguments}
    tensors = list(_named_tensors(subject, recording))
    run = replace(recording.run, weights=[each for each in tensors if id(each.tensor) not in given])
    arguments = [each for each in tensors if id(each.tensor) in given and each.ref is not None]
    autocast = max(regions, key=lambda region: measures.eps(region.dtype), default=None)
    return RecordedModel(subject, recording, run, arguments, autocast, draws.changed, written)


def taped(weight: Weight) -> TapedWeight:
    """A weight of a recorded model, as what it is."""
    assert isinstance(weight, TapedWeight)
    return weight


def main_weight(model: Any) -> Tensor | None:
    """A parameter with the dtype and device that most of a module's values have."""
    if not isinstance(model, nn.Module):
        return None
    weights = [each for each in model.parameters() if each.is_floating_point() and not nn.parameter.is_lazy(each)]
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights:
        sizes[weight.dtype] += weight.numel()
    return next((weight for weight in weights if weight.dtype == sizes.most_common(1)[0][0]), None)


def _named_tensors(subject: Subject, recording: Recording) -> Iterator[TapedWeight]:
    buffers = {ref.buffer.key: ref.buffer for entry in recording.tape.entries for ref in refs(entry) if ref.buffer.key}
    aliases = sites.names_by_tensor(subject.sites.roots)
    gradients = {
        id(leaf.tensor): g
        for leaf, g in zip(recording.leaves, scratch.kept_of(recording.native.gradients), strict=True)
    }
    for name, tensor in subject.named():
        if _torch.is_dense(tensor) and tensor.numel() and not nn.parameter.is_lazy(tensor):
            ref = _on_tape(tensor, buffers)
            before = tensor if ref is None or ref.buffer.initial is None else ref.view(ref.buffer.initial)
            yield TapedWeight(
                list(dict.fromkeys([name, *aliases.get(tensor, ())])),
                Value.of(before),
                buffer=not isinstance(tensor, nn.Parameter),
                trainable=tensor.requires_grad,
                tensor=tensor,
                ref=ref,
                kept_gradient=gradients.get(id(tensor)),
            )


def _on_tape(tensor: Tensor, buffers: dict[Any, Buffer]) -> Ref | None:
    buffer = buffers.get((_torch.storage_id(tensor.untyped_storage()), tensor.dtype.to_real()))
    if buffer is None:
        return None
    return Ref(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


@contextmanager
def _autocast_regions() -> Iterator[list[Autocast]]:
    """Collect the autocast regions that are open now or are entered meanwhile."""
    regions: list[Autocast] = []

    def look(_: object = None) -> None:
        regions.extend(Autocast(*region) for region in _torch.autocast_dtypes().items())

    look()
    with _torch.AUTOCAST_REGIONS.installed(look):
        yield regions
