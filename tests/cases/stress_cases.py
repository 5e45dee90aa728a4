"""Small, awkward inputs. Each case is True when gradproof handles it rightly.

`python -m tests.cases.stress_cases [name ...]` runs them. An exception from gradproof counts as False.
"""

import copy
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

import gradproof as gp
from tests.cases.tools import Net

CASES = []
VERBOSE = False


def _case(function):
    @functools.wraps(function)
    def run() -> bool:
        torch.manual_seed(0)
        try:
            return bool(function())
        except Exception as error:
            _say(f"{type(error).__name__}: {error}")
            return False

    CASES.append(run)
    return run


def _say(value):
    if VERBOSE:
        print("   ", " ".join(str(value).split())[:330])
    return value


class _Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.tanh())
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * (1 - ctx.saved_tensors[0] ** 2)


def _wrong_tanh():
    return Net(lambda self, x: _Tripled.apply(x))


def _mlp(activation=nn.Tanh):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), activation(), nn.Linear(8, 2))


def _zero_branch(activation):
    branch = _mlp(activation)
    nn.init.zeros_(branch[2].weight)
    return Net(lambda self, x: self.base(x) + self.branch(x), base=nn.Linear(6, 2), branch=branch)


def _x():
    return torch.randn(4, 6)


def _not_a_silent_pass(check):
    try:
        report = _say(check())
    except gp.GradproofError:
        return True
    return not report.ok or bool(report.notes or getattr(report, "warnings", ()))


def _not_a_failure(check):
    try:
        return _say(check()).verdict != "fail"
    except gp.GradproofError:
        return True


