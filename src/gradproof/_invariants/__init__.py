"""`check_invariants`: a model must give the same answer when it is run in ways that should not matter.

These words are used throughout the package:

    property  One thing that the answer must not depend on, such as the other rows. Each has a file in `properties/`.
    driver    A function in plain torch that runs the model in some way (`drivers.py`). Scripts quote its source.
    job       A driver with its inputs. `runner.py` runs it in the live shadow.
    trial     A *plain* job, such as a row alone, and a *varied* one, with the parts of their outputs that must agree.
    trait     Words for what sets a trial apart from its siblings, such as "with left padding".

`api.py` validates, `judge.py` runs the trials of each property, `locate.py` names the call site of a failure,
`findings.py` words it, and `verdicts.py` enters it in the report.
"""

from gradproof._invariants.api import check_invariants

__all__ = ["check_invariants"]
