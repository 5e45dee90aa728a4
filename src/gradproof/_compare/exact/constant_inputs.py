"""Finds the inputs that cannot bear the gradient which a comparison adds, as the target of a loss may not."""

from gradproof._compare.exact import inputs
from gradproof._compare.exact.inputs import Task
from gradproof._compare.exact.models import OPTIONS
from gradproof._run import user_code
from gradproof._run.guard import Guard
from gradproof._shadow import finite
from gradproof._shadow.recording import record


def find(task: Task, guard: Guard) -> dict[str, str]:
    """Their names, each with the harm that its gradient does. Empty if the models fail as they were given, too."""
    names = list(inputs.added_gradients(task))
    task = inputs.without_added_gradients(task)
    if not names or _harm(task, guard) is not None:
        return {}
    found = {}
    for name in names:
        with_it = task._replace(constants=task.constants - {name})
        if (harm := _harm(with_it, guard)) is None:
            task = with_it
        else:
            found[name] = harm
    return found


def note(name: str, harm: str) -> str:
    """What the report says of one."""
    return f"The gradient of {name} was not compared, because with it {harm}. To insist, pass it with requires_grad."


def _harm(task: Task, guard: Guard) -> str | None:
    """What goes wrong when each model is recorded. The candidate's NaN is left to be a finding."""
    try:
        subjects = inputs.subjects(task, guard)
        results = subjects.map(lambda subject: record(subject, OPTIONS).native)
    except user_code.SubjectError as error:
        return f"a model raises {error.brief.removesuffix('.')}"
    finally:
        guard.reset()
    return "the reference's gradient is NaN or infinite" if finite.bad_gradients(results.reference) else None