def _train(model, path, *args):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
    with gp.record(model, path, optimizer=optimizer):
        for _ in range(2):
            output = model(*args)
            (output if torch.is_tensor(output) else output[1]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return path


def _passes_live(build, *args):
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        path = _train(build(), Path(folder, "run"), *args)
        torch.manual_seed(0)
        return _say(gp.diff(build(), path)).ok


def _explained(table):
    """The exit code of `gradproof explain --data`, and the texts that it explained."""
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    with tempfile.TemporaryDirectory() as folder:
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "dull"]
        Path(folder, "vocab.txt").write_text("\n".join(words))
        BertTokenizer.from_pretrained(folder).save_pretrained(folder)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        BertForSequenceClassification(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
        data = Path(folder, "rows.csv")
        data.write_text(table, encoding="utf-8")
        command = [sys.executable, "-m", "gradproof", "explain", f"hf:{folder}", "--data", str(data), "--json", "-"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    _say(done.stderr[-200:] * (done.returncode == 2))
    return _say((done.returncode, [row["text"] for row in json.loads(done.stdout)["rows"]] if done.stdout else []))


# Crashes


@_case
def compare_different_integer_outputs():
    """Models whose integer outputs differ get a failing report, not an exception."""
    return gp.compare(lambda x: x.argmax(-1), lambda x: x.argmin(-1), _x()).verdict == "fail"


@_case
def jagged_tensor_inside_forward():
    """A jagged nested tensor inside the function gives a report or a refusal, and the process lives."""
    script = (
        "import torch, gradproof as gp\n"
        "f = lambda v: torch.nested.nested_tensor_from_jagged(v, torch.tensor([0, 3, 8])).sin().values()\n"
        "try: assert gp.check_gradients(f, torch.randn(8, 4, requires_grad=True)).verdict != 'fail'\n"
        "except gp.GradproofError: pass\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=300, cwd=folder)
    return _say(done.returncode) == 0


@_case
def compare_lazy_modules():
    """An uninitialised lazy module is run or refused with a GradproofError, as gp.check does."""
    return _not_a_failure(lambda: gp.compare(nn.LazyLinear(2), nn.LazyLinear(2), _x()))


@_case
def live_diff_with_sparse_buffer():
    """A graph network with a sparse adjacency buffer passes against its own trace."""

    def build():
        model = Net(lambda self, x: torch.sparse.mm(self.adjacency, self.net(x)), net=_mlp())
        model.register_buffer("adjacency", torch.eye(4).to_sparse())
        return model

    return _passes_live(build, _x())


# Passes that claim too much


@_case
def compare_model_with_itself():
    """`model.bfloat16()` casts in place, so both sides are one object: that is refused or noted as such."""
    model = nn.Sequential(nn.Embedding(20, 6), nn.Linear(6, 2))
    try:
        report = _say(gp.compare(model, model.bfloat16(), torch.randint(20, (4, 3))))
    except gp.GradproofError:
        return True
    remarks = [*report.notes, *(warning.message for warning in getattr(report, "warnings", ()))]
    return not report.ok or any("same" in remark or "itself" in remark for remark in remarks)


@_case
def compare_different_python_number():
    """A returned Python number that differs 100-fold fails, or is noted as not compared."""

    def build(scale):
        return Net(lambda self, x: {"logits": self.net(x), "loss": scale * self.net(x).sum().item()}, net=_mlp())

    return _not_a_silent_pass(lambda: gp.compare(build(1), build(100), _x()))


@_case
def compare_different_write_to_argument():
    """Functions that leave different values in a cache argument fail, or get a note."""
    pair = lambda x, cache: (cache.add_(x), 2 * x)[1], lambda x, cache: (cache.sub_(x), 2 * x)[1]
    return _not_a_silent_pass(lambda: gp.compare(*pair, (_x(), torch.zeros(4, 6))))


@_case
def compare_wrong_backward_behind_zero_layer():
    """A backward that is 3 times too large before a zero-initialised layer fails, or is noted as untested."""
    return _not_a_silent_pass(lambda: gp.compare(_zero_branch(nn.Tanh), _zero_branch(_wrong_tanh), _x()))


@_case
def compare_names_site_behind_zero_layer():
    """ReLU in place of Tanh before a zero-initialised layer is named at the activation, not at that layer."""
    return _say(gp.compare(_zero_branch(nn.Tanh), _zero_branch(nn.ReLU), _x())).findings[0].site == "branch.1"


@_case
def check_empty_batch():
    """A batch of no rows tests no backward, so a wrong one does not pass."""
    try:
        return not _say(gp.check_gradients(_mlp(_wrong_tanh), torch.randn(0, 6))).ok
    except gp.GradproofError:
        return True


@_case
def diff_different_distribution():
    """Runs that return Normal(mean, 1) and Normal(mean, 2) fail, or the output is noted as not recorded."""
    x = _x()
    with tempfile.TemporaryDirectory() as folder:
        for scale in (1.0, 2.0):
            model = Net(lambda self, x, scale=scale: torch.distributions.Normal(self.net(x), scale), net=_mlp())
            with gp.record(model, Path(folder, str(scale))), torch.no_grad():
                model(x)
        return _not_a_silent_pass(lambda: gp.diff(Path(folder, "1.0"), Path(folder, "2.0")))


@_case
def diff_model_that_never_ran():
    """Traces of a model that was neither called nor stepped, since a copy was trained, do not pass."""
    x = _x()
    with tempfile.TemporaryDirectory() as folder:
        for activation in (nn.Tanh, nn.ReLU):
            model = _mlp(activation)
            trained = copy.deepcopy(model)
            optimizer = torch.optim.SGD(trained.parameters(), lr=0.1)
            try:
                with gp.record(model, Path(folder, activation.__name__), optimizer=optimizer):
                    trained(x).square().mean().backward()
                    optimizer.step()
            except gp.GradproofError:
                return True
        return not _say(gp.diff(Path(folder, "Tanh"), Path(folder, "ReLU"))).ok


# Right code that fails or is refused


def _threaded():
    def body(self, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.net, x).result()

    return Net(body, net=_mlp())


@_case
def check_forward_in_a_thread():
    """A right model that runs a submodule in a worker thread does not fail."""
    return _not_a_failure(lambda: gp.check_gradients(_threaded(), _x()))


@_case
def overlapping_comparisons_restore_fast_path():
    """After two comparisons that overlap in time, torch's attention fast path is still enabled."""
    inside, x = [threading.Event(), threading.Event()], _x()
    finished = threading.Event()

    def job(mine, awaited):
        def function(x):
            if not mine.is_set():
                mine.set()
                awaited.wait(5)
            return 2 * x

        gp.compare(function, function, x)

    torch.backends.mha.set_fastpath_enabled(True)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(job, inside[0], inside[1])
        inside[0].wait(30)
        pool.submit(job, inside[1], finished)
        first.exception()
        finished.set()
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(True)
    return enabled


@_case
def live_diff_frozen_encoder_with_padding():
    """A frozen nn.TransformerEncoder with a padding mask does not fail against its own trace."""

    def build():
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2).eval().requires_grad_(False)

        def body(self, x, mask):
            return self.head(self.encoder(x, src_key_padding_mask=mask))

        return Net(body, encoder=encoder, head=nn.Linear(16, 2))

    mask = torch.arange(5) >= torch.tensor([[3], [5], [5]])
    with tempfile.TemporaryDirectory() as folder:
        x = torch.randn(3, 5, 16)
        torch.manual_seed(0)
        path = _train(build(), Path(folder, "run"), x, mask)
        torch.manual_seed(0)
        return _not_a_failure(lambda: gp.diff(build(), path))


@_case
def live_diff_with_grad_inside_forward():
    """A model that calls autograd.grad in its forward passes against its own trace."""

    def body(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(self.net(x).sum(), x, create_graph=True)[0]

    return _passes_live(lambda: Net(body, net=_mlp()), _x())


# Interruption and files


@_case
def interrupt_always_stops_a_check():
    """Each of 80 keyboard interrupts at spread-out moments stops a comparison. POSIX only, and a matter of chance."""
    model, x = nn.Sequential(*[nn.Linear(6, 6) for _ in range(10)]), _x()
    other, lost = copy.deepcopy(model), []
    gp.compare(model, other, x)
    start = time.perf_counter()
    gp.compare(model, other, x)
    length = time.perf_counter() - start
    handler, hook = signal.signal(signal.SIGALRM, signal.default_int_handler), sys.unraisablehook
    sys.unraisablehook = lambda event: lost.append(event.exc_type)
    try:
        for number in range(1, 81):
            try:
                signal.setitimer(signal.ITIMER_REAL, length * number / 90)
                gp.compare(model, other, x)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        sys.unraisablehook = hook
    return _say(lost.count(KeyboardInterrupt)) == 0


@_case
def record_again_after_failed_start():
    """After a recording could not write its first byte, the same path can be used again. POSIX only."""
    import resource

    model, before = _mlp(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "run")
        with gp.record(model, path + "-warm"):
            model(_x())
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
        try:
            with gp.record(model, path):
                pass
        except gp.GradproofError:
            pass
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        with gp.record(model, path, overwrite=True):
            model(_x())
        return gp.open_trace(path).steps == [0]


@_case
def csv_value_is_not_a_header():
    """A table without a `text` column, where a data cell says "text", is refused and not read from that row."""
    return _explained("id,type,content\n1,text,good\n2,image,cat.png\n3,text,dull\n")[0] == 2


@_case
def csv_long_cell_in_another_column():
    """A valid table with 140,000 characters in a column that is not used is read."""
    return _explained("text,html\ngood," + "a " * 70_000 + "\n")[1] == ["good"]


if __name__ == "__main__":
    VERBOSE = True
    for case in CASES:
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print("ok   " if case() else "FAULT", case.__name__, flush=True)
