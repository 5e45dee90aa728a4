"""The verdicts other than a pass that are right, and why."""

import re

THEIRS = "their fault"
MEANT = "deliberate"

# The library, a regular expression for the subjects, the checks, the cause and the reason.
SETTLED = []


def cause(library, name, check):
    for of_library, pattern, checks, found, _ in SETTLED:
        if of_library == library and re.fullmatch(pattern, name) and check in checks.split():
            return found
    return None
