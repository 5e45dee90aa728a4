"""Which steps of a trace can be judged, and what leaves the verdict open."""

from gradproof._compare.roles import Both, Role
from gradproof._report import ReportBuilder
from gradproof._report.words import steps_text
from gradproof._run.model import Run
from gradproof._traces.store.ranks import Ranked
from gradproof._traces.store.sources import Source


def common_steps(sources: Both[Source], builder: ReportBuilder) -> list[int]:
    """The steps that both runs have."""
    common = set(sources.reference.steps) & set(sources.candidate.steps)
    unfinished = {number for source in sources if isinstance(source, Ranked) for number in source.unfinished}
    for role, source in zip(Role, sources, strict=True):
        doubt_unfinished(source, builder)
        if alone := sorted(set(source.steps) - common - unfinished):
            builder.note(f"Only the {role} has {steps_text(alone)}.")
    if not common:
        builder.doubt("The runs have no recorded step in common. Record the same steps of both.")
    return sorted(common)


def doubt_unfinished(source: Source, builder: ReportBuilder) -> None:
    """A step that only some ranks finished leaves the verdict open."""
    if isinstance(source, Ranked):
        for text in source.doubts():
            builder.doubt(text)


def is_blind(run: Run, builder: ReportBuilder) -> bool:
    """Whether the recorder missed a part of the step. That leaves the verdict open: a gap is no evidence."""
    for reason in run.blind_spots:
        builder.doubt(f"The trace is incomplete, because {reason}. Record it with a newer gradproof or another torch.")
    return bool(run.blind_spots)
