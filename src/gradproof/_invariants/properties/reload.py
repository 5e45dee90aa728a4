"""The answer is the same after a round trip through the saved state."""

from collections.abc import Iterator

from gradproof._invariants import drivers
from gradproof._invariants.inputs import Inputs
from gradproof._invariants.properties.base import Property
from gradproof._invariants.trials import Job, Trial


class Reload(Property):
    """The state is saved and loaded in its real dtypes, so what that rounds away counts."""

    name = "reload"
    advice = "Look there for a tensor or a flag that state_dict() leaves out or rounds, or that loading changes."
    wakes_zeros = False

    def start(self) -> Inputs:
        inputs = self.target.inputs
        return inputs if self.target.layout(inputs).rows_error else inputs.first_rows(2)

    def trials(self, inputs: Inputs) -> Iterator[Trial]:
        make_model = self.target.options.make_model
        where = "a scrambled copy" if make_model is None else "make_model()"
        prepare, options = (drivers.reloaded, {}) if make_model is None else (drivers.rebuilt, {"make_model": make_model})
        # Running statistics count only in eval mode.
        for driver in [drivers.forward, drivers.in_eval_mode] if self.target.model.training else [drivers.forward]:
            varied = Job(inputs, driver, prepare=prepare, prepare_options=options, real_draws=True)  # type: ignore[arg-type]
            yield Trial(f"when its state_dict() is loaded into {where}", Job(inputs, driver, real_draws=True), varied)

