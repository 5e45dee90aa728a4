"""What the reference gives for one case: in its own dtype, in exact arithmetic, and with honest rounding."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._conformance import layouts
from gradproof._conformance.calling import Results, evaluate, pull, same
from gradproof._conformance.cases import Inputs
from gradproof._numerics import measures, placement
from gradproof._run import user_code
from gradproof._run.guard import Guard
from gradproof._run.subject import Subject
from gradproof._shadow import rounding
from gradproof._shadow.float64_ops import NoFloat64Error
from gradproof._shadow.options import Options
from gradproof._shadow.recording import Recording, record, wider_options
from gradproof._shadow.replay import Replay, Watch, store
from gradproof._shadow.tape import Load, Mark

_PER_STEP = 1000

TIE = 2.0**-44
"""An `eps` that only breaks ties among the inputs, and rounds nothing."""


class RandomError(Exception):
    """The reference draws random numbers, so no kernel can be held to its values."""


class ReferenceResult:
    """The reference on one set of values.

    Attributes:
        names: The name of each result.
        count: How many of the results are not gradients.
        written: The numbers of the tensors that the reference changes in place.
        dtypes: The dtype of each output; None if the reference refuses the case's dtype.
        seeds: The gradient that each output gets.
        eps: The precision of the coarsest dtype among the inputs and outputs, float8 aside.
        coarse: The reference cannot run in float64, so `exact` is only `own`.
        elements: The most that one evaluation holds, or for a long loop what would take as much time.

    Args:
        plain: The reference is known to mean the same in float64, so it is only recorded if its noise is needed.

    Raises:
        SubjectError: The reference refuses the inputs.
    """

    def __init__(
        self, reference: Callable[..., Any], inputs: Inputs, seed: int, expand_seeds: bool, plain: bool
    ) -> None:
        self.inputs = self._inputs = inputs
        self._reference, self._seed = reference, seed
        self.written: list[int] = []
        self.dtypes: list[torch.dtype] | None = None
        try:
            outputs, leaves_torch = self._first_run()
            self.dtypes = [output.dtype for _, output in outputs]
        except user_code.SubjectError as error:
            self._inputs = _widened(inputs)
            try:
                outputs, leaves_torch = self._first_run()
            except user_code.SubjectError:
                raise error from error.__cause__
        given = inputs.tensors()
        self.names, self.count = [name for name, _ in outputs + given], len(outputs)
        dtypes = [
            tensor.dtype
            for _, tensor in given + outputs
            if measures.is_float(tensor.dtype) and tensor.dtype.itemsize > 1
        ]
        self.eps = max(map(measures.eps, dtypes), default=0.0)
        self.longest = max((size for _, tensor in given for size in (*tensor.shape, 1)), default=1)
        self.elements = sum(tensor.numel() for _, tensor in given + outputs)
        self.cotangents = self._seeds_for([output for _, output in outputs], expand_seeds)
        self.coarse = False
        self._recording: Recording | None = None
        self._marks: list[Mark | None] = []
        self._roles: dict[Any, str] | None = None
        self._own: Results | None = None
        if plain:
            with torch.autograd.graph.saved_tensors_hooks(self._counted, lambda tensor: tensor):
                self.exact = self._direct([tensor for _, tensor in given], once=True)
        elif leaves_torch or not self._shadow():
            self._without_shadow()

    def own(self) -> Results:
        """The results of the reference's real run."""
        if self._own is None and not self._shadow():
            self._without_shadow()
        assert self._own is not None
        return self._own

    @property
    def opaque(self) -> bool:
        """Whether `rough` can round only the reference's inputs, and not the steps inside it."""
        self.own()
        return self._recording is None

    def _counted(self, tensor: Tensor) -> Tensor:
        self.elements += tensor.numel()
        return tensor.detach()

    def rough(self, eps: float, draw: int, nudge: bool) -> Results:
        """The results with random rounding errors of size `eps`. With `nudge`, the inputs leave their kinks."""
        self.own()
        jitter = rounding.Jitter(eps, hash((self._seed, draw)) % 2**63)
        with suppress(NoFloat64Error, user_code.SubjectError):  # rounding may lead out of the domain
            if self._recording is None:
                tensors = [
                    jitter(measures.wide(t), nudge).requires_grad_(t.requires_grad) if measures.is_float(t.dtype) else t
                    for _, t in self._inputs.tensors()
                ]
                return self._direct(tensors)
            tape = self._recording.tape
            if self._roles is None:
                older = {ref.buffer for op in tape.ops() for ref in op.reads if ref.buffer.key is not None}
                arguments = {buffer for buffer in older if buffer.dtype.is_floating_point}
                self._roles = rounding.roles(
                    tape, [*arguments, *(end.seed.ref.buffer for end in self._recording.outputs)], self.eps
                )
            roles = {} if abs(eps) == TIE else self._roles
            nudged = {leaf.value.ref.buffer for leaf in self._recording.leaves} if nudge else set()
            return self._replayed(lambda watch: rounding.Noisy(tape, watch, jitter, roles, nudged))
        return self.exact

    def _first_run(self) -> tuple[list[tuple[str, Tensor]], bool]:
        """The outputs, and whether values left torch on the way."""
        before = self._inputs.tensors()
        tensors, left = [tensor.detach().clone() for _, tensor in before], []

        def leaving(how: str, tensor: Tensor) -> Tensor:
            left.append(measures.is_float(tensor.dtype))
            return tensor

        with _torch.EXITS.installed(leaving), _torch.eager_if_compiled(), _torch.CheckedSizes():
            outputs = evaluate(self._reference, self._inputs.replaced(tensors), (), "The reference")
        self.written = [
            i for i, tensor in enumerate(tensors) if _torch.version(tensor) or not same(tensor, before[i][1])
        ]
        return outputs + [(before[i][0], tensors[i]) for i in self.written], any(left)

    def _seeds_for(self, outputs: list[Tensor], expand: bool) -> list[Tensor]:
        generator, cotangents = torch.Generator().manual_seed(self._seed), []
        narrow = max(
            (t.dtype for _, t in self.inputs.tensors() if t.is_floating_point()), key=measures.eps, default=None
        )
        for output in map(measures.dense, outputs):
            if not measures.is_float(output.dtype) or output.dtype.itemsize == 1:
                cotangents.append(torch.zeros_like(output))
                continue
            seed = measures.incoming_gradient(output, generator, narrow).contiguous()
            cotangents.append(layouts.repeated(seed) if expand else seed)
        return cotangents

    def _shadow(self) -> bool:
        """Record the reference and replay it in float64. False if some of it is opaque."""
        inputs = self._inputs.replaced(
            [t.detach().clone().requires_grad_(t.requires_grad) for _, t in self._inputs.tensors()]
        )
        options = Options(soften=False)
        with Guard(self._seed) as guard:
            subject = _Whole(self._reference, inputs, self.written, self.cotangents, guard)
            for _ in range(2):
                try:
                    recording = record(subject, options)
                except user_code.SubjectError:
                    return False
                loads = [entry for entry in recording.tape.entries if isinstance(entry, Load)]
                if any(load.random for load in loads):
                    raise RandomError
                if any(measures.is_float(load.ref.dtype) for load in loads):
                    return False
                leaves = {id(leaf.tensor): n for n, leaf in enumerate(recording.leaves)}
                numbers = [leaves.get(id(tensor)) for _, tensor in inputs.tensors()]
                self._marks = [end.value for end in recording.outputs]
                self._marks += [None if n is None else recording.leaves[n].gradient for n in numbers]
                try:
                    self.exact = self._replayed(partial(Replay, recording.tape, ()))
                except NoFloat64Error as error:
                    options = wider_options(options, error)
                    continue
                self._own = [
                    *recording.native.outputs,
                    *(None if n is None else recording.native.gradients[n] for n in numbers),
                ]
                self._recording = recording
                self.elements = max(
                    self.elements, recording.tape.peak_elements(), _PER_STEP * len(recording.tape.entries)
                )
                return True
        return False

    def _replayed(self, replay: Callable[[Watch], Replay]) -> Results:
        found: dict[Mark, Tensor] = {}
        replay(defaultdict(list, {mark: [partial(store, found, mark)] for mark in self._marks if mark})).run()
        return [None if mark is None else found[mark] for mark in self._marks]

    def _without_shadow(self) -> None:
        """Hand an opaque reference float64 tensors, or failing that take its own result for the exact one."""
        tensors = [tensor for _, tensor in self._inputs.tensors()]
        self.coarse = True
        self.exact = self._own = self._direct(tensors)
        with suppress(user_code.SubjectError):
            self.coarse = False
            wide = self._direct(tensors)
            pairs = [(a, b) for a, b in zip(wide, self._own, strict=True) if a is not None and b is not None]
            # A kernel that reads raw memory takes float64 for garbage.
            if all(_roughly(a, b) for a, b in pairs):
                self.exact = wide
                return
        self.coarse = True

    def _direct(self, tensors: list[Tensor], once: bool = False) -> Results:
        """Call the reference itself, in float64 unless it is `coarse`. Unless `once`, it may refuse a graph."""
        plain = [
            tensor.detach().to(given.dtype).to(given.device, copy=True) if self.coarse else _wide_copy(tensor)
            for tensor, (_, given) in zip(tensors, self._inputs.tensors(), strict=True)
        ]
        leaves = [copy.clone().requires_grad_(t.requires_grad) for copy, t in zip(plain, tensors, strict=True)]

        def ends_of(given: list[Tensor]) -> list[Tensor]:
            return [
                t for _, t in evaluate(self._reference, self._inputs.replaced(given), self.written, "The reference")
            ]

        if once:
            ends = ends_of(leaves)
            return [*(end.detach() for end in ends), *pull(ends, self.cotangents, leaves)]
        outputs = [end.detach() for end in ends_of(plain)]
        if len(outputs) != self.count:
            raise user_code.SubjectError("The reference returns another number of outputs from call to call.")
        gradients: Results = [None] * len(leaves)
        if any(leaf.requires_grad for leaf in leaves):
            with suppress(user_code.SubjectError):
                gradients = pull(ends_of(leaves), self.cotangents, leaves)
        return [*outputs, *gradients]


