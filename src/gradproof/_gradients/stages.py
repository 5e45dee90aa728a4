"""The stages of one gradient check, in order.

1. `first_runs`: record the subject, run it as it is, and stop at NaN or infinity.
2. `backward_contract`: does each custom backward cope with any layout, and leave its inputs alone?
3. `formula` and `escapes`: is the backward the derivative of the forward, in float64?
4. `opaque` and `node_accuracy`: is each kernel and each custom backward right in its own dtype?
5. `run_accuracy`, or `opaque` again: are the gradients of the real run those that were checked?

`api.py` then goes on to what one run cannot show: other calls, caches, and what lies behind zeros.
"""

from dataclasses import replace

from gradproof._gradients import (
    backward_contract,
    escapes,
    first_runs,
    formula,
    node_accuracy,
    opaque,
    run_accuracy,
)
from gradproof._gradients.checked import CheckedRun
from gradproof._gradients.first_runs import FirstRuns
from gradproof._gradients.formula import CheckedFormula
from gradproof._gradients.waivers import Waivers
from gradproof._numerics import measures
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._overrides import announce
from gradproof._report import ReportBuilder
from gradproof._run.subject import Results, Subject, UnsteadyError
from gradproof._shadow import room
from gradproof._shadow.float64_ops import NoFloat64Error
from gradproof._shadow.recording import Recording, record, wider_options
from gradproof._shadow.tape import Load, Node

_COPIES_OF_OUTPUTS = 2
"""Beside a running shadow, the outputs at the point and their cotangents are kept."""


def run(subject: Subject, allow: tuple[str, ...], builder: ReportBuilder) -> CheckedRun | None:
    """Check a subject. None if that found a fault or cannot tell, which the builder then says."""
    try:
        runs = first_runs.make(subject, builder)
        return None if runs is None else _check_runs(subject, runs, allow, builder)
    except UnsteadyError as error:
        builder.doubt(
            f"The function does not repeat itself under a fixed seed: {error}. Draw random numbers from torch's, "
            "NumPy's or Python's global generator, and keep state in tensors or module attributes."
        )
        return None


def _check_runs(subject: Subject, runs: FirstRuns, allow: tuple[str, ...], builder: ReportBuilder) -> CheckedRun | None:
    """Stages 2 to 5. The recording that is judged need not be the first."""
    earlier_findings = len(builder.findings)
    recording = runs.recording

    announce("trying other gradient layouts")
    contract = backward_contract.check(subject, recording, builder)
    if contract.broken:  # with a packed copy of its gradient for each node, the same fault does not show twice
        recording = record(subject, replace(recording.options, protect=True))

    announce("probing the float64 shadow")
    recording, waivers, result = _check_formula(subject, recording, allow, contract.spoils_saved_values, builder)
    waivers.describe(builder)
    escapes.check(subject, recording, waivers, builder)

    sound_nodes, kernel_resolutions = _check_nodes(subject, recording, waivers, result.blamed, builder)

    # Any fault so far would show again in what follows.
    if len(builder.findings) == earlier_findings:
        backward_contract.check_shortcuts(subject, recording, sound_nodes, builder)
    if len(builder.findings) > earlier_findings:
        return None
    of_real_run = _check_real_run(subject, recording, runs.real, waivers, result, builder)
    if of_real_run is None or not result.verdict.holds:
        return None
    resolution = max(result.verdict.resolution, of_real_run)
    return _summarise(recording, runs.real, waivers, result, resolution, kernel_resolutions)


def _summarise(
    recording: Recording,
    real: Results,
    waivers: Waivers,
    result: CheckedFormula,
    resolution: float,
    kernel_resolutions: dict[Node, float],
) -> CheckedRun:
    """Keep what the account needs, so that the shadow's tensors can be freed."""
    # On a kink the point beside it was judged too, where a ReLU at 0 may be open.
    points = (result.point, result.verdict.probe.point)
    nonzero = {variable.node for point in points for variable, norm in point.norms.items() if norm}
    tested = {node for point in points for node in point.busy} | set(kernel_resolutions)
    drowned = {variable.node: own for variable, own in result.verdict.drowned.items() if variable.node.leaf}
    return CheckedRun(
        recording=recording,
        real=real,
        waivers=waivers,
        resolution=resolution,
        coarser=kernel_resolutions | drowned,
        with_gradient=[leaf for leaf in recording.leaves if leaf.node in nonzero],
        idle_nodes=[node for node in recording.tape.nodes if node.grad_outputs and node not in tested],
    )


