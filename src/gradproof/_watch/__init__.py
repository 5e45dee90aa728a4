"""`watch`: holds a running training loop to laws that every healthy one obeys, with no reference.

`observer.py` turns what the loop does into the events of `events.py`, and hands each to the laws in `laws/`. These
words are used throughout the package:

    step       From one update of the optimizers to the next. It may hold many forwards and backwards.
    look       A step in which values are read. The others only count, so they never wait for the device.
    deep look  An early look that also follows each torch function from the weights to the loss (`flow.py`).
    sample     A few elements of a tensor, always the same ones (`samples.py`).
    rerun      A forward that we make ourselves, between steps and under a guard (`rerun.py`).
"""

from gradproof._watch.api import Watcher, watch

__all__ = ["Watcher", "watch"]
