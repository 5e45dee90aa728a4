"""`compare`: validates the call, guards the user's state, and runs the stages."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from gradproof import _torch
from gradproof._compare.exact import attempts, inputs, models
from gradproof._compare.exact.inputs import Task
from gradproof._compare.exact.search import Request
from gradproof._compare.names import NameMap, plain
from gradproof._compare.roles import Both
from gradproof._compare.steered import entry as steered
from gradproof._numerics import measures, placement
from gradproof._report import GradproofError, Report, ReportBuilder
from gradproof._report.coverage import Coverage, Item, Part, Status
from gradproof._report.words import counted
from gradproof._run import arguments, parts, tree, user_code
from gradproof._run.arguments import Globs
from gradproof._run.guard import Guard
from gradproof._run.interrupts import interruptible
from gradproof._run.keywords import with_keyword_hints
from gradproof._run.subject import Subject, UnsteadyError
from gradproof._shadow import room
from gradproof._sources import formats, offloading


@with_keyword_hints
@interruptible
@offloading.with_weights_in_place
def compare(
    reference: Any,
    candidate: Any,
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

    Either may also be the path of an `.onnx` file, an onnxruntime session, a `torch.export.ExportedProgram` or a Flax
    module, and the candidate may be quantised. docs/shipping.md says what is compared then.

    Args:
        reference: The model that is taken to be right.
        candidate: The model under test. Findings use its names, if it is a torch module.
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
        GradproofError: A model raises, returns nothing or cannot be loaded, or the work is too large.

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
    functions = Both(_model(reference, "The reference"), _model(candidate, "The candidate"))
    arguments.loss(loss)
    task = Task(functions, arguments.inputs(args, kwargs), arguments.seed(seed), loss)
    name_map, allowed = NameMap(names), arguments.globs("allow", allow)
    included = None if include is None else arguments.globs("include", include)

    builder = ReportBuilder()
    with (
        placement.chosen(shadow_device, builder),
        _torch.inconclusive_if_blind(builder),
        torch.inference_mode(False),
        torch.set_grad_enabled(bool(backward)),
        _torch.no_fused_transformers(),
    ):
        if _is_empty(task):
            builder.doubt("The batch is empty, so there is nothing to compare. Pass at least one row.")
        elif steered.applies(functions):
            steered.compare(task, allowed, included, builder)
        else:
            ways_out = [room.BY_PARTS, *([room.FREEZE, "pass backward=False"] if backward else [])]
            with (
                room.for_check(functions, ways_out, backward=bool(backward) and included is None),
                Guard(task.seed) as guard,
            ):
                _compare_all(task, included, Request(name_map, allowed), guard, builder)
    if included is None:
        name_map.note_unused(builder)
    builder.note_idle(allowed, "difference")
    _doubt_empty_pass(builder)
    return builder.finish(f"{formats.title(candidate)} against {formats.title(reference)}", _claim(builder.coverage))


def _model(model: Any, role: str) -> Any:
    formats.refuse_unsafe(model)
    return model if formats.is_graph(model) else arguments.function(model, role)


def _is_empty(task: Task) -> bool:
    given = [tensor for _, tensor in tree.tensors(task.inputs)]
    return bool(given) and (given[0].shape[:1] == (0,) or not any(tensor.numel() for tensor in given))


def _compare_all(
    task: Task, included: tuple[str, ...] | None, request: Request, guard: Guard, builder: ReportBuilder
) -> None:
    """Compare the whole models, or each included part."""
    try:
        for each in [task] if included is None else _parts(task, included, request.names, guard):
            builder.absorb(attempts.compare(each, request, guard))
    except user_code.SubjectError as error:
        _refuse_if_cast_in_place(task, error)
        raise
    except UnsteadyError as error:
        builder.doubt(f"A model does not repeat itself under a fixed seed: {error}.")
    if included is not None:
        builder.coverage.exclude([Item(Part.RUN, "")], "include= leaves out the other call sites.")
        builder.note(f"Only the call sites {list(included)} were compared, each on the candidate's inputs.")


def _refuse_if_cast_in_place(task: Task, error: user_code.SubjectError) -> None:
    """After `compare(model, model.bfloat16(), x)`, no model is left that takes the dtype of `x`."""
    weight = models.main_weight(task.functions.reference)
    if weight is None or task.functions.reference is not task.functions.candidate:
        return
    if any(each.is_floating_point() and each.dtype != weight.dtype for _, each in tree.tensors(task.inputs)):
        raise GradproofError(
            f"The reference and the candidate are one model, in {measures.dtype_name(weight.dtype)}, and the inputs "
            "have another dtype. .to() and .bfloat16() cast a module in place: load it again, and use "
            f"copy.deepcopy(model) for one side. {error}"
        ) from error.__cause__


def _doubt_empty_pass(builder: ReportBuilder) -> None:
    """Zeros agree whatever the code does, so they verify nothing."""
    coverage = builder.coverage
    if builder.findings or builder.doubts or builder.accepted or coverage.having(Status.NOT_CHECKED):
        return
    results = [Part.OUTPUT, Part.ARGUMENT, Part.BUFFER]
    results += [Part.SITE] if coverage.having(Status.EXCLUDED, Part.OUTPUT) else []  # as include= leaves a graph's
    if not any(coverage.verified(part, "forward") for part in results):
        builder.doubt(
            "The models have no output in common that is not zero, so nothing was compared. Use other inputs."
        )


def _claim(coverage: Coverage) -> str:
    phases = "forward and backward" if coverage.verified(phase="backward") else "forward"
    sites = {item.name for item in coverage.verified(Part.SITE)}
    return f"The models agree, {phases}, in {counted(len(sites), 'call site')}"


def _parts(task: Task, globs: tuple[str, ...], names: NameMap, guard: Guard) -> Iterator[Task]:
    """Each included call site of the candidate, with the reference's module of the same or the mapped name."""
    reference, candidate = inputs.subjects(inputs.without_added_gradients(task), guard)  # each part adds its own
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
