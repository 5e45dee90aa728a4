"""What must hold before two recorded models can be compared in the shadow."""

from dataclasses import replace

from gradproof._compare.alignment import CallPair
from gradproof._compare.common_causes import first_other_shapes
from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.exact.draws import Draws
from gradproof._compare.exact.models import RecordedModel, record_model
from gradproof._compare.roles import Both, Role
from gradproof._report import Finding, GradproofError
from gradproof._shadow import finite, room


def require_results(models: Both[RecordedModel], returns_values: Both[bool]) -> None:
    """Each model must return something, unless one of them writes its results. `returns_values` beside tensors."""
    if any(model.written for model in models) and not any(model.root.outputs for model in models):
        return
    for role in Role:
        if not (models[role].root.outputs or returns_values[role] or models[role].written):
            raise GradproofError(
                f"The {role} returns no tensor with elements to compare, and no other value. If it calls Flax, "
                "pass the nnx module itself, or module.bind(variables)."
            )


def other_shapes(root: CallPair) -> Discrepancy | None:
    """If the outputs cannot be compared, the first site that takes alike tensors and returns unlike ones."""
    if not all(call.outputs for call in root.calls):
        return None
    paired = {tensor.name for tensor in root.outputs}
    unlike = [name for name in root.candidate.outputs if name in root.reference.outputs and name not in paired]
    if paired and not unlike:
        return None
    return first_other_shapes(root, unlike[0] if unlike else "")


def non_finite(model: RecordedModel, role: Role, draws: Draws) -> list[Finding]:
    """Where NaN or infinity is born, if a model has any in its outputs or gradients."""
    results = model.recording.native
    in_outputs = finite.bad_outputs(results)
    if not (in_outputs or finite.bad_gradients(results)):
        return []
    traced = record_model(model.subject, draws, replace(model.recording.options, trace=True)).recording
    found = (
        [finite.output_finding(model.subject, traced, results)]
        if in_outputs
        else finite.gradient_findings(traced, results)
    )
    return [replace(finding, message=f"In the {role}: {finding.message}") for finding in found]


def require_room(models: Both[RecordedModel]) -> None:
    """One shadow runs at a time, and what it is held against waits on a shelf."""
    for model in models:
        room.require_for_shadow(model.tape)
