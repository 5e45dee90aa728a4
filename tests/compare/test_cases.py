"""Re-created porting bugs and benign pairs, with default arguments."""

import pytest

import gradproof as gp
from tests.cases import decoder, sweeps
from tests.cases.divergence_cases import BENIGN, BUGS
from tests.cases.tools import passes


@pytest.mark.parametrize("name", sweeps.one_in(5, BUGS, start=1))
def test_bug_is_one_finding_at_its_site(name):
    report = gp.compare(*BUGS[name]["make"]())
    assert [(f.site, f.phase) for f in report.findings] == [(BUGS[name]["culprit"], BUGS[name]["phase"])], str(report)


@sweeps.seeds(1, 3)
@pytest.mark.parametrize("name", sweeps.one_in(3, BENIGN))
def test_benign_pair_passes(name, seeds):
    reference, candidate, args = BENIGN[name]()
    for seed in seeds:
        passes(gp.compare(reference, candidate, decoder.tokens(2, 8 * seed, seed) if seed else args, seed=seed))
