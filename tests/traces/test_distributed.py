"""Real gloo processes against one process, and against each other."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradproof as gp
from gradproof._run import shards, sketch
from gradproof._run.values import Value
from gradproof._traces.overview import overview
from gradproof._traces.store import folder as files
from tests.cases import parallel
from tests.cases.parallel import LOOPBACK, Run
from tests.cases.tools import ROOT, only_finding, passes

DETAILS = ("full", "sketch")
HEALTHY = [
    Run(layout, detail, autocast)
    for layout in ("ddp", "fsdp", "tp")
    for detail in DETAILS
    for autocast in (False, True)
]
VARIANTS = [
    Run(layout, detail, variant=variant, steps=2)
    for layout, detail, variant in [
        ("sp", "sketch", None),
        ("tp", "sketch", "late all-reduce"),
        ("ddp", "full", "own loss"),
        ("fsdp", "sketch", "tied"),
        ("ddp", "full", "token count"),
        ("ddp", "sketch", "own count"),
        ("by hand", "full", "unclipped"),
        ("ddp", "full", "uneven"),
        ("manual", "sketch", "shares"),
        ("fsdp", "full", "validation"),
    ]
]
FAULTS = {
    ("tp", "all-reduce"): ("different-code", "forward", "layers.1.down", "all-reduce is missing"),
    ("ddp", "sum"): ("different-gradient", "backward", "head.weight", "summed over 2 ranks"),
    ("manual", "sum"): ("different-gradient", "backward", "head.weight", "summed over 2 ranks"),
    ("ddp", "sync"): ("different-gradient", "backward", "layers.0.up.weight", "left out of their sync"),
    ("manual", "sync"): ("different-gradient", "backward", "layers.0.up.weight", "left out of their sync"),
    ("fsdp", "clip"): ("different-update", "update", "embed.weight", "norm of its own shards"),
    ("fsdp", "lr"): ("different-update", "update", "embed.weight", "lr=0.002"),
    ("tp", "init"): ("different-weights", "forward", "layers.1.norm1.weight", "rank 1 of"),
    ("ddp", "batch"): ("different-batch", "input", "args[0]", "Ranks 0, 1 get the same batch"),
}
FAULTY = [
    Run(layout, detail, autocast, fault, "unclipped" if fault == "sum" else None, steps=1)
    for layout, fault in FAULTS
    for detail, autocast in (("full", False), ("sketch", True))
]
OTHERS = {
    "tie": Run("tp", "sketch", fault="tie", steps=2),
    "nan": Run("fsdp", "sketch", fault="nan", steps=2),
    "moments": Run("fsdp", "sketch", fault="moments", steps=2),
    "validation": Run("ddp", "sketch", variant="validation", steps=2),
    "hand": Run("by hand", "full", fault="all-reduce", variant="unclipped", steps=1),
    "hand sketch": Run("by hand", "sketch", fault="all-reduce", variant="unclipped", steps=1),
    "crash": Run("ddp", fault="crash"),
    "average": Run("fsdp", "sketch", variant="gloo's average", steps=1),
}
FOUR = [
    Run(layout, detail, steps=2)
    for layout, detail in [("fsdp+tp", "full"), ("fsdp+tp", "sketch"), ("hsdp", "sketch"), ("ddp", "sketch")]
]
FOUR_FAULTY = Run("fsdp+tp", "sketch", fault="all-reduce", steps=1)
TOGETHER = {2: [[*HEALTHY, *FAULTY, *OTHERS.values()], VARIANTS], 4: [[*FOUR, FOUR_FAULTY]]}
"""For each number of ranks, the runs that share one launch."""


def named(run):
    return run.name.replace("-None", "")


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    """Gives the folder of a run. Each is recorded once for all of pytest's processes."""
    from filelock import FileLock

    base = tmp_path_factory.getbasetemp()
    home = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "distributed"
    home.mkdir(exist_ok=True)

    def folder(run, size=2):
        size = 1 if run.layout == "single" else size
        with FileLock(home / f"{size}.lock"):
            if not (home / str(size) / run.name).exists():
                if size == 1:
                    parallel.train(run, home / "1")
                else:
                    runs = next(runs for runs in TOGETHER[size] if run in runs)
                    parallel.record_all(size, runs, home / str(size))
        return home / str(size) / run.name

    return folder


