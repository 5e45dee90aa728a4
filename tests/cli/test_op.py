import json
import subprocess
import sys

import pytest

from tests.cases.tools import ROOT

KERNELS = """
import ctypes
import torch
import gradproof as gp

def right(x):
    print("noise")
    return x.exp()

def wrong(x):
    return x.exp() + (x.shape[-1] >= 16)

def crashing(x):
    if x.shape[-1] > 32:
        ctypes.string_at(0)
    return x.exp()

spec = gp.OpSpec(torch.exp, lambda make, n: make(2, n, grad=False), sizes={"n": 5}, dtypes=["float32"])
"""


def run(*words, cwd=ROOT):
    return subprocess.run([sys.executable, *map(str, words)], cwd=cwd, capture_output=True, text=True)


def op(*words, cwd=ROOT):
    done = run("-m", "gradproof", "op", *words, cwd=cwd)
    assert "Traceback" not in done.stderr, done.stderr
    return done


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my kernels.py").write_text(KERNELS)
    return tmp_path


def test_pass(folder):
    done = op("my kernels.py:spec", "my kernels.py:right", "--json", "-", "--html", "a.html", cwd=folder)
    assert done.returncode == 0 and json.loads(done.stdout)["grid"] and "noise" in done.stderr
    assert '<table class="cases">' in (folder / "a.html").read_text()


@pytest.mark.heavy
def test_failure_with_its_script(folder):
    done = op("my kernels.py:spec", "my kernels.py:wrong", "--script", "again.py", cwd=folder)
    assert done.returncode == 1 and "the last dimension is 16 or more" in " ".join(done.stdout.split())
    assert "AssertionError" in run(folder / "again.py").stderr
    (folder / "my kernels.py").write_text(KERNELS.replace(" + (x.shape[-1] >= 16)", ""))
    assert run(folder / "again.py").returncode == 0


@pytest.mark.heavy
def test_a_crash_names_its_input(folder):
    done = op("my kernels.py:spec", "my kernels.py:crashing", "--script", "again.py", "--json", "-", cwd=folder)
    (finding,) = json.loads(done.stdout)["findings"]
    assert done.returncode == 1 and finding["kind"] == "crash" and "segmentation fault" in finding["message"]
    assert finding["evidence"]["input"] == "(float32[2, 33])"
    assert run(folder / "again.py").returncode < 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["softmx", "my kernels.py:right"], "It has attention"),
        (["softmax", "my kernels.py:rigth"], "The closest: right"),
        (["softmax", "my kernels.py:right", "--script", "my kernels.py"], "would overwrite"),
    ],
)
@pytest.mark.heavy
def test_bad_input(folder, words, message):
    done = op(*words, cwd=folder)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.heavy
def test_cpp_example():
    assert op("renorm", "examples/renorm/kernel.py:right", "--device", "cpu").returncode == 0
    (finding,) = json.loads(op("renorm", "examples/renorm/kernel.py:swapped", "--json", "-").stdout)["findings"]
    assert finding["evidence"]["shapes"] == {"args[0]": [8, 1]} and "is 8 or more" in finding["message"]


@pytest.mark.heavy
def test_triton_example():
    done = op("softmax", "examples/triton_softmax.py:right", "--json", "-")
    assert done.returncode == 0, done.stdout
    assert json.loads(done.stdout)["summary"].startswith("Values and gradients")
    (finding,) = json.loads(op("softmax", "examples/triton_softmax.py:zero_padded", "--json", "-").stdout)["findings"]
    assert "the last dimension is not a power of two" in finding["message"]