def _check_formula(
    subject: Subject, recording: Recording, allow: tuple[str, ...], saved_values_spoiled: bool, builder: ReportBuilder
) -> tuple[Recording, Waivers, CheckedFormula]:
    """Check the formula. Each operator that turns out to have no float64 form takes a new recording without it."""
    while True:
        outputs = sum(output.numel() for output in recording.native.outputs)
        room.require_for_shadow(recording.tape, _COPIES_OF_OUTPUTS * outputs)
        waivers = Waivers(allow, subject.sites, recording.tape)
        try:
            result = formula.check(subject, recording, waivers, builder, saved_values_spoiled=saved_values_spoiled)
            return recording, waivers, result
        except NoFloat64Error as error:
            recording = record(subject, wider_options(recording.options, error))


def _check_nodes(
    subject: Subject, recording: Recording, waivers: Waivers, blamed: set[Node], builder: ReportBuilder
) -> tuple[list[Node], dict[Node, float]]:
    """Check the opaque and the custom nodes in their own dtype. Returns them, and the opaque ones' resolutions."""
    ran = [node for node in recording.tape.nodes if node.grad_outputs and not waivers.covers(node)]
    opaque_nodes = [node for node in ran if node.opaque]
    if opaque_nodes:
        announce("checking opaque kernels in their own dtype")
    resolutions = opaque.check_nodes(subject, recording, opaque_nodes, builder)

    announce("measuring the rounding of the real run")
    right_formulas = [node for node in ran if _is_visible_custom_node(node) and node not in blamed]
    builder.findings += node_accuracy.findings(recording, right_formulas, subject.seed)
    return right_formulas + opaque_nodes, resolutions


def _is_visible_custom_node(node: Node) -> bool:
    """Whether the tape has every operator of a custom node. It lacks the forward of one written in C++."""
    return node.custom and bool(node.forward) and not node.opaque


def _check_real_run(
    subject: Subject,
    recording: Recording,
    real: Results,
    waivers: Waivers,
    result: CheckedFormula,
    builder: ReportBuilder,
) -> float | None:
    """Returns how finely the real run was checked, where 0 is as finely as the formula. None unless it held."""
    why = _why_shadow_falls_short(subject, recording, real)
    if why is None:
        return 0.0 if run_accuracy.check(subject, recording, result, real, builder) else None
    if waivers.nodes or waivers.held_cuts:
        builder.doubt(f"{why}, and a check of the whole run cannot leave its surrogates out. Check the parts alone.")
        return None
    announce("checking the whole run in its own dtype")
    return opaque.check_whole(subject, recording, why, builder)


def _why_shadow_falls_short(subject: Subject, recording: Recording, real: Results) -> str | None:
    """Why the shadow and the kernels' own checks do not cover the real run, if they do not."""
    distance = first_runs.output_distance(real, recording.native)
    if tolerances.computes_other_values(distance, first_runs.output_size(real), measures.eps(recording.lowest_dtype)):
        return "The real run computes other values than the same code run eagerly, as compiled dropout does"
    for node in recording.tape.nodes:
        if node.opaque and node.recall is None and not node.random:
            return f"{node.name} is opaque ({node.opaque}) and cannot be called by itself"
    if write := _unowned_write(recording):
        return f"Code outside autograd writes values that are used at {write.place.line or 'the output'}"
    if subject.through_opaque:
        return "The second derivative goes through an opaque kernel"
    return None


def _unowned_write(recording: Recording) -> Load | None:
    """Values from opaque code that reach an output, and for whose gradient no node answers."""
    tape = recording.tape
    owned = {mark.ref.buffer for node in tape.nodes if node.opaque for mark in node.outputs.values()}
    used = tape.sources([output.value.ref.buffer for output in recording.outputs], tape.forward_end)
    unowned = used - owned
    return next((write for write in tape.hidden_writes if write.ref.buffer in unowned and not write.random), None)