def single(run):
    return replace(run, layout="single", fault=None)


@pytest.mark.parametrize(
    "run", [*HEALTHY, *(pytest.param(run, marks=pytest.mark.heavy) for run in VARIANTS)], ids=named
)
def test_healthy_runs_pass_against_one_process(traces, run):
    report = passes(gp.diff(traces(single(run)), traces(run)))
    assert len(report.drift) >= run.steps and {site["status"] for site in report.sites} == {"same"}
    assert not any("left out" in note or "Only in" in note or "not be joined" in note for note in report.notes), report
    assert run.autocast or report.resolution < 1e-3


@pytest.mark.parametrize("run", FAULTY, ids=named)
def test_faults_are_named(traces, run):
    kind, phase, where, words = FAULTS[run.layout, run.fault]
    finding = only_finding(gp.diff(traces(single(run)), traces(run)), kind)
    assert (finding.step, finding.phase) == (0, phase) and where in (finding.site, *finding.names)
    assert words in finding.message and finding.evidence["ranks"] == (
        [1] if run.fault in ("init", "batch", "lr") else [0, 1]
    )
    assert run.fault != "sync" or finding.names == (where,)


def test_the_fault_of_gloo_in_torch_2_8_is_found_there_alone(traces):
    report = gp.diff(traces(single(OTHERS["average"])), traces(OTHERS["average"]))
    if parallel.GLOO_SUMS_FOR_AN_AVERAGE:
        assert "summed over 2 ranks" in only_finding(report, "different-gradient").message
    else:
        passes(report)


@pytest.mark.heavy
@pytest.mark.parametrize("run", FOUR, ids=named)
def test_four_ranks_against_one_and_two(traces, run):
    for other in (single(run), Run("fsdp", "sketch"), Run("tp", "full")):
        report = passes(gp.diff(traces(other), traces(run, 4)))
        assert {site["status"] for site in report.sites} == {"same"}


@pytest.mark.heavy
def test_faults_between_two_layouts_and_on_either_side(traces):
    finding = only_finding(gp.diff(traces(Run("ddp")), traces(FOUR_FAULTY, 4)), "different-code")
    assert finding.site == "layers.1.down" and "every rank of the candidate" in finding.message
    finding = only_finding(gp.diff(traces(Run("tp", fault="init", steps=1)), traces(Run("ddp"))), "different-weights")
    assert "rank 1 of the reference" in finding.message
    passes(gp.diff(traces(Run("ddp", "sketch")), traces(Run("fsdp"))))
    passes(gp.diff(traces(Run("tp", "sketch")), traces(Run("tp", "sketch")), exact=True))


@pytest.mark.parametrize(
    ("run", "kind", "phase", "names", "ranks"),
    [
        (Run("tp", fault="init", steps=1), "replicas-differ", "forward", ("layers.1.norm1.weight",), [1]),
        (Run("ddp", fault="sync", steps=1), "replicas-differ", "backward", ("layers.0.up.weight",), [1]),
        (Run("ddp", fault="batch", steps=1), "same-batch", "input", (), [0, 1]),
        (Run("fsdp", fault="lr", steps=1), "replicas-differ", "update", (), [1]),
        (OTHERS["tie"], "lost-tie", "update", ("embed.weight", "head.weight"), [0, 1]),
        (OTHERS["nan"], "non-finite-gradient", "backward", (), [1]),
    ],
    ids=lambda value: named(value) if isinstance(value, Run) else "",
)
def test_show_needs_no_reference(traces, run, kind, phase, names, ranks):
    finding = only_finding(overview(str(traces(run)), None), kind)
    assert (finding.phase, finding.names, finding.evidence["ranks"]) == (phase, names, ranks)


