"""The two models, each with inputs in its own dtype and a recording from the same incoming gradients."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._compare.draws import Draws
from gradproof._numerics import measures, placement
from gradproof._run import tree, user_code
from gradproof._run.subject import Subject, float_outputs
from gradproof._shadow import products
from gradproof._shadow.calls import Call
from gradproof._shadow.options import Options
from gradproof._shadow.recording import Recording, record
from gradproof._shadow.tape import Tape

OPTIONS = Options(poison=False, soften=False, calls=True, widen=True)

Autocast = tuple[str, torch.dtype]


@dataclass(eq=False)
class Side:
    """One recorded model.

    Attributes:
        autocast: The device and dtype of an autocast region that it entered or ran in.
        redrawn: Its random draws were replaced, so a real run does not repeat this recording.
    """

    subject: Subject
    recording: Recording
    autocast: Autocast | None
    redrawn: bool

    @property
    def tape(self) -> Tape:
        """Its tape."""
        return self.recording.tape

    @property
    def root(self) -> Call:
        """Its tree of calls."""
        assert self.recording.root is not None
        return self.recording.root

    @property
    def main_dtype(self) -> torch.dtype | None:
        """The dtype of most of its weights."""
        weight = main_weight(next(iter(self.subject.sites.roots.values()), None))
        return None if weight is None else weight.dtype

    @functools.cached_property
    def precision(self) -> torch.dtype:
        """The coarsest precision that it declares, through its weights, its inputs or autocast."""
        weights: list[Tensor] = [t for _, t in self.subject.named() if isinstance(t, nn.Parameter)]
        tensors = weights or [tensor for _, tensor in self.subject.arguments]
        dtypes = [t.dtype.to_real() for t in tensors if measures.is_float(t.dtype)] or [torch.float32]
        return max(dtypes + ([self.autocast[1]] if self.autocast else []), key=measures.eps)


def main_weight(model: Any) -> Tensor | None:
    """A parameter with the dtype and device that most of a module's values have."""
    weights = [p for p in model.parameters() if p.is_floating_point()] if isinstance(model, nn.Module) else []
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights:
        sizes[weight.dtype] += weight.numel()
    return next((weight for weight in weights if weight.dtype == sizes.most_common(1)[0][0]), None)


def adapted(inputs: Any, model: Any, other: Any, track: bool) -> Any:
    """A copy of the inputs for one model. Those in the other model's dtype take this one's.

    With `track`, floating-point inputs require a gradient, except for additive masks.
    """
    mine, theirs = main_weight(model), main_weight(other)

    def change(tensor: Tensor) -> Tensor:
        result = tensor.detach().clone()
        if mine is not None and theirs is not None:
            if tensor.dtype == theirs.dtype != mine.dtype:
                result = measures.cast(placement.moved(result), mine.dtype)  # either device may lack float64
            result = result.to(mine.device if tensor.device == theirs.device else tensor.device)
        values = track and measures.is_float(tensor.dtype) and _torch.is_dense(tensor) and measures.peak(tensor) < 1e4
        return result.requires_grad_(tensor.requires_grad or values)

    return tree.snapshot(inputs, change)


def share_cotangents(reference: Subject, candidate: Subject) -> None:
    """Choose the outputs that both have, and one incoming gradient for each that every dtype holds exactly."""
    found = []
    for subject in (reference, candidate):
        with _torch.eager(), products.widening():
            subject.reset()
            try:
                result = subject.call()
            except user_code.SubjectError as error:
                if "leaf Variable that requires grad" not in str(error):
                    raise
                subject.copy_arguments = True
                subject.reset()
                result = subject.call()
        found.append({name: output.detach() for name, output in float_outputs(result)})
        subject.selection, subject.cotangents = [], []
    spare = {name: output for name, output in found[0].items() if name not in found[1]}
    for name, output in found[1].items():
        options = [name] if name in found[0] else spare
        twin = next(
            (
                n
                for n in options
                if found[0][n].shape == output.shape and found[0][n].is_complex() == output.is_complex()
            ),
            None,
        )
        if twin is None:
            continue
        spare.pop(twin, None)
        seed = torch.ones_like(output) if reference.loss else measures.random_signs(output, reference.generator)
        seed = measures.real(seed).bfloat16().float()
        seed = torch.view_as_complex(seed) if output.is_complex() else seed
        if torch.float16 in (output.dtype, found[0][twin].dtype) and not reference.loss:
            seed = seed / 64  # a gradient of size 1 at every output may overflow by itself
        seed = torch.where(output.isfinite() & found[0][twin].isfinite().to(output.device), seed, 0)
        for subject, key, like in ((reference, twin, found[0][twin]), (candidate, name, output)):
            assert subject.selection is not None and subject.cotangents is not None
            subject.selection.append(key)
            subject.cotangents.append(seed.to(like.device).to(like.dtype))  # its own device may lack float64


def recorded(subject: Subject, draws: Draws, options: Options = OPTIONS) -> Side:
    """Record one model."""
    draws.restart()
    with _autocasts() as regions:
        recording = record(subject, replace(options, draws=draws))
    subject.accumulate = recording.tape.reentrant
    autocast = max(regions, key=lambda region: measures.eps(region[1]), default=None)
    return Side(subject, recording, autocast, draws.changed)


def honest(
    reference: Side,
    wanted: torch.dtype | None,
    autocast: Autocast | None,
    dtypes: dict[int, torch.dtype],
    draws: Draws,
    gradients: bool,
) -> Side | None:
    """The reference run in the candidate's precision: what rounding must cost. None if it refuses to run so.

    `wanted` is the candidate's main dtype. `dtypes` has its dtype for each of the reference's weights that has a
    counterpart, by `id`.
    """
    source = reference.subject
    own = reference.main_dtype
    given = {id(tensor) for _, tensor in source.arguments}
    casts = []
    for _, tensor in source.named():
        usual = wanted if wanted is not None and tensor.dtype == own else tensor.dtype
        if tensor.is_floating_point() and tensor.is_leaf and _torch.is_dense(tensor):
            usual = max(tensor.dtype, usual, key=measures.eps)
            casts.append((tensor, dtypes.get(id(tensor), usual), usual))
    autocast = autocast if reference.autocast is None else None
    if autocast is None and not gradients and all(tensor.dtype == dtype for tensor, dtype, _ in casts):
        return reference

    def function(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(*autocast) if autocast else nullcontext():
            return source.function(*args, **kwargs)

    def attempt(prepare: Callable[[], None]) -> Side | None:
        subject = copy.copy(source)
        subject.function, subject.prepare = function, prepare
        try:
            return recorded(subject, draws, replace(reference.recording.options, gradients=gradients))
        except user_code.SubjectError:
            return None
        finally:
            subject.guard.reset()

    def cast(uniformly: bool) -> None:
        for tensor, dtype, usual in casts:
            target = usual if uniformly and (id(tensor) in given or isinstance(tensor, nn.Parameter)) else dtype
            if target != tensor.dtype:
                tensor.grad, tensor.data = None, tensor.data.to(target)

    return attempt(lambda: cast(False)) or attempt(lambda: cast(True))


@contextmanager
def no_fast_path() -> Iterator[None]:
    """Keep torch's transformer layers from skipping their own submodules, as they do without gradients."""
    before = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextmanager
def _autocasts() -> Iterator[list[Autocast]]:
    """Collect the autocast regions that are open now or are entered meanwhile."""
    regions: list[Autocast] = list(_torch.autocast_dtypes().items())
    with _torch.AUTOCAST_REGIONS.installed(lambda _: regions.extend(_torch.autocast_dtypes().items())):
        yield regions
