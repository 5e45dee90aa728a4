"""Each forward reads the weights as the last update left them."""

from weakref import WeakKeyDictionary

from gradproof import _torch
from gradproof._report import Kind
from gradproof._watch import samples
from gradproof._watch.events import Backward, Update
from gradproof._watch.findings import Problem
from gradproof._watch.law import Law, Streaks
from gradproof._watch.registry import Weight


class ForwardsSeePresentWeights(Law):
    """Autograd numbers its nodes as it makes them, so a node older than a weight's update has read its old values."""

    title = "each forward sees the present weights"

    def start(self) -> None:
        self._only_old = self.streaks()
        self._also_old = Streaks(self.clock)
        self._updated_at: WeakKeyDictionary[Weight, int] = WeakKeyDictionary()

    def after_update(self, update: Update) -> None:
        # Within a backward on an accelerator this is another thread, with numbers of its own.
        now = _torch.last_node_number() if _torch.running_node() is None else -1
        for move in update.moves:
            if not samples.are_equal(move.before, move.after):
                self._updated_at[move.weight] = now

    def before_backward(self, backward: Backward) -> None:
        leaves = {w: (leaf, at) for w, leaf in backward.leaves.items() if (at := self._updated_at.get(w)) is not None}
        if not leaves:
            return
        self.tested = True
        old = [weight for weight, (leaf, updated) in leaves.items() if leaf.oldest_read <= updated]
        stale = [weight for weight in old if leaves[weight][0].newest_read <= leaves[weight][1]]
        if (began := self._only_old.count(backward.position, bool(stale))) is not None:
            self._tell(backward, stale, began, certain=True)
        if (began := self._also_old.count(backward.position, bool(old) and not stale)) is not None:
            self._tell(backward, old, began, certain=False)

    def _tell(self, backward: Backward, weights: list[Weight], began: int, certain: bool) -> None:
        def message(names: str) -> str:
            if not certain:
                return (
                    f"The backward also runs through the graphs of earlier steps, back to {names}, so it grows with "
                    "each step. Detach what is kept from one step to the next, such as a hidden state or a running sum."
                )
            is_autocast = any(forward.autocast for forward in backward.forwards)
            cause = "An autocast region keeps its casts until it ends, so enter it anew for each forward."
            return (
                f"The loss is computed from {names} as they were before the last update, so the forward never sees "
                f"what is learned. {cause if is_autocast else 'Compute whatever is derived from them in each step.'}"
            )

        self.tell(
            Problem(
                kind=Kind.STALE_WEIGHTS,
                message=message,
                line=backward.line,
                phase="forward",
                certain=certain,
                weights=weights,
                step=began,
            )
        )
