"""Everything that happens during one recorded step."""

import os
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._run import frames, layout, sites, sketch, taps, tree
from gradproof._run.capture import Boundary, Capture, Modes
from gradproof._run.model import MOST_SKIPS, Backward, Call, Description, MicroBatch, Port, Run
from gradproof._run.shards import Split
from gradproof._run.staging import Staging
from gradproof._run.values import Value
from gradproof._traces.capture import environment
from gradproof._traces.capture.gradients import GradientWatcher, LocalGradient, Span, unnested
from gradproof._traces.capture.placement import Placer
from gradproof._traces.capture.scope import Scope
from gradproof._traces.capture.weights import SPARSE_LAYOUTS, WeightWatcher, is_huge_when_dense, plain
from gradproof._traces.store import folder
from gradproof._traces.store.writer import StepWriter


class StepWatcher(Capture[Call]):
    """Listens to modules and backwards. An error of its own loses the step, and never reaches the training."""

    def __init__(self, scope: Scope, number: int, expects_optimizer: Callable[[], bool]) -> None:
        super().__init__(Run(number))
        self.step = self.run
        self._placer = Placer(scope.seat, self.step)
        self._results = Staging()
        self.weights = WeightWatcher(scope, self.step, self._store_weight, self._results)
        self._scope, self._expects_optimizer = scope, expects_optimizer
        self._gradients = GradientWatcher(self._store_gradient, self.safely, self._results)
        self._writer: StepWriter | None = None
        self._lock = threading.RLock()  # each device's backward has a thread of its own
        self._process = os.getpid()
        self._thread: int | None = None
        self._over = self._backward_ran = self._spent = self._in_backward = False
        self._modules: list[nn.Module] = []
        self._sites = sites.SiteCounter()
        self._excluded: dict[str, None] = {}
        self._boundary: dict[str, Tensor] = {}
        self._device = torch.device("cpu")
        self._updated = 0
        self.updating = 0
        """The groups up to those of an optimizer that runs a closure, which it may call between its updates."""

    def safely(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do a piece of the recording, unless the step is over or lost."""
        with self._lock:
            if self._over:
                return None
            try:
                with _torch.invisible():
                    return work(*args)
            except Exception as error:
                self.abandon()
                warn(f"could not record step {self.step.step} in {self._scope.path}: {error}. The training goes on.")
                return None

    def around_module(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make one call of any module, and record it if it is the model's."""
        inner = _torch.unwrapped(module)
        path = self._scope.sites.path(inner)
        with taps.MODULES.lifted() if _torch.is_compiled(module) else nullcontext():
            wrapped = bool(self._modules) and self._modules[-1] is inner
            if path is None or wrapped or self._over or not self._in_plain_forward():
                return run(*args, **kwargs)
            modes = Modes.now()
            self._modules.append(inner)
            self._thread, depth = threading.get_ident(), len(self.open_calls)
            try:
                opened = self.safely(self._enter, path, module, modes, args, kwargs)
                with self._following_shards(module):
                    result = run(*args, **kwargs)
                self.safely(self._leave, opened, result)
            except BaseException:
                if len(self._modules) == 1 and self.step.micro_batches:
                    self.step.micro_batches[-1].failed = self._spent = True
                    self._gradients.forget()
                raise
            finally:
                self._modules.pop()
                self.unwind(depth)
            return result

    def around_backward(self, kind: _torch.BackwardKind, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a backward, and store the gradients that it leaves."""
        accumulates, creates_graph = kind
        if self._in_backward or _torch.running_node() is not None or os.getpid() != self._process:
            return run(*args, **kwargs)
        self._note_backward(kind)
        if self._modules:
            return self._inside_forward(run, args, kwargs)
        if accumulates and not self._backward_ran:
            self.safely(self.weights.before_backward)
        self._in_backward, self._gradients.listening = True, accumulates or not creates_graph
        try:
            result = run(*args, **kwargs)
        finally:
            self._in_backward, self._gradients.listening = False, True
        self.safely(self._gradients.settle)
        if accumulates:
            self._backward_ran = self._spent = True
            self.safely(self.weights.after_backward, not self._expects_optimizer())
        return result

    def read_later(self, flag: Tensor, use: Callable[[bool], None]) -> bool:
        """Hand a flag to `use` before the step is written, without a wait of its own. Tells whether that will be."""

        def stage() -> bool:
            staged = self._results.keep_number(flag)
            self._results.then(lambda: use(bool(staged.array)))
            return True

        return bool(self.safely(stage))

    def undo_update(self, groups: int) -> None:
        """An optimizer's step raised. Only so many groups had been updated before it."""
        self.safely(self._results.wait)  # or else what is still to be done for that update would follow its undoing
        self.weights.undo_update(groups)
        self._updated = self.updating = min(self._updated, groups)
        for batch in self.step.micro_batches:
            batch.groups_updated = min(batch.groups_updated, groups)
        self.note(f"An optimizer's step raised in step {self.step.step}, which ended with the next one that returned.")

    def finish(self, even_if_idle: bool) -> bool:
        """Publish the step, and tell whether that worked."""
        done = (even_if_idle or self._writer is not None) and bool(self.safely(self._publish))
        self.abandon()
        return done

    def abandon(self) -> None:
        """Stop listening, and remove what is unfinished."""
        self._over = True
        self._gradients.close()
        self._results.discard()
        if self._writer is not None:
            self._writer.discard()

    def note(self, text: str) -> None:
        """Keep something that a reader of the trace should know."""
        if text not in self.step.notes:
            self.step.notes.append(text)

    def _note_backward(self, kind: _torch.BackwardKind) -> None:
        line, site = frames.current_line(), self.open_calls[-1].site if self.open_calls else None
        backward = Backward(*kind, site, None if line is None else str(line))
        if backward not in self.step.backwards:
            self.step.backwards.append(backward)

    def _inside_forward(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A gradient that the model takes by itself is a part of its forward, and none of the loss's."""
        self._gradients.listening = False
        try:
            return run(*args, **kwargs)
        finally:
            self._gradients.listening = True

    def _following_shards(self, module: nn.Module) -> AbstractContextManager[None]:
        """Tensor parallelism hands on plain tensors, whose place is known only as they leave their DTensor."""
        if self._scope.seat.size > 1 and _torch.is_compiled(module):
            return taps.TO_LOCAL.lifted()
        outermost = len(self._modules) == 1 and self.step.rank is not None and self.step.rank.model_size > 1
        if not (outermost and _torch.uses_dtensors()):
            return nullcontext()
        if not _torch.TO_LOCAL.works():
            self.step.blind_spots = [_torch.TO_LOCAL.why_blind()]
        return taps.TO_LOCAL.listening(self._around_to_local)

    def _around_to_local(self, tensor: Tensor, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        self.safely(self._placer.came_from, result, tensor)
        return result

    def _publish(self) -> bool:
        if not self.step.micro_batches:
            self.note("No call of the model was seen. Of a model inside a compiled function only the weights are.")
        self._placer.locate(list(self._scope.sites.roots.values()))
        self.weights.find()
        self.weights.finish()
        self.step.environment = self.step.environment or environment.describe(self._device)
        self.step.excluded_sites = list(self._excluded)
        self.step.aliases = self._scope.sites.aliases()
        self._results.wait()
        self.step.skips = self.step.skips[-MOST_SKIPS:]  # the wait may have added this step
        self._opened().finish(self.step)
        self._scope.written = self._opened().written
        return True

    def _in_plain_forward(self) -> bool:
        """Recomputation in a backward is no new call, and traced or captured code has no values to read."""
        elsewhere = os.getpid() != self._process or (bool(self._modules) and self._thread != threading.get_ident())
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return not (elsewhere or capturing or _torch.running_node() or _torch.in_transform() or _torch.is_tracing())

    def take_inputs(self, args: Any, kwargs: Any) -> Boundary:
        self._boundary = {}
        parts = [layout.flatten(args, "args", self._boundary), layout.flatten(kwargs, "kwargs", self._boundary)]
        return Boundary(self._ports(self._boundary), {"tuple": parts})

    def take_outputs(self, result: Any) -> Boundary:
        self._boundary = {}
        nesting = layout.flatten_result(result, self._boundary, is_models=len(self._modules) == 1)
        return Boundary(self._ports(self._boundary), nesting)

    def describe(self, module: nn.Module | None) -> Description:
        description = super().describe(module)
        return replace(description, settings=plain(description.settings))

    def _taken(self) -> dict[str, Tensor]:
        """The tensors of the last boundary. We let go of them, or else they would outlive their use."""
        tensors, self._boundary = self._boundary, {}
        return tensors

    def _enter(
        self, path: str, module: nn.Module, modes: Modes, args: Any, kwargs: Any
    ) -> tuple[Span, list[Tensor]] | None:
        if len(self._modules) == 1:
            self._placer.locate([module, *self._scope.sites.roots.values()])
            self.weights.find()
            if self._starts_micro_batch(path, modes):
                self._begin(module, modes, args, kwargs)
        call = Call(self._sites.next_site(path))
        if not self._scope.covers(call.site):
            self._excluded[call.site] = None
            return None
        if len(self.open_calls) > tree.MAX_DEPTH:
            return None
        self.enter(call, module, modes, args, kwargs)
        if call.compiled:
            self.note("Of a compiled module only the boundary and the weights are seen, not the call sites inside.")
        return self._gradients.enter(call, self._taken()), list(self._generators().values())

    def _leave(self, opened: tuple[Span, list[Tensor]] | None, result: Any) -> None:
        if opened is not None:
            span, rng_states = opened
            self.leave(result)
            if not all(map(torch.equal, rng_states, self._generators().values())):
                span.call.rng_digest = sketch.digest(rng_states[-1])
            self._gradients.leave(span, self._taken(), self.open_calls[-1] if self.open_calls else None)
        if len(self._modules) == 1:
            self._gradients.survey()
            self.weights.find()  # a lazy module has its weights by now

    def _starts_micro_batch(self, path: str, modes: Modes) -> bool:
        """Calls of the model's parts belong together until a backward, a second call of the whole, or `no_grad`."""
        if self._spent or not self.step.micro_batches:
            return True
        again = path == "" and self._sites.calls[path] > 0
        return again or self.step.micro_batches[-1].grad_enabled != (modes.grad != "no_grad")

    def _begin(self, module: nn.Module, modes: Modes, args: Any, kwargs: Any) -> None:
        tensors: dict[str, Tensor] = {}
        layout.flatten((args, kwargs), "", tensors)
        self._device = next((t.device for t in [*module.parameters(), *tensors.values()]), self._device)
        self.step.environment = self.step.environment or environment.describe(self._device)
        self._placer.begin({name: tensor for name, tensor in tensors.items() if not tensor.is_nested})
        batch = MicroBatch(
            rng_states={name: self._opened().add(state) for name, state in self._generators().items()},
            grad_enabled=modes.grad != "no_grad",
            groups_updated=max(self._updated, len(self.step.groups)),
            train_mode=module.training,
        )
        batch.inputs, batch.input_layout = self.take_inputs(args, kwargs)
        self._taken()
        self.step.micro_batches.append(batch)
        self._updated = self.updating
        self._sites = sites.SiteCounter()
        self._spent = False

    def _generators(self) -> dict[str, Tensor]:
        states = {"cpu": torch.get_rng_state()}
        if (own := _torch.rng_state(self._device)) is not None:
            states[self._device.type] = own
        return states

    def _ports(self, tensors: dict[str, Tensor]) -> dict[str, Port]:
        values = {name: self._store_activation(tensor) for name, tensor in tensors.items()}
        return {name: Port(value, tensors[name].requires_grad) for name, value in values.items() if value is not None}

    def _store_activation(self, tensor: Tensor) -> Value | None:
        if is_huge_when_dense(tensor):
            self.note("Sparse tensors were left out that would be huge as dense ones.")
            return None
        return self._store(tensor, None if tensor.is_nested else self._placer.activation(tensor))

    def _store_gradient(self, gradient: LocalGradient, of: Value) -> Value | None:
        return self._store(gradient.values, self._placer.gradient(gradient.sharding, of))

    def _store_weight(self, tensor: Tensor, full: bool | None = None) -> Value | None:
        self._placer.locate(list(self._scope.sites.roots.values()))
        return self._store(tensor, self._placer.weight(tensor), full)

    def _store(self, given: Tensor, split: Split | None, full: bool | None = None) -> Value | None:
        tensor = unnested(_torch.local(given))
        sparse = tensor.layout in SPARSE_LAYOUTS and tensor.numel() < 2**31
        if not (_torch.is_dense(tensor) or sparse):
            self.note(f"Tensors without plain memory were left out, such as a {type(tensor).__name__}.")
            return None
        if split is not None and split.place is not None and not split.place.divisor:
            self.note("DTensors were left out that await another reduction than a sum or a mean.")
            return None
        if not self._opened().can_add(tensor, full):
            self.note(
                f"Tensors of the dtype {measures.dtype_name(tensor.dtype)} were left out, since they cannot be "
                f"stored with safetensors {safetensors.__version__}. A newer one may know them."
            )
            return None
        return self._opened().add(tensor, full, split)

    def _opened(self) -> StepWriter:
        if self._writer is None:
            self._writer = StepWriter(
                folder.rank_folder(self._scope.path, self._scope.seat),
                self.step.step,
                self._scope.detail == "full",
                self._scope.written,
                self._results,
            )
        return self._writer


def warn(text: str) -> None:
    """Tell the user, even where warnings are errors, without raising."""
    try:
        warnings.warn(f"gradproof {text}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning:
        print(f"gradproof {text}", file=sys.stderr)
