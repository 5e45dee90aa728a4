"""Finds the inputs that cannot bear the gradient which a comparison adds, as the target of a loss may not."""

from gradproof._compare.exact import inputs
from gradproof._compare.exact.inputs import Task
from gradproof._numerics import measures
from gradproof._run import user_code
from gradproof._run.guard import Guard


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
    """What goes wrong in a plain forward and backward of each model. The candidate's NaN is left to be a finding."""
    try:
        reference, candidate = inputs.subjects(task, guard)
        gradients = reference.run().gradients
        candidate.run()
    except user_code.SubjectError as error:
        return f"a model raises {error.brief.removesuffix('.')}"
    finally:
        guard.reset()
    is_finite = all(each is None or measures.all_finite(measures.dense(each)) for each in gradients)
    return None if is_finite else "the reference's gradient is NaN or infinite"
