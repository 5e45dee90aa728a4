"""Every check that applies, over the public layers, losses, optimizers and models of other libraries.

Run `python -m benchmarks.hunt [--log FILE] [LIBRARY[:PATTERN] ...]`, where `requirements.txt` beside this is installed.
A regular expression keeps only the subjects that it finds. The log gets each report, as a line of JSON.
"""

import argparse
import json
import multiprocessing
import os
import re
import resource
import sys
import warnings
from collections import Counter

import torch

from benchmarks import aims
from benchmarks.hunt import libraries, settled, subjects, trials

MOST_SECONDS = 90
COLUMNS = ["subjects", "pass", settled.MEANT, settled.THEIRS, "ours", "planted", "found", "named"]


def in_child(subject, pipe):
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    try:
        torch.manual_seed(0)
        subject.build()
    except Exception as error:
        pipe.send({"left out": repr(error)[:200]})
        return
    pipe.send(trials.run(subject))


def isolated(subject):
    """A process for each subject, so that one which crashes or leaves state behind cannot touch the next."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=in_child, args=(subject, theirs))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return {"process": {"verdict": "crash", "text": "It died, or ran out of time."}}
    finally:
        child.join()


def cause_of(library, name, check, result):
    """What is deliberate must pass once `allow=` names the sites in the report."""
    cause = settled.cause(library, name, check) or "ours"
    is_allowed = "allowed" not in result or result["allowed"]["verdict"] in ("pass", "warning")
    return "ours" if cause == settled.MEANT and not is_allowed else cause


def tally(library, name, results):
    """A subject counts against gradproof unless each verdict other than a pass has been settled otherwise."""
    others = [check for check, result in results.items() if result["verdict"] != "pass"]
    causes = {cause_of(library, name, check, results[check]) for check in others}
    counts = Counter(["subjects", max(causes, key=COLUMNS.index, default="pass")])
    for planted in (result["planted"] for result in results.values() if "planted" in result):
        is_found = planted["verdict"] == "fail"
        is_named = is_found and ("site" not in planted or planted["sites"][0] == planted["site"])
        counts.update(planted=1, found=int(is_found), named=int(is_named))
    return counts


def hunt(library, pattern, log):
    counts = Counter()
    for subject in libraries.SUBJECTS[library]():
        if not re.search(pattern, subject.name):
            continue
        results = isolated(subject)
        print(json.dumps({"library": library, "name": subject.name, **results}, default=str), file=log, flush=True)
        if "left out" not in results:
            counts += (own := tally(library, subject.name, results))
            if own["ours"] or own["found"] < own["planted"]:
                print(f"{library}.{subject.name} needs a look.", file=sys.stderr)
    return counts


def warm_up():
    """Torch loads much of itself on first use, which each child would do again."""
    trials.run(subjects.given("", lambda: torch.nn.Linear(4, 4), subjects.normal(subjects.ROWS, 4)))
    trials.watched(torch.optim.AdamW)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", default=list(libraries.SUBJECTS))
    parser.add_argument("--log", default=os.devnull)
    options = parser.parse_args()
    warm_up()
    total = Counter()
    print("| Library |", " | ".join(COLUMNS), "|\n|" + " --- |" * (len(COLUMNS) + 1))
    with open(options.log, "a") as log:
        for library, _, pattern in (each.partition(":") for each in options.libraries):
            total += (counts := hunt(library, pattern, log))
            print(f"| {library} |", " | ".join(str(counts[each]) for each in COLUMNS), "|", flush=True)
    print("| all |", " | ".join(str(total[each]) for each in COLUMNS), "|")
    aims.hold("The share of subjects with a wrong or needless verdict", total["ours"] / total["subjects"], most=0.02)
    aims.hold("The share of planted faults that is found", total["found"] / max(total["planted"], 1), least=0.97)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a forked child would hang in the parent's pool of threads
    main()
