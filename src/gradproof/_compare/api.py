"""`compare`: validates the call, guards the user's state, and runs the stages."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from gradproof import _torch
from gradproof._compare.exact import inputs, models, search, widening
from gradproof._compare.exact.inputs import Task
from gradproof._compare.exact.search import Comparison
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.names import NameMap, plain
from gradproof._compare.roles import Both
from gradproof._numerics import placement
from gradproof._report import GradproofError, Kind, Report, ReportBuilder
from gradproof._report.words import counted
from gradproof._run import arguments, parts, user_code
from gradproof._run.arguments import Globs
from gradproof._run.guard import Guard
from gradproof._run.subject import Subject, UnsteadyError


def compare(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[[Any], Any] | None = None,
    names: Mapping[str, str] | None = None,
    backward: bool = True,
    allow: Globs = (),
    include: Globs | None = None,
    seed: int = 0,
    shadow_device: str | torch.device | None = None,
) -> Report:
    """Check that two models compute the same, forward and backward, and name the module in which they part.

    The models may have different dtypes and module trees. There is no tolerance to choose: rounding passes, and a
    difference in the formula is found even when it is far smaller than rounding.

    Args:
        reference: The model that is taken to be right.
        candidate: The model under test. Findings use its names.
        args: A tuple of arguments, or a lone tensor. Floating-point ones are cast to each model's dtype.
        kwargs: Keyword arguments.
        loss: Turns the output into a scalar. Without it the backward starts from a seeded random gradient.
        names: Patterns from the reference's module paths to the candidate's, such as `{"layers.*": "blocks.*"}`.
        backward: False compares only the forward, under `no_grad`.
        allow: Globs of the candidate's call sites that are known to differ.
        include: Globs of the candidate's call sites to compare one by one, instead of the whole.
        seed: Seeds the incoming gradient, and both models' random draws.
        shadow_device: "cpu" runs the float64 shadow there while each model stays on its own device. That is the default
            where the device has no float64.

    Returns:
        A report that is true only on a pass.

    Raises:
        GradproofError: A model raises or returns no tensor, or the work is too large.

    Example:
        >>> import copy, torch, gradproof as gp
        >>> reference = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
        >>> candidate = copy.deepcopy(reference).bfloat16()
        >>> gp.compare(reference, candidate, torch.randn(4, 8)).verdict
        'pass'
        >>> candidate[1].eps = 1e-6
        >>> finding = gp.compare(reference, candidate, torch.randn(4, 8)).findings[0]
        >>> finding.kind, finding.site
        ('different-code', '1')
    """
    __tracebackhide__ = True
    functions = Both(arguments.function(reference, "The reference"), arguments.function(candidate, "The candidate"))
    arguments.loss(loss)
    task = Task(functions, arguments.inputs(args, kwargs), arguments.seed(seed), loss)
    name_map, allowed = NameMap(names), arguments.globs("allow", allow)
    included = None if include is None else arguments.globs("include", include)

    builder, has_backward = ReportBuilder(), False
    with (
        placement.chosen(shadow_device, builder),
        _torch.inconclusive_if_blind(builder),
        Guard(task.seed) as guard,
        torch.inference_mode(False),
        torch.set_grad_enabled(bool(backward)),
        models.no_fast_path(),
    ):
        has_backward = _compare_all(task, included, name_map, allowed, guard, builder)
    if included is None:
        name_map.note_unused(builder)
    builder.note_idle(allowed, "difference")
    matched = counted(sum(row["status"] != "unmatched" for row in builder.sites), "call site")
    claim = f"The models agree, {'forward and backward' if has_backward else 'forward'}, in {matched}"
    return builder.finish(f"{arguments.title(candidate)} against {arguments.title(reference)}", claim)


def _compare_all(
    task: Task,
    included: tuple[str, ...] | None,
    names: NameMap,
    allow: tuple[str, ...],
    guard: Guard,
    builder: ReportBuilder,
) -> bool:
    """Compare the whole models, or each included part. Tells whether each had a backward to compare."""
    has_backward = True
    try:
        for each in [task] if included is None else _parts(task, included, names, guard):
            result = search.run(inputs.subjects(each, guard), names, allow)
            if result.rerouted is not None:
                _compare_in_float32(each, result.rerouted, names, allow, result.builder)
            builder.absorb(result.builder)
            has_backward &= result.has_backward
    except UnsteadyError as error:
        builder.doubt(f"A model does not repeat itself under a fixed seed: {error}.")
    if included is not None:
        builder.note(f"Only the call sites {list(included)} were compared, each on the candidate's inputs.")
    return has_backward


def _compare_in_float32(
    task: Task, shadows: Shadows, names: NameMap, allow: tuple[str, ...], first: ReportBuilder
) -> None:
    """Rounding changed the routing, so compare the formulas again. Of the `first` try only the precision counts."""
    candidate = shadows.models.candidate.subject
    second: Comparison | None
    try:
        with widening.widened(shadows), Guard(task.seed) as guard:
            again = task._replace(inputs=(candidate.args, candidate.kwargs))
            second = search.run(inputs.subjects(again, guard), names, allow)
    except user_code.SubjectError:
        second = None
    if second is None or second.rerouted is not None:
        first.doubt("Rounding changes which experts or branches run, even in float32. Try fewer or other inputs.")
        return
    named = {finding.site for finding in second.builder.findings}
    imprecise = [each for each in first.findings if each.kind == Kind.LOST_PRECISION and each.site not in named]
    first.findings = second.builder.findings + imprecise
    first.doubts += second.builder.doubts
    for what in second.builder.accepted:
        first.accept(what)
    first.note("Rounding changes which experts or branches run, so the formulas were compared in float32.")


def _parts(task: Task, globs: tuple[str, ...], names: NameMap, guard: Guard) -> Iterator[Task]:
    """Each included call site of the candidate, with the reference's module of the same or the mapped name."""
    reference, candidate = inputs.subjects(task, guard)
    modules = reference.sites.modules()
    # The reference's path for each of the candidate's. A rule wins over a module that happens to have that name.
    paths = {plain(path): path for path in modules}
    paths |= {plain(target): path for path in modules if (target := next(names.targets(path))) != path}
    for part in parts.split(candidate, globs):
        site = _site_of(part)
        path = site.partition("#")[0]
        if plain(path) not in paths:
            raise GradproofError(
                f"include= names {path}, and the reference has no module of that name. Map it with names=."
            )
        ours = paths[plain(path)]
        within = Both((reference, ours), (candidate, site))
        yield Task(Both(modules[ours], part.function), (part.args, part.kwargs), task.seed, None, within)


def _site_of(part: Subject) -> str:
    return part.root[0] if part.root else ""