class _Whole(Subject):
    """The reference with all of its outputs, whether they carry a gradient or not."""

    def __init__(
        self, reference: Callable[..., Any], inputs: Inputs, written: list[int], cotangents: list[Tensor], guard: Guard
    ) -> None:
        super().__init__(reference, inputs.args, inputs.kwargs, guard, 0)
        self.cotangents, self._written = cotangents, written

    def forward(self, around_root: Callable[..., Any] | None = None) -> list[Tensor]:
        outputs = evaluate(self.function, Inputs(self.args, self.kwargs), self._written, "The reference")
        return [measures.dense(output) for _, output in outputs]


def _roughly(a: Tensor, b: Tensor) -> bool:
    a, b = (measures.finite(measures.real(measures.wide(tensor)).double()) for tensor in (a, b))
    return measures.distance(a, b) <= 0.5 * measures.norm(b)


def _widened(inputs: Inputs) -> Inputs:
    return inputs.replaced([_wide_copy(t).requires_grad_(t.requires_grad) for _, t in inputs.tensors()])


def _wide_copy(tensor: Tensor) -> Tensor:
    """Unlike `measures.wide`, it keeps a sparse layout."""
    return placement.moved(tensor.detach()).to(measures.wide_dtype(tensor.dtype), copy=True)