@pytest.mark.parametrize("more", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_show_is_quiet_on_healthy_runs(traces, more):
    for folder in [*map(traces, VARIANTS), traces(FOUR[1], 4)] if more else map(traces, HEALTHY[3::4]):
        assert "replicas agree" in passes(overview(str(folder), None)).summary


def test_an_update_that_is_wrong_in_one_shard(traces):
    finding = only_finding(gp.diff(traces(single(OTHERS["moments"])), traces(OTHERS["moments"])), "different-update")
    assert (finding.step, finding.evidence["ranks"]) == (1, [1])


def test_every_rank_may_evaluate_the_whole_batch(traces):
    passes(gp.diff(traces(single(OTHERS["validation"])), traces(OTHERS["validation"])))


def test_a_model_split_by_hand(traces):
    full, sketched = (gp.diff(traces(single(OTHERS[key])), traces(OTHERS[key])) for key in ("hand", "hand sketch"))
    assert only_finding(full, "different-code").site == "layers.0.down"
    assert not sketched.ok and any("only from a full trace" in note for note in sketched.notes)


def test_a_step_that_a_rank_did_not_finish(traces, tmp_path):
    for report in (gp.diff(traces(Run()), traces(OTHERS["crash"])), overview(str(traces(OTHERS["crash"])), None)):
        assert report.verdict == "inconclusive" and "Rank 1 of" in report.summary and "finish step 2" in report.summary
    killed = shutil.copytree(traces(Run("fsdp")), tmp_path / "killed")
    (killed / "rank-00000/step-000004").rename(killed / "rank-00000/step-000004.partial")
    assert "Rank 0 of killed did not finish step 4" in gp.diff(traces(Run()), killed).summary
    assert gp.open_trace(killed).steps == [0, 1, 2, 3]


@pytest.mark.parametrize("detail", DETAILS)
def test_one_rank_may_record_alone(traces, tmp_path, detail):
    alone = shutil.copytree(traces(Run("ddp", detail)), tmp_path / "alone")
    shutil.rmtree(alone / "rank-00000")
    report = passes(gp.diff(alone, alone))
    assert "has only rank 1" in gp.diff(traces(Run(detail=detail)), alone).summary
    assert any("Only rank 1 of 2" in note for note in report.notes)
    assert detail == "sketch" or len(gp.open_trace(alone).output(0, "head")) == parallel.BATCH // 2


@pytest.mark.heavy
def test_open_trace_and_a_live_reference_see_whole_tensors(traces):
    one, four = gp.open_trace(traces(single(FOUR[0]))), gp.open_trace(traces(FOUR[0], 4))
    assert one.sites(0) == four.sites(0) and one.parameters(0) == four.parameters(0)
    for read in (
        lambda trace: trace.output(0, "layers.0.act"),
        lambda trace: trace.output_gradient(0, "position"),
        lambda trace: trace.gradient(1, "layers.1.down.weight"),
        lambda trace: trace.parameter(0, "layers.1.up.weight"),
    ):
        torch.testing.assert_close(read(four), read(one), rtol=1e-3, atol=1e-6)
    torch.manual_seed(0)
    passes(gp.diff(parallel.Model(), traces(FOUR[0], 4)))


def test_each_rank_writes_only_its_shards(traces):
    def size(folder):
        return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))

    assert size(traces(Run("fsdp")) / "rank-00001") < 0.6 * size(traces(Run()))
    for layout in ("ddp", "fsdp", "tp"):
        assert size(traces(Run(layout, "sketch")) / "rank-00001") < 1.05 * size(traces(Run(detail="sketch")))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from([(9, 130), (6, 50, 7), (40, 3400), (3, 64, 1000), (150_000,)]), st.data())
def test_sketches_of_shards_add_up(shape, data):
    whole, dim = torch.randn(shape), data.draw(st.integers(0, len(shape) - 1))
    edges = sorted(data.draw(st.lists(st.integers(0, shape[dim]), min_size=1, max_size=3)))
    total = 0
    for start, piece in zip([0, *edges], whole.tensor_split(edges, dim), strict=True):
        frame = shards.Frame(list(shape), [start * (other == dim) for other in range(len(shape))])
        total = total + shards.part(Value.of(piece.contiguous()), None, frame)
    torch.testing.assert_close(total, sketch.summarise(whole, sketched=True).sketch, rtol=1e-4, atol=1e-3)


