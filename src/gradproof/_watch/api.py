"""`watch`, and the `Watcher` that it returns."""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import Literal, Self

from torch import nn
from torch.optim import Optimizer

from gradproof import _torch
from gradproof._report import Finding, GradproofError, Report
from gradproof._report.words import counted
from gradproof._run import arguments, interrupts
from gradproof._run.arguments import Globs
from gradproof._run.keywords import with_keyword_hints
from gradproof._views import terminal
from gradproof._watch import verdict
from gradproof._watch.clock import DEFAULT_EVERY, Clock
from gradproof._watch.dispatcher import Dispatcher
from gradproof._watch.findings import Findings
from gradproof._watch.history import History
from gradproof._watch.law import WatchedRun
from gradproof._watch.laws import LAWS
from gradproof._watch.ledger import Ledger
from gradproof._watch.observer import NEEDED, Observer
from gradproof._watch.registry import Registry

OnFinding = Literal["warn", "raise", "quiet"] | Callable[[Finding], object]


class FindingError(GradproofError, AssertionError):
    """What `on_finding="raise"` raises. It is an `AssertionError` too, like that of `raise_if_failed`."""

    finding: Finding


class StopTraining(BaseException):
    """Ends a script after enough steps. Like Ctrl-C it is no `Exception`, so that the script does not catch it."""


@with_keyword_hints
def watch(
    model: nn.Module | Sequence[nn.Module] | None = None,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    *,
    allow: Globs = (),
    on_finding: OnFinding = "warn",
    every: int = DEFAULT_EVERY,
) -> "Watcher":
    """Watch a training loop inside a `with`, and say what is silently wrong with it. The run's bits do not change.

    It needs no reference run and no edit to the loop. What is certainly wrong is a finding, and what may be meant is a
    warning. An error inside the watcher ends the watching with a message, and never the training.

    Args:
        model: One or several, to judge only their weights. By default all that the loop calls.
        optimizer: One or several, to judge only their steps. By default all that step.
        allow: Kinds of finding to accept, and globs of modules or weights at which to accept any.
        on_finding: What to do with each finding and warning as it is found. "warn" gives a `RuntimeWarning`. "raise"
            raises a finding into the loop, and warns of a warning. "quiet" leaves both to the report. A function gets
            the `Finding`, whose `evidence["certain"]` is false for a warning.
        every: After the first 16 steps, values are read in two steps of this many, and after any change.

    Returns:
        The context. Its `report` can be read during the run and after it.

    Raises:
        GradproofError: An argument is wrong.

    Example:
        >>> import torch, gradproof as gp
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with gp.watch(on_finding="quiet") as watcher:
        ...     for batch in torch.randn(10, 4, 8):
        ...         model(batch).square().mean().backward()
        ...         optimizer.step()
        >>> [finding.kind for finding in watcher.report.findings]
        ['uncleared-gradient']
    """
    return Watcher(_models(model), _optimizers(optimizer), arguments.globs("allow", allow), on_finding, every)


def _models(model: object) -> list[nn.Module]:
    if model is None:
        return []
    models = model if isinstance(model, list | tuple) else [model]
    return [arguments.module(each, "watch") for each in models]


def _optimizers(optimizer: object) -> list[Optimizer]:
    optimizers = arguments.optimizers(optimizer)
    if not all(isinstance(each, Optimizer) for each in optimizers):
        raise GradproofError("optimizer= must be a torch optimizer. For a wrapper, pass the one inside it, or nothing.")
    return optimizers


