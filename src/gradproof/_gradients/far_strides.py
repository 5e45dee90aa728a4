"""The check ran on a packed copy of an argument whose elements lie far apart. One real run gets its own strides."""

from gradproof._gradients import first_runs, real_gradients
from gradproof._gradients.checked import CheckedRun
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.words import listing
from gradproof._run.subject import Subject


def check(subject: Subject, checked: CheckedRun, builder: ReportBuilder) -> None:
    """Report outputs or gradients that are others with the real strides."""
    if not subject.far_strides:
        return
    run = subject.with_far_strides().run()
    names = [subject.name(tensor) for tensor in subject.far_strides]
    cause = f"with the strides of {listing(names)} than with a packed copy. Look for an offset that overflows 32 bits."
    if first_runs.differ_in_outputs(run, checked.real, checked.recording):
        message = f"The function gives other outputs {cause}"
        builder.findings.append(Finding(kind=Kind.WRONG_VALUE, message=message, names=tuple(names), phase="forward"))
    elif changes := real_gradients.changed(checked.recording, run.gradients, checked.real.gradients):
        finding = Finding(
            kind=Kind.WRONG_GRADIENT,
            message=f"The gradient of {changes[0].leaf.name} is another {cause}",
            names=real_gradients.names(changes),
            phase="backward",
            evidence=changes[0].evidence(),
        )
        builder.findings.append(finding)
