"""What all laws share: the run that they look at, the events that they can hear, and the counting of steps."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor
from torch.amp import GradScaler
from torch.optim.lr_scheduler import LRScheduler

from gradproof._numerics.tolerances import training as rules
from gradproof._report import Finding
from gradproof._run.frames import Line
from gradproof._watch.clock import Clock
from gradproof._watch.events import Backward, Clip, Forward, Update
from gradproof._watch.findings import Findings, Problem
from gradproof._watch.flow import Op
from gradproof._watch.ledger import Ledger
from gradproof._watch.registry import Registry, Stepper, Weight
from gradproof._watch.samples import Readings

Hook = Callable[..., None]


@dataclass
class WatchedRun:
    """All that the laws know in common.

    Attributes:
        shielded: Wraps a hook that runs within the user's backward, so that its errors stay ours.
        has_stepped: Some optimizer has had its turn, and with `has_other_steps` one that is not to be judged.
        spoiled: NaN has reached the weights, after which no law means anything.
        next_token: What the last deep look showed of a language model's labels.
    """

    registry: Registry
    clock: Clock
    ledger: Ledger
    findings: Findings
    readings: Readings = field(default_factory=Readings)
    shielded: Callable[[Hook], Hook] = lambda hook: hook
    has_stepped: bool = False
    has_other_steps: bool = False
    spoiled: bool = False
    next_token: "NextToken | None" = None

    def looks_frozen(self, weight: Weight) -> bool:
        """Whether its module is in eval mode while others train, as is usual for a teacher or a fixed backbone."""
        if weight.module is None or weight.module.training:
            return False
        return any(each.stepped and each.module is not None and each.module.training for each in self.registry.weights)


@dataclass
class NextToken:
    """The loss asks for the next token of `ids` along `axis`, at the positions that are `counted`."""

    ids: Tensor
    axis: int
    counted: Tensor


class Streaks:
    """Counts the steps in which a law broke, for each thing that it can break for.

    Args:
        clock: It is asked for more looks while a count is open.
        needed: The count at which the law is broken for sure.
        within: They must be among this many steps that were judged. By default they must be in a row.
    """

    def __init__(self, clock: Clock, needed: int = rules.IN_A_ROW, within: int | None = None) -> None:
        self._clock = clock
        self._needed = needed
        self._within = within or needed
        self._recent: dict[Hashable, deque[int | None]] = {}
        self._settled: deque[Hashable] = deque(maxlen=64)

    def count(self, key: Hashable, broken: bool) -> int | None:
        """Enter the present step. Returns the step in which the streak began, once, when it is long enough."""
        if key in self._settled or not (broken or key in self._recent):
            return None
        recent = self._recent.setdefault(key, deque(maxlen=self._within))
        if recent and recent[-1] == self._clock.step:
            return None
        if not broken and self._within == self._needed:
            recent.clear()
        recent.append(self._clock.step if broken else None)
        steps = [step for step in recent if step is not None]
        if 0 < len(steps) < self._needed:
            self._clock.look_again()
            return None
        del self._recent[key]
        if steps:
            self._settled.append(key)
        return steps[0] if steps else None

    @property
    def is_cut_short(self) -> bool:
        """Whether a count is open, in a run too short for it to get there."""
        return bool(self._recent) and self._clock.step <= self._needed


class Law:
    """One thing that healthy training does. A subclass overrides the events that it needs.

    Attributes:
        title: What holds, as the report's coverage lists it.
        only_in_looks: It hears nothing of the other steps.
        tested: It has had something to judge.
        untested: Otherwise, why not.
        told: Its findings and warnings.
        was_allowed: It broke in a way that `allow=` accepts.
    """

    title: ClassVar[str]
    only_in_looks: ClassVar[bool] = True
    untested = "The run gave it nothing to judge."

    def __init__(self, run: WatchedRun) -> None:
        self.run = run
        self.clock = run.clock
        self.tested = self.was_allowed = False
        self.told: list[Finding] = []
        self._streaks: list[Streaks] = []
        self.start()

    def start(self) -> None:
        """Set up what the law keeps."""

    def streaks(self, needed: int = rules.IN_A_ROW, within: int | None = None) -> Streaks:
        """A counter for something that is certainly wrong. While it is open, a short run is inconclusive."""
        self._streaks.append(Streaks(self.clock, needed, within))
        return self._streaks[-1]

    def tell(self, problem: Problem) -> Finding | None:
        """Report that the law is broken."""
        self.tested = True
        accepted = len(self.run.findings.accepted)
        finding = self.run.findings.tell(problem)
        self.was_allowed |= len(self.run.findings.accepted) > accepted
        if finding is not None:
            self.told.append(finding)
        return finding

    def doubt(self) -> str | None:
        """Why the law cannot say that it holds, if it suspects that it does not."""
        is_open = any(streaks.is_cut_short for streaks in self._streaks)
        return "It broke, but the run was too short to tell whether that lasts. Watch more steps." if is_open else None

    # In every step. These must not wait for the device outside a look.

    def after_forward(self, forward: Forward) -> None:
        """A model has returned."""

    def before_backward(self, backward: Backward) -> None:
        """In a look, the ledger is up to date."""

    def after_backward(self, backward: Backward) -> None:
        """The graph is gone."""

    def before_update(self, update: Update) -> None:
        """An optimizer has its gradients. In a look, the ledger is up to date for its weights."""

    def after_update(self, update: Update) -> None:
        """It has moved the weights, or was skipped."""

    def after_scheduler(self, scheduler: LRScheduler, line: Line | None) -> None:
        """A scheduler has stepped."""

    def on_seed(self, line: Line | None) -> None:
        """The global generators have been seeded."""

    def on_loss(self, step: int, loss: float) -> None:
        """The value of a loss has been read, maybe many steps later."""

    def end_step(self) -> None:
        """The step is over. No graph is waiting for its backward, so this is the time for reruns."""

    def end_run(self, finished: bool) -> None:
        """The watch is over. The training has `finished`, unless it raised or was stopped."""

    def close(self) -> None:
        """All laws have had their say. This is called even after NaN has spoiled the run."""

    # Only in looks

    def before_clip(self, clip: Clip) -> None:
        """The ledger is up to date for its weights."""

    def before_unscale(self, stepper: Stepper, scaler: GradScaler) -> None:
        """A scaler is about to take its factor out of an optimizer's gradients, if it is still there."""

    def on_op(self, op: Op, inputs: list[Tensor], result: Tensor) -> None:
        """A deep look has seen a function return."""
