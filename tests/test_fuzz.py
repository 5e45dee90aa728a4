"""Damaged files under a memory cap: a reader may only succeed, or raise `GradproofError`."""

import json
import random
import resource
import shutil
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from torch import nn

import gradproof as gp
from gradproof._cli import files, tables
from gradproof._compare.names import NameMap
from gradproof._traces.overview import overview
from gradproof._traces.store import folder
from tests.cases.tools import ROOT

STORED = ROOT / "tests/traces/stored"
ODD = [
    None,
    True,
    -1,
    0,
    1,
    2,
    3,
    2**31,
    2**62,
    10**30,
    1e308,
    0.5,
    "",
    "x",
    "bool",
    "complex64",
    "\ud800",
    [],
    [0],
    [[0, 0]],
    [[1, 2]],
    [2**40, 2**20],
    {},
    {"tensor": "x"},
]
PIECES = [
    b"\0",
    b"\xff",
    b'"',
    b"\n",
    b"\r",
    b",",
    b"[" * 3000,
    b"*",
    b"9" * 5000,
    b"1e999",
    b"nan",
    b"-",
    b"\\ud800",
    b"=",
    b"{",
    b".",
]
HEADROOM = 2**30


def damaged_bytes(data, draw):
    for _ in range(draw.choice((1, 1, 2, 5))):
        at = draw.randrange(min(len(data), draw.choice((64, 10**9))) + 1)
        piece = draw.choice([b"", bytes([draw.randrange(256)]), draw.choice(PIECES), data[at : at + 40] * 2])
        data = data[:at] + piece + (data[at + draw.choice((0, 1, 8)) :] if draw.random() < 0.9 else b"")
    return data


def damage_data(data, draw):
    """Change, drop or repeat one part of a JSON value, deep inside it."""
    while True:
        key = draw.choice(list(data) if isinstance(data, dict) else range(len(data)))
        if not (isinstance(data[key], dict | list) and data[key] and draw.random() < 0.85):
            break
        data = data[key]
    choice = draw.random()
    if choice < 0.15:
        del data[key]
    elif choice < 0.25 and isinstance(data, list):
        data.append(data[key])
    else:
        data[key] = (
            draw.randrange(30) if type(data[key]) is int and choice < 0.6 else json.loads(json.dumps(draw.choice(ODD)))
        )


def read_trace(healthy, path):
    overview(str(path), None)
    gp.diff(healthy, path).to_dict()
    str(gp.diff(path, healthy))
    trace = gp.open_trace(path)
    for step in trace.steps:
        for site in trace.sites(step):
            trace.summary(step, site)
            trace.output(step, site), trace.input_gradients(step, site)
        for name in trace.parameters(step):
            trace.update(step, name)


def trace_case(home, draw):
    healthy = STORED / draw.choice(["v1-full", "v1-sketch", "v2-full", "v2-sketch", "v3-full", "v3-sketch"])
    shutil.rmtree(home / "trace", ignore_errors=True)
    path = shutil.copytree(healthy, home / "trace")
    if draw.random() < 0.2:
        file = draw.choice(sorted(each for each in path.rglob("*") if each.is_file()))
        file.write_bytes(damaged_bytes(file.read_bytes(), draw))
    elif draw.random() < 0.05:
        data = json.loads((path / "trace.json").read_text())
        damage_data(data, draw)
        (path / "trace.json").write_text(json.dumps(data))
    else:  # with a valid checksum, so that it gets past that
        file = draw.choice(sorted(path.rglob("step.json")))
        data = json.loads(file.read_text())["data"]
        damage_data(data, draw)
        folder.write_index(file, data)
    return partial(read_trace, healthy, path)


def dump_case(home, draw):
    arrays, suffix = {"a.0": np.ones((3, 4), "float32"), "b": np.arange(5)}, draw.choice([".npz", ".safetensors"])
    healthy, path = home / f"healthy{suffix}", home / f"dump{suffix}"
    np.savez_compressed(healthy, **arrays) if suffix == ".npz" else safetensors.numpy.save_file(arrays, healthy)
    path.write_bytes(damaged_bytes(healthy.read_bytes(), draw))
    return partial(read_trace, healthy, path)


def use_names(path):
    list(NameMap(files.read_names(path)).targets("layers.1.attention.out"))


def use_rules(path):
    gp.param_groups(nn.Linear(2, 2), files.read_rules(path), lr=0.1, weight_decay=0.1)


TEXTS = [
    (".json", b'{"layers.*": "blocks.*", "head": {"0": "out"}}', use_names),
    (".toml", b'[names]\n"layers.*.attention" = "blocks.*.attn"\nhead.0 = 1\n', use_names),
    (".json", b'{"*bias": {"decay_mult": 0}, "*": {"lr_mult": 0.5}}', use_rules),
    (".toml", b'["*bias"]\ndecay_mult = 0\n["*"]\nlr_mult = 2.5\n', use_rules),
    (
        ".csv",
        b'Title\r\nid;text\r\n1;"a; b"\r\n2;"two\nlines"\r\n',
        lambda path: tables.read_column(path, "text", None, []),
    ),
]


def text_case(home, draw):
    suffix, data, use = draw.choice(TEXTS)
    if suffix == ".json" and draw.random() < 0.5:
        parsed = json.loads(data)
        damage_data(parsed, draw)
        data = json.dumps(parsed).encode()
    else:
        data = damaged_bytes(data.decode().encode(draw.choice(["utf-8", "utf-8", "utf-16"])), draw)
    (home / f"file{suffix}").write_bytes(data)
    return partial(use, str(home / f"file{suffix}"))


def fuzz(home, count):
    """Runs in a process of its own, since the cap cannot be lifted."""
    read_trace(STORED / "v1-full", STORED / "v1-full")
    if sys.platform == "linux":  # macOS does not enforce such a cap
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + HEADROOM, used + HEADROOM))
    escaped, refused = {}, 0
    for make, cases in ((trace_case, count), (dump_case, count), (text_case, 4 * count)):
        for seed in range(cases):
            read = make(Path(home), random.Random(seed))
            try:
                read()
            except gp.GradproofError:
                refused += 1
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                escaped.setdefault(
                    (place.filename, place.lineno), f"{make.__name__}, seed {seed}: {traceback.format_exc(-3)}"
                )
    assert not escaped, "\n".join(escaped.values())
    assert 0.3 < refused / (6 * count) < 0.95  # some damage is harmless, and reaches the code behind the readers


@pytest.mark.parametrize("count", [200, pytest.param(3000, marks=pytest.mark.heavy)])
def test_only_our_error_comes_out(tmp_path, count):
    code = f"from tests.test_fuzz import fuzz; fuzz({str(tmp_path)!r}, {count})"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-8000:]
