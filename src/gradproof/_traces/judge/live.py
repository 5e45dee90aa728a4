"""A live reference against a full trace: every site is run again in exact arithmetic, on the inputs that it had."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from gradproof import _torch
from gradproof._compare import common_causes, matching
from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.drift import items, weights
from gradproof._compare.drift.history import History
from gradproof._compare.drift.step import StepComparison
from gradproof._compare.exact import models, stored
from gradproof._compare.exact.draws import Draws
from gradproof._compare.exact.models import RecordedModel, record_model, taped
from gradproof._compare.names import NameMap
from gradproof._compare.roles import Both
from gradproof._numerics import measures
from gradproof._overrides import announce
from gradproof._report import GradproofError, ReportBuilder
from gradproof._run.guard import Guard
from gradproof._run.model import MicroBatch, Run
from gradproof._run.subject import Subject
from gradproof._shadow.float64_ops import NoFloat64Error
from gradproof._shadow.options import Options
from gradproof._shadow.recording import wider_options
from gradproof._traces.judge import coverage, live_inputs, live_results, live_shared, padding, results
from gradproof._traces.judge.advice import Advice
from gradproof._traces.judge.live_verdict import SettingsTrial, Verdict
from gradproof._traces.judge.summary import StepResult, StepSummary
from gradproof._traces.store.sources import Source

_NO_DENSE_OUTPUT = "A live reference can start a backward only from a dense tensor. Record the reference too."
_NO_WEIGHTS = "The reference has weights that the trace lacks, so it cannot be brought to this step."


def run(model: nn.Module, source: Source, names: NameMap, builder: ReportBuilder) -> str:
    """Fill in the report, and return what a pass says. The reference is left as it was."""
    if source.detail != "full":
        raise GradproofError(
            'A live reference needs a trace with detail="full". For a sketch, record the reference too.'
        )
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise GradproofError(
            "The reference has lazy modules, which have no weights yet. Call it once, under the seed that the traced "
            "model had at its first call, or load that model's first weights."
        )
    coverage.doubt_unfinished(source, builder)
    summary = StepSummary(builder)
    with Guard(0) as guard, torch.inference_mode(False), _torch.no_fused_transformers():
        guard.keep(model)
        for result in _results(model, source, names, builder):
            summary.add(result)
            if result.findings:
                return summary.finish(same_bits=False)
    builder.note(
        "A live reference has no optimizer, so updates were not compared. After step 0 it takes the trace's weights."
    )
    return summary.finish(same_bits=False)


def _results(model: nn.Module, source: Source, names: NameMap, builder: ReportBuilder) -> Iterator[StepResult]:
    """One for each micro-batch of each step."""
    modes, trial = {module: module.training for module in model.modules()}, SettingsTrial(model)
    for trace in map(source.read, source.steps):
        if coverage.is_blind(trace, builder):
            return
        coverage.account_for_recording(trace, builder.coverage)
        for batch in trace.micro_batches:
            if batch.failed:
                continue
            for module, own in modes.items():  # a validation pass has another mode than the training around it
                module.training = own if batch.train_mode == modes[model] else batch.train_mode
            announce(f"running step {trace.step} through the reference")
            has_backward = bool(live_inputs.output_gradients(batch)) and not trace.skipped
            with torch.set_grad_enabled(has_backward or _differentiates_itself(trace, batch)):
                result = _Rerun(model, trace, batch, names, trial).compare()
            yield result
        trace.verify()


def _differentiates_itself(trace: Run, batch: MicroBatch) -> bool:
    """Whether the forward needs a graph, since it calls `autograd.grad`."""
    return batch.grad_enabled and any(each.site is not None for each in trace.backwards)


class _Rerun:
    """One recorded micro-batch, run through the reference."""

    def __init__(self, model: nn.Module, trace: Run, batch: MicroBatch, names: NameMap, trial: SettingsTrial) -> None:
        if not batch.calls or batch.calls[0].site != "" or not batch.inputs:
            raise GradproofError(
                "The trace lacks a call of the whole model with its inputs, so the reference cannot be run on it. "
                "That is so with include=, and when only its parts are called. Record the reference too."
            )
        self._model, self._trace, self._batch, self._names, self._trial = model, trace, batch, names, trial
        weight = models.main_weight(model)
        self._inputs = live_inputs.arguments(batch, weight, live_inputs.main_dtype(trace))
        self._device = torch.device("cpu") if weight is None else weight.device
        self._needs_graph = _differentiates_itself(trace, batch)
        self._rng_states = {name: state.tensor() for name, state in batch.rng_states.items() if state.whole}

    def compare(self) -> StepResult:
        """A first run pairs the weights and the outputs. The second has the trace's weights and gradients."""
        builder = ReportBuilder()
        with Guard(0, self._rng_states) as guard, torch.set_grad_enabled(self._needs_graph):
            first = self._aligned(record_model(self._subject(guard), Draws(exact=True)))
        if self._trace.step == 0 and (found := weights.at_first_step(first)):
            return self._result(first, found, builder)
        if found := live_shared.lost_tie(first):
            return self._result(first, found, builder)
        if not self._load_weights(first, builder):
            first.coverage.skip([coverage.of_step(self._trace.step)], _NO_WEIGHTS)
            return StepResult(first, [], builder, [])
        root = first.tops[0].children[0]
        if not root.outputs:
            found = self._other_results(first)
            if found is None and all(call.outputs for call in root.calls) and not first.coverage.verified():
                found = common_causes.first_other_shapes(root)
            if live_inputs.output_gradients(self._batch):
                first.coverage.miss([items.of_site(root, "backward")], _NO_DENSE_OUTPUT)
            return self._result(first, found, builder)
        options = models.OPTIONS
        while True:
            try:
                return self._compare_sites(first, options)
            except NoFloat64Error as error:
                options = wider_options(options, error)

    def _other_results(self, step: StepComparison) -> Discrepancy | None:
        """What the model returns beside the tensors that the shadow follows."""
        root = step.tops[0].children[0]
        if live_results.has_any(root):
            with Guard(0, self._rng_states) as guard, torch.set_grad_enabled(self._needs_graph):
                if found := live_results.first_fault(step, root, self._subject(guard).call()):
                    return found
        return results.first_fault(step, step.tops[0], as_recorded=self._trace.rank is None)

    def _subject(self, guard: Guard) -> Subject:
        subject = Subject(self._model, *self._inputs, guard, 0)
        subject.role, subject.copy_arguments = "The reference", True
        return subject

    def _aligned(self, reference: RecordedModel) -> StepComparison:
        batches = Both(reference.run.micro_batches[0], replace(self._batch, calls=self._batch.calls[:1]))
        alignment = matching.align_micro_batches(Both(reference.run, self._trace), [batches], self._names)
        return StepComparison(alignment, History())

    def _load_weights(self, step: StepComparison, builder: ReportBuilder) -> bool:
        """Give the reference the trace's weights. False if some have no counterpart and have since been trained."""
        trained = self._trace.step > 0
        for each in step.weights:
            if trained or weights.is_cast(step, each):
                taped(each.reference).tensor.data.copy_(each.candidate.value.tensor())
        paired = {each.reference for each in step.weights}
        spare = [taped(each) for each in step.runs.reference.weights if each not in paired and not each.buffer]
        if spare and trained:
            builder.note(f"The trace has no counterpart of {spare[0].name}, so only step 0 could be run.")
            return False
        dtype = live_inputs.main_dtype(self._trace)
        for tensor in (each.tensor.data for each in spare if each.tensor.is_floating_point()):
            tensor.copy_(tensor.to(measures.coarsest([tensor.dtype, dtype])))
        return True

    def _compare_sites(self, first: StepComparison, options: Options) -> StepResult:
        builder, draws = ReportBuilder(), Draws(exact=True)
        with Guard(0, self._rng_states) as guard:
            subject = self._subject(guard)
            if torch.is_grad_enabled():
                self._start_backward_as_traced(subject, first)
            reference = record_model(subject, draws, options)
            step = self._aligned(reference)
            pairs = live_inputs.usable_pairs(step, step.tops[0].children[0])
            values = live_inputs.stored_values(step, pairs, self._batch, self._device.type)
            errors = stored.measure(reference, values, draws, builder)
        same_device = self._device.type == self._trace.environment.get("device")
        verdict = Verdict(step, pairs, errors, same_device, padding.mask_of(self._batch))
        verdict.report_on(builder)
        found = verdict.forward_fault() or self._other_results(step) or self._trial.fault(step, pairs, self._inputs)
        found = found or self._with_advice(verdict.backward_fault())
        if found is None and subject.selection is not None:
            found = live_shared.first_fault(step, self._batch)
        return self._result(step, found, builder)._replace(errors=verdict.site_errors())

    def _with_advice(self, found: Discrepancy | None) -> Discrepancy | None:
        is_cut = any(each.site is not None and not each.creates_graph for each in self._trace.backwards)
        return found.with_hint(Advice.INNER_GRAD) if found is not None and is_cut else found

    def _start_backward_as_traced(self, subject: Subject, first: StepComparison) -> None:
        root, gradients = first.tops[0].children[0], live_inputs.output_gradients(self._batch)
        outputs = [tensor for tensor in root.outputs if tensor.name in gradients]
        if outputs:
            names = {port: name for name, port in root.reference.outputs.items()}
            subject.selection = [names[tensor.reference] for tensor in outputs]
            unscaled = [measures.wide(gradients[tensor.name].tensor()) / self._trace.scale for tensor in outputs]
            subject.cotangents = [
                gradient.to(tensor.reference.value.dtype).to(self._device)
                for gradient, tensor in zip(unscaled, outputs, strict=True)
            ]

    def _result(self, step: StepComparison, found: Discrepancy | None, builder: ReportBuilder) -> StepResult:
        coverage.account_for_live(step, passed=found is None)
        if found is None:
            return StepResult(step, [], builder, [])
        batches = self._trace.micro_batches
        if len(batches) > 1 and self._trace.training_batches() == batches:  # or else `locate` counts them
            found = found.with_evidence(micro_batch=batches.index(self._batch))
        return StepResult(step, [step.locate(found).finding()], builder, [])
