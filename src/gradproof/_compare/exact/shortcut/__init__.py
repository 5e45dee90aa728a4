"""Two large models mostly run the same operators on equal weights, and that part needs no shadow.

`regions.py` finds the call sites whose code differs. `lockstep.py` shows that everything else is equal, provided that
those sites hand on equal tensors. `proof.py` runs just those sites in the shadow, to see that they do.

The shortcut can only end in a pass. At the first doubt it gives up, and the full search runs.
"""

from gradproof._compare.exact.shortcut.proof import Proof, prove

__all__ = ["Proof", "prove"]