def test_ranks_make_one_folder_without_waiting_for_each_other(tmp_path):
    def arrive(root, overwrite, rank):
        barrier.wait()
        files.create(root, "sketch", overwrite, files.Seat(rank, 8))
        (files.rank_folder(root, files.Seat(rank, 8)) / "step-000000").mkdir()

    barrier = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        for number in range(100):
            for overwrite in (False, True):
                list(pool.map(partial(arrive, tmp_path / str(number), overwrite), range(8)))
                assert len(list((tmp_path / str(number)).glob("rank-*/step-000000"))) == 8


def in_each_rank(folder):
    """What can only be checked inside a job."""
    import torch.distributed as dist

    for layout, fault in (("ddp", None), ("fsdp", None), ("tp", None), ("tp", "tie")):
        results = []
        for recorded in (False, True):
            torch.manual_seed(0)
            plain = parallel.Model(tied=True)
            ties, ids = gp.find_ties(plain), torch.randint(97, (2, 8))
            model = parallel.wrapped(plain, Run(layout, fault=fault), "cpu")[0]
            optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
            with torch.profiler.profile() as profile, contextlib.ExitStack() as stack:
                if recorded:
                    stack.enter_context(gp.record(model, f"{folder}/trace", optimizer=optimizer, overwrite=True))
                model(ids, ids).backward()
                optimizer.step()
            collectives = [event.name for event in profile.events() if event.name.startswith("gloo:")]
            results.append((sorted(collectives), [parallel.local(p).detach() for p in model.parameters()]))
        assert results[0][0] == results[1][0] and results[0][0]
        assert all(map(torch.equal, results[0][1], results[1][1]))

        with torch.no_grad():
            model(ids)  # FSDP2 now holds gathered weights in the place of the optimizer's
        report = gp.check_ties(model, optimizer=optimizer, expected=ties, checkpoint=model.state_dict(), args=(ids,))
        assert [finding.kind for finding in report.findings] == ["lost-tie"] * bool(fault), report
        assert fault or report.ok
        if layout != "ddp":
            with pytest.raises(gp.GradproofError, match="is sharded"):
                gp.check(model, ids)
    dist.barrier()
    with pytest.raises(gp.GradproofError, match="already holds a trace"):
        gp.record(model, f"{folder}/trace")


@pytest.mark.heavy
def test_no_collective_no_changed_bit_and_ties(tmp_path):
    parallel.train(Run(steps=2), tmp_path)
    (tmp_path / Run(steps=2).name).rename(tmp_path / "trace")
    parallel.launch(2, "tests.traces.test_distributed:in_each_rank", tmp_path)
    assert sorted(os.listdir(tmp_path / "trace")) == ["rank-00000", "rank-00001", "trace.json"]
    assert json.loads((tmp_path / "trace/trace.json").read_text())["version"] == 3


@pytest.mark.heavy
def test_torchrun_records_an_unedited_script(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    record, script = ["-m", "gradproof", "record", "--detail", "sketch", "--out"], ROOT / "examples/parallel.py"
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port,
    ]
    for words in ([*record, "one", script], [*torchrun, *record, "two", script, "--clip-own-shards"]):
        done = subprocess.run(
            [sys.executable, *map(str, words)], cwd=tmp_path, env=os.environ | LOOPBACK, capture_output=True, text=True
        )
        assert done.returncode == 0 and done.stderr.count("gradproof recorded steps 0 to 4") == 1, done.stderr
    finding = only_finding(gp.diff(tmp_path / "one", tmp_path / "two"), "different-update")
    assert "norm of its own shards" in finding.message


@pytest.mark.cuda
def test_nccl(tmp_path):
    size = min(torch.cuda.device_count(), 2)
    runs = [Run(layout, detail) for layout in ("ddp", "fsdp", "tp") for detail in DETAILS]
    parallel.record_all(size, runs, tmp_path, "cuda")
    parallel.train(Run(), tmp_path, "cuda")
    for run in runs:
        passes(gp.diff(tmp_path / Run().name, tmp_path / run.name))
