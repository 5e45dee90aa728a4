"""The answer is the same after a round trip through the saved state."""

from collections.abc import Iterator

from gradproof._invariants import drivers
from gradproof._invariants.inputs import Inputs
from gradproof._invariants.properties.base import Property
from gradproof._invariants.trials import Driver, Job, Trial


class Reload(Property):
    """The state is saved and loaded in its real dtypes, so what that rounds away counts."""

    name = "reload"
    advice = "Look there for a tensor or a flag that state_dict() leaves out or rounds, or that loading changes."
    wakes_zeros = False

    def start(self) -> Inputs:
        if self.target.options.make_model is not None:  # an error in it is the user's to see
            self.target.runner.run(self._reloading(self.target.small_inputs, drivers.forward))
        return self.target.few_rows()

    def trials(self, inputs: Inputs) -> Iterator[Trial]:
        where = "a copy with other weights" if self.target.options.make_model is None else "make_model()"
        # Running statistics count only in eval mode.
        ways: list[Driver] = (
            [drivers.forward, drivers.in_eval_mode] if self.target.model.training else [drivers.forward]
        )
        for driver in ways:
            plain = Job(inputs, driver, real_draws=True)
            yield Trial(f"when its state_dict() is loaded into {where}", plain, self._reloading(inputs, driver))

    def _reloading(self, inputs: Inputs, driver: Driver) -> Job:
        make_model = self.target.options.make_model
        if make_model is None:
            return Job(inputs, driver, prepare=drivers.reloaded, real_draws=True)
        return Job(inputs, driver, prepare=drivers.rebuilt, prepare_options={"make_model": make_model}, real_draws=True)
