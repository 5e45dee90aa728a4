"""The scenes of `gradproof demo`: real checks on small models with planted bugs."""

from collections.abc import Callable
from dataclasses import dataclass

from gradproof._demo import gradients, invariants, ports, runs, ties, training
from gradproof._report import Kind, Report


@dataclass(frozen=True)
class DemoScene:
    """A check, and the kind and site of the bug that was planted for it; None for a healthy model."""

    story: str
    run: Callable[[], Report]
    planted: tuple[Kind, str] | None

    def succeeded(self, report: Report) -> bool:
        """Whether the report shows the planted bug and nothing else."""
        if self.planted is None:
            return report.ok
        return [(finding.kind, finding.site) for finding in report.findings] == [self.planted]


SCENES = [
    DemoScene("A healthy transformer in bfloat16, with dropout and a tied head.", gradients.healthy, None),
    DemoScene(
        "The same model. One layer's activation has a backward that is 1% off.",
        gradients.wrong_activation,
        (Kind.WRONG_GRADIENT, "layers.2.act"),
    ),
    DemoScene(
        "The same model. One norm detaches its scale.", gradients.detached_norm, (Kind.CUT_GRADIENT, "layers.1.norm")
    ),
    DemoScene(
        "An embedding bag whose backward forgets the mean.", gradients.bag_without_mean, (Kind.WRONG_GRADIENT, "")
    ),
    DemoScene("One element among a million is 1% off.", gradients.one_wrong_element, (Kind.WRONG_GRADIENT, "")),
    DemoScene(
        "The transformer, with one norm that takes its mean over the whole batch. No reference is needed.",
        invariants.norm_across_rows,
        (Kind.BROKEN_INVARIANT, "layers.1.norm"),
    ),
    DemoScene("The transformer against its own bfloat16 copy.", ports.healthy_cast, None),
    DemoScene(
        "The same copy, with one norm's eps changed by far less than bfloat16 can show.",
        ports.changed_eps,
        (Kind.DIFFERENT_CODE, "layers.2.norm"),
    ),
    DemoScene(
        "A watched training loop. The head is replaced after the optimizer is built.",
        training.head_replaced_too_late,
        (Kind.NEVER_STEPPED, "head"),
    ),
    DemoScene(
        "Two recorded training runs. From step 3 on, one uses the activation with the wrong backward.",
        runs.late_bug,
        (Kind.DIFFERENT_GRADIENT, "layers.2.act"),
    ),
    DemoScene("The transformer after load_state_dict(assign=True).", ties.loaded_with_assign, (Kind.HALF_TIE, "head")),
]
