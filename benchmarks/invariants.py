"""What `check_invariants` finds, and what it costs.

Run `python -m benchmarks.invariants [cases|cost|sweep]`. `cases` needs pytest-torch.
"""

import contextlib
import copy
import io
import multiprocessing
import statistics
import sys
import time
import warnings
from collections import Counter, defaultdict

import torch
import transformers

import gradproof as gp
from benchmarks import aims
from tests.cases import architectures, invariance_cases, zoo

# The peer. It gets each case's own inputs and functions, and its default tolerances.


def peer_batch(peer, case):
    if "batch_dim" not in case:
        peer.assert_batch_invariant(case["model"].eval(), {"ids": case["args"][0], **case["kwargs"]})


def peer_padding(peer, case):
    (ids,) = case["args"]
    inputs = {"ids": ids, "attention_mask": torch.ones_like(ids), **case["kwargs"]}
    for side in ("right", "left"):
        peer.assert_padding_invariant(case["model"], inputs, side=side, ids_key="ids")
    if case["kwargs"]:
        peer.assert_mask_invariant(case["model"], inputs, ids_key="ids")


def peer_cache(peer, case):
    def decode(x):
        return case["decode"](case["model"], x)

    # The case chooses its own pieces, so the peer's only chunk is the whole input.
    options = {"chunk_sizes": [999], "checks": ["chunked"], "seq_dim": case.get("sequence_dim", 1)}
    peer.assert_streaming_equivalent(case["model"], decode, case["args"][0], reset=lambda: None, **options)


def peer_accumulation(peer, case):
    gradients = []
    for size in (4, 1):
        model = copy.deepcopy(case["model"])
        case["accumulate"](model, list(zip(*(each.split(size) for each in case["args"]), strict=True)))
        gradients.append({name: weight.grad for name, weight in model.named_parameters()})
    peer.assert_outputs_close(*gradients)


def peer_reload(peer, case):
    model = case["model"]
    peer.assert_checkpoint_roundtrip(lambda: copy.deepcopy(model), case["args"][0], model=model)


def peer_repeat(peer, case):
    peer.assert_deterministic(case["model"].eval(), case["args"][0])


PEER = {
    "batch": peer_batch,
    "padding": peer_padding,
    "cache": peer_cache,
    "accumulation": peer_accumulation,
    "reload": peer_reload,
    "repeat": peer_repeat,
}


def peer_passes(case):
    import pytest_torch

    try:
        for name in filter(PEER.__contains__, case["expect"]):
            PEER[name](pytest_torch, case)
    except AssertionError:
        return False
    return True


def cases():
    ours = named = theirs = 0
    for name, bug in invariance_cases.BUGS.items():
        findings = gp.check_invariants(**bug["make"](True)).findings
        is_told = bool(findings) and gp.check_invariants(**bug["make"](False)).ok
        ours += is_told
        named += is_told and (findings[0].evidence["property"], findings[0].site) == (bug["property"], bug["site"])
        verdicts = [peer_passes(bug["make"](buggy)) for buggy in (True, False)]
        theirs += verdicts == [False, True]
        print(f"{name}: the peer passes the bug and its twin: {verdicts}", file=sys.stderr)
    healthy, bugs = invariance_cases.HEALTHY.values(), len(invariance_cases.BUGS)
    passed = sum(gp.check_invariants(**make()).ok for make in healthy)
    print(f"| Tool | Bugs told from their twins, of {bugs} | With the right site | Healthy passed, of {len(healthy)} |")
    print(f"| --- | --- | --- | --- |\n| gradproof | {ours} | {named} | {passed} |")
    print(f"| pytest-torch | {theirs} | names none | {sum(peer_passes(make()) for make in healthy)} |\n")
    aims.hold("The number of cases that check_invariants gets wrong", bugs - named + len(healthy) - passed, most=0)


def cost():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ids = torch.randint(model.config.vocab_size, (4, 128), generator=torch.Generator().manual_seed(0))

    def step():
        start = time.perf_counter()
        model(ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()
        return time.perf_counter() - start

    steps = [step() for _ in range(4)][1:]
    start = time.perf_counter()
    report = gp.check_invariants(model, ids)
    seconds = time.perf_counter() - start
    one_step = statistics.median(steps + [step() for _ in range(3)])
    assert report.ok and {row["status"] for row in report.coverage} == {"verified"}, report
    print(
        f"All nine properties of distilgpt2: {seconds:.0f} s, or {seconds / one_step:.0f} steps of {one_step:.2f} s.\n"
    )
    aims.hold("Checking the invariants of distilgpt2, in steps,", seconds / one_step, most=40)


def is_confirmed(finding, model):
    """Whether the finding's script, which uses nothing of gradproof, shows the difference too."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            exec(finding.evidence["script"], {"model": model})
    except AssertionError as error:
        return "the two runs differ" in str(error)
    return False


def check_architecture(kind_and_name):
    """Its name, its verdict, and for each finding and warning a row of plain data. None if it cannot be shrunk."""
    kind, name = kind_and_name
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    source = zoo if kind in zoo.KINDS else architectures
    try:
        model = zoo.build(kind, name) if source is zoo else architectures.build(name)
    except Exception:
        return None
    report = gp.check_invariants(model, (), source.batch(model))
    told = [
        (each in report.findings, each.evidence["property"], each.site, each.message, is_confirmed(each, model))
        for each in report.findings + report.warnings
    ]
    return name, report.verdict, told


def sweep():
    others = [(kind, name) for name, (kind, *_) in architectures.ARCHITECTURES.items() if kind in ("vision", "audio")]
    with multiprocessing.get_context("spawn").Pool() as pool:
        results = list(filter(None, pool.imap(check_architecture, zoo.names() + others)))
    verdicts = Counter(verdict for _, verdict, _ in results)
    print(f"transformers {transformers.__version__}, {len(results)} architectures: {dict(verdicts)}\n")
    print("| Architecture | Property | Site | Confirmed | Message |\n| --- | --- | --- | --- | --- |")
    warned, unconfirmed = defaultdict(list), 0
    for name, _, told in results:
        for is_finding, prop, site, message, confirmed in told:
            unconfirmed += not confirmed
            if is_finding or not confirmed:
                print(f"| {name} | {prop} | {site} | {'yes' if confirmed else 'no'} | {message} |")
            else:
                warned[prop].append(name)
    for prop, names in warned.items():
        print(f"\nWarnings of {prop}, {len(names)}: {', '.join(names)}.")
    aims.hold("The number of architectures", len(results), least=100)
    aims.hold("The number of findings and warnings that plain torch does not confirm", unconfirmed, most=0)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["cases", "cost", "sweep"]:
        {"cases": cases, "cost": cost, "sweep": sweep}[part]()