class Watcher:
    """The context that `watch` returns."""

    def __init__(
        self,
        models: list[nn.Module],
        optimizers: list[Optimizer],
        allow: tuple[str, ...],
        on_finding: OnFinding,
        every: int,
        stop_after: int | None = None,
    ) -> None:
        if not callable(on_finding) and on_finding not in ("warn", "raise", "quiet"):
            raise GradproofError(f'on_finding= takes "warn", "raise", "quiet" or a function, not {on_finding!r:.40}.')
        if type(every) is not int or every < 1:
            raise GradproofError(f"every= takes a whole number of steps from 1, not {every!r:.40}.")
        registry, clock = Registry(models, optimizers), Clock(every)
        self._run = WatchedRun(registry, clock, Ledger(registry), Findings(registry, clock, allow))
        self._laws = [law(self._run) for law in LAWS]
        self._history = History(self._run.findings)
        self._dispatcher = Dispatcher(self._run, self._laws, self._history)
        self._allow = allow
        self._on_finding = on_finding
        self._stop_after = stop_after
        self._state: Literal["new", "open", "closed"] = "new"
        self._stack = ExitStack()
        self._observer: Observer | None = None
        self._doubts: list[str] = []
        self._final: Report | None = None

    @property
    def report(self) -> Report:
        """What has been found so far. A run in which no step was seen is inconclusive."""
        if self._final is not None:
            return self._final
        return verdict.report(
            self._run, self._laws, self._history, self._dispatcher.backwards, self._doubts, self._allow
        )

    def __enter__(self) -> Self:
        if self._state != "new":
            raise GradproofError("A watcher works once. Call gp.watch again.")
        self._state, self._torch_before = "open", _torch.ThreadState.now()
        if blind := [each.why_blind() for each in NEEDED if not each.works()]:
            self._stop_watching(f"{blind[0]}. Upgrade gradproof, or use a torch release that its docs list as tested.")
            return self
        self._observer = Observer(self._dispatcher, self._after_event, self._on_error)
        try:
            self._observer.listen(self._stack)
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._state = "closed"
        has_finished = error is None or (isinstance(error, SystemExit) and not error.code)
        with self._stack:
            if self._observer is not None and not isinstance(error, KeyboardInterrupt):
                self._observer.finish(has_finished)
        interrupts.repair(self._torch_before, error)
        if error is not None and not has_finished:
            self._note_early_end(error)
        self._final = self.report
        unsent = self._run.findings.unsent
        self._run.registry.release()
        self._laws, self._observer = [], None
        del self._dispatcher
        while unsent:
            self._send(unsent.pop(0), may_raise=error is None)

    def _note_early_end(self, error: BaseException) -> None:
        """A run that the user has ended can pass. One that has crashed cannot."""
        step, notes = self._run.clock.step, self._run.findings.notes
        if isinstance(error, StopTraining):
            advice = "" if self._run.findings.told else " Some mistakes show only in a longer run."
            notes.append(f"The script was ended after {counted(step, 'step')}, so the rest of it did not run.{advice}")
            return
        texts = notes if isinstance(error, KeyboardInterrupt | FindingError) else self._doubts
        texts.append(f"The run ended with {type(error).__name__} in step {step}.")

    @_torch.skipped_by_compiler
    def _after_event(self) -> None:
        unsent = self._run.findings.unsent
        while unsent:
            self._send(unsent.pop(0), may_raise=True)
        if self._stop_after is not None and self._run.clock.step >= self._stop_after:
            raise StopTraining

    def _send(self, finding: Finding, may_raise: bool) -> None:
        if callable(self._on_finding):
            self._on_finding(finding)
        elif self._on_finding == "raise" and finding.evidence["certain"] and may_raise:
            error = FindingError(describe(finding))
            error.finding = finding
            raise error
        elif self._on_finding != "quiet":
            _warn(describe(finding))

    _torch.skipped_by_compiler(_send, callees=True)

    def _on_error(self, error: Exception) -> None:
        place = traceback.extract_tb(error.__traceback__)[-1]
        what = f"{type(error).__name__}: {error} (in {place.name}, line {place.lineno})"
        self._stop_watching(f"An error inside gradproof: {what}.")

    def _stop_watching(self, reason: str) -> None:
        text = f"The watching stopped in step {self._run.clock.step}, and the training goes on. {reason}"
        self._doubts.append(text)
        _warn(f"gradproof: {terminal.printable(text)}")


def describe(finding: Finding) -> str:
    """A finding or a warning in one line."""
    what = "found" if finding.evidence["certain"] else "warns of"
    place = f" at {finding.source}" if finding.source else ""
    return terminal.printable(f"gradproof {what} {finding.kind} in step {finding.step}{place}: {finding.message}")


def _warn(text: str) -> None:
    """Even where warnings are errors, this does not raise into the training."""
    try:
        warnings.warn_explicit(text, RuntimeWarning, "gradproof", 0, module="gradproof")
    except RuntimeWarning:
        print(text, file=sys.stderr)
