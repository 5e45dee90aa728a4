"""Models that are spread over two devices. The stand-in changes torch for good, so it gets a process."""

import subprocess
import sys

import pytest
from torch.utils import backend_registration

from tests.cases.tools import ROOT


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="torch has backends written in Python only from 2.10 on",
)
@pytest.mark.heavy
def test_every_check_on_two_devices():
    command = [sys.executable, "-m", "pytest", "-q", "tests/devices/on_two_devices.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
