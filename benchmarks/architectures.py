"""`check`, `compare` and `diff` on tiny random models from transformers, healthy and with a planted fault.

Run `python -m benchmarks.architectures`; further words keep only those architectures. A healthy model is checked by
itself, and compared and diffed over two steps against its bfloat16 copy. A fault is an error of 1% at one call site,
drawn at random among those whose output gets a gradient. It is in the backward for `check`, and in the forward or the
backward, by a coin, for `compare` and for `diff` of sketches. It counts if the only finding is at that very site.
"""

import contextlib
import copy
import io
import random
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

import gradproof as gp
from benchmarks import aims
from benchmarks.planting import site_name, sites, with_fault
from tests.cases.architectures import ARCHITECTURES, batch, build

TOOLS = ("check", "compare", "diff")
FAULTS = 3


def loss_of(output):
    return output[0].float().sin().mean()


def recorded(model, path):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    quiet = contextlib.redirect_stderr(io.StringIO())  # each recording would say how fast it fills the disk
    with quiet, gp.record(model, path, optimizer=optimizer, detail="sketch", overwrite=True):
        for step in range(2):
            loss_of(model(**batch(model, step))).backward()
            optimizer.step()
            optimizer.zero_grad()
    return path


def run(tool, reference, candidate, folder):
    try:
        if tool == "check":
            return gp.check(candidate, (), batch(candidate))
        if tool == "compare":
            return gp.compare(reference, candidate, (), batch(reference))
        return gp.diff(recorded(reference, Path(folder, "a")), recorded(candidate, Path(folder, "b")))
    except Exception as error:
        return error


def inner_sites(model):
    found = sites(model, lambda twin: loss_of(twin(**batch(twin))).backward())
    return [(path, call) for path, call in found if path]


def words(result):
    if isinstance(result, Exception):
        return repr(result)[:300]
    return "; ".join(f"{f.kind} at {f.site!r}: {f.message[:200]}" for f in result.findings) or result.summary


def main(*names):
    counts = Counter()
    for name in names or ARCHITECTURES:
        model, draw, family = build(name), random.Random(name), ARCHITECTURES[name][0]
        places = inner_sites(model)
        counts[family, "models"] += 1
        for tool in TOOLS:
            with tempfile.TemporaryDirectory() as folder:
                result = run(tool, model, model if tool == "check" else copy.deepcopy(model).bfloat16(), folder)
                counts[family, tool] += (ok := isinstance(result, gp.Report) and result.ok)
                if not ok:
                    print(f"{name}, healthy, {tool}: {words(result)}", file=sys.stderr, flush=True)
                for path, call in draw.sample(places, FAULTS):
                    phase, site = (
                        "backward" if tool == "check" else draw.choice(["forward", "backward"]),
                        site_name(path, call),
                    )
                    result = run(tool, model, with_fault(model, path, call, phase), folder)
                    named = isinstance(result, gp.Report) and [(f.site, f.phase) for f in result.findings] == [
                        (site, phase)
                    ]
                    counts[family, tool, "named"] += named
                    if not named:
                        print(f"{name}, {phase} of {site}, {tool}: {words(result)}", file=sys.stderr, flush=True)
    print(
        "| Family | Models | Healthy: `check`, `compare`, `diff` pass | Faults for each | Named exactly by each |\n|"
        + " --- |" * 5
    )
    families = list(dict.fromkeys(key[0] for key in counts))
    for label, chosen in [*((family, [family]) for family in families), ("all", families)]:

        def total(*key, chosen=chosen):
            return sum(counts[family, *key] for family in chosen)

        passed, named = (", ".join(str(total(tool, *more)) for tool in TOOLS) for more in ((), ("named",)))
        print(f"| {label} | {total('models')} | {passed} | {FAULTS * total('models')} | {named} |")
    for tool in TOOLS:  # `total` now counts all families
        aims.hold(f"The number of healthy models that {tool} does not pass", total("models") - total(tool), most=0)
        aims.hold(f"The share of faults that {tool} names", total(tool, "named") / total("models") / FAULTS, least=0.95)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    main(*sys.argv[1:])
