"""The shadow on the CPU, for a device without float64. The stand-in changes torch for good, so it gets a process."""

import subprocess
import sys

import pytest
import torch
from torch.utils import backend_registration

import gradproof as gp
from tests.cases.tools import ROOT, passes, randn


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="torch has backends written in Python only from 2.10 on",
)
@pytest.mark.heavy
@pytest.mark.parametrize("part", ["not heavy", "heavy"])
def test_every_check_on_the_stand_in(part):
    command = [sys.executable, "-m", "pytest", "-q", "-m", part, "tests/devices/on_stand_in.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_on_the_cpu_the_choice_changes_nothing():
    plain, chosen = (gp.check_gradients(torch.sin, randn(4), shadow_device=device) for device in (None, "cpu"))
    assert str(passes(chosen)) == str(plain)


@pytest.mark.parametrize("device", ["cuda", "gpu", 0])
def test_another_device_is_refused(device):
    with pytest.raises(gp.GradproofError, match="can only be 'cpu'"):
        gp.check_gradients(torch.sin, randn(4), shadow_device=device)
