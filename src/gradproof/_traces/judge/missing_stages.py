"""A training loop that leaves out a whole stage: the model's call, the backward, or the optimizer's step."""

from dataclasses import dataclass

from gradproof._compare.discrepancy import Cause, Discrepancy
from gradproof._compare.drift import culprits
from gradproof._compare.drift.step import StepComparison
from gradproof._compare.roles import Both, Role, only_side
from gradproof._report import Kind
from gradproof._run.model import Run
from gradproof._traces.judge import batches
from gradproof._traces.judge.update_causes import UpdateCause


@dataclass(frozen=True)
class NoBackward(Cause):
    """No gradient reaches the model in one run. A backward that `ran` all the same went elsewhere."""

    kind = Kind.DIFFERENT_GRADIENT
    role: Role
    ran: bool

    def describe(self) -> str:
        if self.ran:
            return (
                f"The {self.role}'s backward does not reach the model, so no weight gets a gradient. Look for a "
                "detach(), an item() or a no_grad between the weights and the loss."
            )
        return (
            f"The {self.role} runs no backward in this step, so no weight gets a gradient, while the "
            f"{self.role.other}'s do. Call loss.backward() before optimizer.step()."
        )


@dataclass(frozen=True)
class NoOptimizerStep(UpdateCause):
    """One run has gradients, and never applies them."""

    label = "missing"
    role: Role

    def describe(self) -> str:
        return (
            f"The {self.role} has gradients, but no optimizer of its model steps, so {self.name} is updated only in "
            f"the {self.role.other}. Call optimizer.step() after the backward."
        )


def why_incomparable(runs: Both[Run]) -> str | None:
    """Why a step says nothing, if one run trains in it and the other makes no attempt to."""
    role = only_side(runs.map(lambda run: not _updates(run) and not _has_backward(run)))
    if role is None or not _are_whole(runs):
        return None
    run = runs[role]
    if not run.ran:
        return (
            f"The {role}'s model was never called in step {run.step}, and got no gradient and no update. Give record "
            "the very object that is trained, and not a copy."
        )
    if _updates(runs[role.other]):
        return f"The {role.other} trains in step {run.step}, and the {role} only runs forward. Record both alike."
    return None


def backward_fault(step: StepComparison) -> Discrepancy | None:
    """One run is meant to train and gets no gradient. A mere forward may rightly be held to a run with a backward."""
    role = only_side(step.runs.map(lambda run: not _has_backward(run) and not _updates(run)))
    if role is None or not _are_whole(step.runs) or not step.runs[role].ran:
        return None
    run = step.runs[role]
    in_training = any(batch.grad_enabled and batch.train_mode for batch in run.micro_batches)
    names = tuple(each.name for each in step.weights if each.weights[role.other].gets_gradient)
    if not names or not (run.groups or (in_training and _updates(step.runs[role.other]))):
        return None
    cause = NoBackward(role, ran=any(each.accumulates for each in run.backwards))
    cuts = (culprits.left_graph(step, top) for top in step.tops if cause.ran)
    return next(filter(None, cuts), Discrepancy(cause, "backward", names=names, evidence={"cause": "missing"}))


def with_missing_step(step: StepComparison, found: Discrepancy | None) -> Discrepancy | None:
    """`found`, or its real cause if one run's optimizer never steps."""
    role = only_side(step.runs.map(lambda run: not run.groups and not _updates(run)))
    if role is None or not _are_whole(step.runs):
        return found
    if found is not None and not _may_follow(found, step.runs, role):
        return found
    if not _has_backward(step.runs[role]):
        return backward_fault(step) or found
    names = tuple(each.name for each in step.parameters if each.weights[role.other].changed)
    if not names:
        return found
    cause = NoOptimizerStep(names[0], role)
    return Discrepancy(cause, "update", names=names, evidence={"cause": cause.label})


def _may_follow(found: Discrepancy, runs: Both[Run], role: Role) -> bool:
    """A step that no optimizer ends holds the other run's batches, and then those of all the later steps."""
    if found.kind != Kind.DIFFERENT_BATCH:
        return found.phase == "update"
    longer, shorter = (list(map(batches.digests, runs[side].training_batches())) for side in (role, role.other))
    return 0 < len(shorter) < len(longer) and longer[: len(shorter)] == shorter


def _are_whole(runs: Both[Run]) -> bool:
    return all(run.complete and not (run.interrupted or run.skipped) for run in runs)


def _has_backward(run: Run) -> bool:
    return run.has_gradients or any(call.got_gradient for batch in run.micro_batches for call in batch.walk())


def _updates(run: Run) -> bool:
    return any(weight.changed and not weight.buffer for weight in run.weights)
