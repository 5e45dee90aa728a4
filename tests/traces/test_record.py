"""What a trace holds, and that recording changes nothing."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradproof as gp
from tests.cases.tools import Apply, mlp, passes, randn, scaled
from tests.cases.training import TASKS, Language, SplitLinear, record_once, train


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


def torch_as_it_is():
    hooks = torch.optim.Optimizer.step.__globals__["_global_optimizer_post_hooks"]
    return nn.Module.__call__, torch.autograd._engine_run_backward, torch.amp.GradScaler.step, len(hooks)


def assert_same_run(task, model, path, **options):
    plain = train(task, model, None, length=3, **options)
    for detail in ("full", "sketch"):
        other = copy.deepcopy(model)
        with gp.record(other, path / detail, detail=detail) as recorder:
            recorded = train(
                task, Uncopied(other), None, length=3, each=lambda m, step: step and recorder.step(), **options
            )
        assert gp.open_trace(path / detail).steps == [0, 1, 2] and gp.open_trace(path / detail).sites(2)
        assert plain[0] == recorded[0] and all(
            torch.equal(value, recorded[1][name]) for name, value in plain[1].items()
        )


class Uncopied:
    def __init__(self, model):
        self.model = model

    def __deepcopy__(self, memo):
        return self.model


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.__name__)
def test_bits_do_not_change(task, autocast, tmp_path):
    assert_same_run(task, task.model(), tmp_path, autocast=autocast, parts=2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, tmp_path):
    model = Language.model()
    model.layers[1] = Checkpointed(model.layers[1], reentrant)
    assert_same_run(Language, model, tmp_path)
    assert not any("#" in site for site in gp.open_trace(tmp_path / "full").sites(0))


def test_bits_do_not_change_under_a_scaler(tmp_path):
    def run(model, recorder):
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", 2.0**16)
        with recorder(model, optimizer):
            for step in range(8):
                with torch.autocast("cpu", torch.float16):
                    scaler.scale(model(randn(8, 16, seed=step)).float().square().sum()).backward()
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return scaler.get_scale(), torch.cat([p.flatten() for p in model.parameters()]).tolist()

    model = mlp(nn.ReLU(inplace=True))
    plain = run(copy.deepcopy(model), lambda *_: torch.enable_grad())
    assert plain[0] < 2.0**16 and plain == run(model, lambda m, o: gp.record(m, tmp_path, optimizer=o))
    assert gp.open_trace(tmp_path).steps == list(range(8))


def test_the_fused_inference_path_stays_on(tmp_path):
    model, x = nn.TransformerEncoderLayer(32, 4, batch_first=True).eval(), torch.randn(4, 9, 32)
    with torch.no_grad():
        expected = model(x)
        with gp.record(model, tmp_path):
            assert torch.equal(model(x), expected)
    assert gp.open_trace(tmp_path).sites(0) == [""]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(16, 16), nn.ReLU(inplace=True)

    def forward(self, x, *, scale):
        return {"sum": x + self.act(self.linear(self.linear(x))) * scale, "note": "text"}


def test_tensors_are_the_real_ones(tmp_path):
    model, xs = Residual(), [randn(2, 50, 16, seed=seed) for seed in range(2)]
    weight, bias = (p.detach().clone() for p in model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gp.record(model, tmp_path, optimizer=optimizer):
        for x in xs:
            model(x, scale=2.0)["sum"].sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    trace = gp.open_trace(tmp_path)
    assert (trace.steps, trace.micro_batches(0), trace.sites(0)) == ([0], 2, ["", "linear", "linear#1", "act"])
    for index, x in enumerate(xs):
        at = {"micro_batch": index}
        before_relu = nn.functional.linear(nn.functional.linear(x, weight, bias), weight, bias)
        args, kwargs = trace.inputs(0, "", **at)
        assert torch.equal(args[0], x) and kwargs == {"scale": 2.0} and trace.output(0, "", **at)["note"] == "text"
        assert torch.equal(trace.output(0, "linear#1", **at), before_relu)
        assert torch.equal(trace.output_gradient(0, "linear#1", **at), 2.0 * (before_relu > 0))
        assert torch.allclose(trace.input_gradients(0, "", **at)[0][0], x.grad)
        assert torch.allclose(trace.input_gradients(0, "linear#0", **at)[0][0], x.grad - 1, atol=1e-6)
    assert trace.parameters(0) == ["linear.weight", "linear.bias"] and torch.equal(
        trace.parameter(0, "linear.weight"), weight
    )
    assert torch.equal(trace.gradient(0, "linear.weight"), model.linear.weight.grad)
    assert torch.equal(trace.update(0, "linear.weight"), model.linear.weight - weight)
    assert trace.environment(0)["torch"] == torch.__version__ and trace.environment(0)["seed"] == 0
    for call, words in (
        (lambda: trace.output(1, ""), "no step 1"),
        (lambda: trace.output(0, "liner"), "The closest: linear"),
        (lambda: trace.sites(0, micro_batch=2), "2 micro-batches"),
        (lambda: trace.update(0, "weight"), "no parameter"),
    ):
        with pytest.raises(gp.GradproofError, match=words):
            call()


@pytest.mark.parametrize("detail", ["full", "sketch"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.float64, torch.int64, torch.bool], ids=str)
def test_dtypes_and_layouts(dtype, detail, tmp_path):
    x = (3 * torch.randn(300, 501)).relu().to(dtype)
    model = Apply(lambda x: (x.T, x[1::2, 1:], x[0, 0], x[:0], x[:1].expand(5, -1), x.flatten()[1:], x.to_sparse()))
    for name, value in (("a", x), ("b", x.clone()), ("c", x.flip(1))):
        with gp.record(model, tmp_path / name, detail=detail):
            outputs = model(value)
    assert gp.diff(tmp_path / "a", tmp_path / "b", exact=True) and not gp.diff(tmp_path / "a", tmp_path / "c")
    trace = gp.open_trace(tmp_path / "c")
    assert trace.summary(0, "")["output[0]"]["rms"] == pytest.approx(
        float(x.to(torch.complex128).abs().square().mean()) ** 0.5, 1e-4
    )
    if detail == "full":
        assert all(
            torch.equal(got, wanted.to_dense()) for got, wanted in zip(trace.output(0, ""), outputs, strict=True)
        )
    else:
        with pytest.raises(gp.GradproofError, match="only a sketch"):
            trace.output(0, "")


def test_a_write_behind_autograds_back_is_seen(tmp_path):
    model = nn.Sequential(nn.Linear(64, 64), Apply(lambda x: (x.detach().numpy().__imul__(2), x)[1]))
    trace = gp.open_trace(record_once(model, (torch.randn(64, 64),), tmp_path))
    assert torch.equal(trace.output(0, "1"), 2 * trace.output(0, "0"))


def test_unrecorded_steps_and_the_end_leave_torch_as_it_is(tmp_path):
    model, seen = mlp(), []
    optimizer = torch.optim.SGD(model.parameters())
    before = torch_as_it_is()
    with pytest.raises(KeyboardInterrupt), gp.record(model, tmp_path, steps=[1, 3], optimizer=optimizer):
        for step in range(4):
            seen.append(torch_as_it_is()[:2] == before[:2])
            model(randn(2, 16)).sum().backward()
            pickle.dumps((model, optimizer))
            if step == 3:
                raise KeyboardInterrupt
            optimizer.step()
    assert seen == [True, False, True, False] and torch_as_it_is() == before
    assert gp.open_trace(tmp_path).steps == [1, 3]


def test_two_recorders_side_by_side(tmp_path):
    first, before = mlp(torch.tanh), torch_as_it_is()
    second = copy.deepcopy(first)
    with gp.record(first, tmp_path / "a", steps=[0, 2]) as a, gp.record(second, tmp_path / "b", steps=[1, 2]) as b:
        for _ in range(3):
            for model, recorder in ((first, a), (second, b)):
                model(randn(2, 16)).sum().backward()
                recorder.step()
    assert (
        "same bits in step 2" in passes(gp.diff(tmp_path / "a", tmp_path / "b")).summary and torch_as_it_is() == before
    )


def test_several_optimizers_and_a_closure(tmp_path):
    model = mlp(torch.tanh)
    optimizers = [torch.optim.SGD(model[0].parameters()), torch.optim.LBFGS(model[2].parameters(), max_iter=2)]

    def closure():
        model.zero_grad()
        (loss := model(randn(4, 16)).square().mean()).backward()
        return loss

    with gp.record(model, tmp_path, optimizer=optimizers) as recorder:
        for _ in range(2):
            optimizers[1].step(closure), optimizers[0].step(), recorder.step()
    trace = gp.open_trace(tmp_path)
    assert trace.steps == [0, 1] and all(trace.update(1, name).any() for name in trace.parameters(1))
    assert torch.equal(trace.gradient(1, "2.bias"), model[2].bias.grad)


def test_parts_called_by_hand_and_lazy_modules(tmp_path):
    model = nn.ModuleDict({"encode": nn.LazyLinear(4), "decode": nn.Linear(4, 4)})
    model["again"] = model["decode"]
    with gp.record(model, tmp_path):
        for _ in range(2):
            model["again"](model["decode"](model["encode"](randn(2, 3)))).sum().backward()
    trace = gp.open_trace(tmp_path)
    assert trace.sites(0, micro_batch=1) == ["encode", "decode", "decode#1"] and "encode.weight" in trace.parameters(0)
    assert torch.equal(trace.output(0, "again#1"), trace.output(0, "decode#1"))


def test_include_and_exclude(tmp_path):
    trace = gp.open_trace(
        train(
            Language,
            Language.model(),
            tmp_path,
            length=1,
            include=["layers.1.mlp", "layers.1.mlp.*"],
            exclude=["*.up_proj"],
        )
    )
    assert trace.sites(0) == [f"layers.1.mlp{part}" for part in ("", ".gate_proj", ".act", ".down_proj")]
    assert trace.parameters(0) == ["layers.1.mlp.gate_proj.weight", "layers.1.mlp.down_proj.weight"]


@pytest.mark.parametrize("how", ["wrapper", "in place", "one layer", "function"])
def test_compiled_model(how, tmp_path):
    torch.compiler.reset()
    graphs, model = [], Residual()
    model.linear.__class__ = SplitLinear

    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph

    run = model
    if how in ("wrapper", "function"):
        run = torch.compile(
            model if how == "wrapper" else lambda x, scale: model(x, scale=scale), backend=backend, fullgraph=True
        )
    else:
        (model if how == "in place" else model.linear).compile(backend=backend, fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gp.record(model, tmp_path, steps=[1], optimizer=optimizer):
        for _ in range(3):
            run(randn(2, 16), scale=1.0)["sum"].sum().backward()
            optimizer.step()
    trace = gp.open_trace(tmp_path)
    assert len(set(graphs)) == 1 and trace.update(1, "linear.bias").any()
    assert trace.sites(1) == {"one layer": ["", "linear", "linear#1", "act"], "function": []}.get(how, [""])
    assert "compiled" in " ".join(passes(gp.diff(tmp_path, tmp_path)).notes)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": [-1]}, "step numbers from 0"),
        ({"steps": "0,10"}, "step numbers from 0"),
        ({"steps": []}, "step numbers from 0"),
        ({"detail": "tiny"}, '"full" or "sketch"'),
        ({"include": "layer.0"}, "matches no module"),
        ({"optimizer": 3}, "torch optimizer"),
        ({"first_step": -1}, "first_step"),
    ],
)
def test_misuse(options, words, tmp_path):
    with pytest.raises(gp.GradproofError, match=words):
        gp.record(mlp(), tmp_path / "a", **options)
    assert not (tmp_path / "a").exists()


def test_recording_nothing_is_said(tmp_path):
    with pytest.warns(RuntimeWarning, match="recorded nothing"), gp.record(mlp(), tmp_path, steps=[5]):
        pass


@pytest.mark.parametrize("factor", [1.0, 1.05])
def test_live_reference_against_a_reentrant_block_that_uses_one_of_its_outputs(factor, tmp_path):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            bias = self.first(x)
            return self.second(x + bias), bias, torch.zeros_like(x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.start, self.block, self.end = nn.Linear(16, 16), Apply(Block()), Apply(torch.tanh)

        def forward(self, x):
            return self.end(sum(self.block(self.start(x))))

    reference = Model()
    candidate = copy.deepcopy(reference)
    candidate.block.forward = lambda x: checkpoint(candidate.block.function, x, use_reentrant=True)
    candidate.end = Apply(lambda x: scaled(factor)(x).tanh())
    with gp.record(candidate, tmp_path / "run"):
        candidate(randn(32, 16).detach()).square().sum().backward()
    report = gp.diff(reference, tmp_path / "run")
    assert (report.ok, [f.site for f in report.findings]) == ((True, []) if factor == 1 else (False, ["end"]))


def test_a_call_with_no_included_site_does_not_lose_the_step(tmp_path):
    model = nn.ModuleDict({"first": nn.Linear(4, 4), "second": nn.Linear(4, 4)})
    with gp.record(model, tmp_path, include=["second"]):
        model.second(model.first(torch.ones(2, 4))).sum().backward()
    trace = gp.open_trace(tmp_path)
    assert trace.sites(0) == ["second"] and trace.output_gradient(0, "second").eq(1).all()


class Unreliable(torch.optim.SGD):
    """Its step calls its parent's, which has hooks of its own."""

    fails = False

    def step(self, closure=None):
        if self.fails:
            raise RuntimeError("out of memory")
        return super().step(closure)


@pytest.mark.parametrize("steps", [None, [2]])
def test_an_optimizer_step_that_raises_does_not_count(steps, tmp_path):
    for name, failing in (("a", None), ("b", 1)):
        torch.manual_seed(0)
        model = mlp(torch.tanh)
        torch.optim.SGD(model.parameters())
        optimizer = Unreliable(model.parameters(), lr=0.1)
        with gp.record(model, tmp_path / name, optimizer=optimizer, steps=steps):
            for step in range(3):
                model(randn(4, 16, seed=step)).square().mean().backward()
                optimizer.fails = step == failing
                try:
                    optimizer.step()
                except RuntimeError:
                    optimizer.fails = False
                    optimizer.step()
                optimizer.zero_grad()
    assert gp.open_trace(tmp_path / "b").steps == (steps or [0, 1, 2])
    passes(gp.diff(tmp_path / "a", tmp_path / "b", exact=True))
