"""Faults that one plain run does not show, and what the coverage says of the places that it did not test."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import gradproof as gp
from tests.cases.awkward_cases import custom
from tests.cases.tools import Apply, Net, covered, mlp, only_finding, passes, randn, scaled


def adapter(between, dtype=torch.float32):
    parts = {"base": nn.Linear(16, 16).requires_grad_(False), "a": nn.Linear(16, 4), "b": nn.Linear(4, 16)}
    model = Net(lambda self, x: self.base(x) + self.b(self.between(self.a(x))), between=Apply(between), **parts)
    nn.init.zeros_(model.b.weight)
    return model.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(2))
def test_a_fault_behind_a_zero_weight(dtype, seed):
    x, healthy = randn(8, 16, seed=seed, dtype=dtype).detach(), adapter(torch.tanh, dtype)
    report = passes(gp.check(healthy, x, seed=seed))
    assert [covered(report, name) for name in ("a.weight", "between", "base.weight")] == [
        "verified",
        "verified",
        "not applicable",
    ]
    assert not healthy.b.weight.any() and not any("rightly so" in note for note in report.notes)
    finding = only_finding(gp.check(adapter(scaled(1.01), dtype), x, seed=seed))
    assert (finding.site, finding.evidence["behind"]) == ("between", ["b.weight"])


@pytest.mark.parametrize("cut", [False, True])
def test_a_cut_behind_a_zero_argument(cut):
    def function(x, a, b):
        h = x @ a
        return x + (h * (h.detach() if cut else h)) @ b

    report = gp.check_gradients(function, (randn(8, 4), randn(4, 2), torch.zeros(2, 4, requires_grad=True)))
    assert report.verdict == ("fail" if cut else "pass")


def test_a_zero_weight_is_put_back_when_the_model_raises():
    def refuse(self, x):
        if self.inner.b.weight.any():
            raise KeyboardInterrupt
        return self.inner(x)

    model = Net(refuse, inner=adapter(torch.tanh))
    with pytest.raises(KeyboardInterrupt):
        gp.check(model, randn(8, 16))
    assert not model.inner.b.weight.any()


def test_what_stays_behind_a_zero_weight_is_not_checked():
    def body(self, x):
        assert not self.inner.b.weight.any()
        return self.inner(x)

    report = gp.check(Net(body, inner=adapter(torch.tanh)), randn(8, 16))
    assert report.verdict == "inconclusive" and "inner.b.weight" in report.summary
    assert (covered(report, "inner.a.weight"), covered(report, "inner.b.weight")) == ("not checked", "verified")


@pytest.mark.parametrize(("start", "offset"), [(torch.ones, 0), (torch.zeros, 1)])
@pytest.mark.parametrize("forgets", [False, True])
def test_a_backward_that_forgets_a_fresh_gain(start, offset, forgets):
    class Gain(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * (offset + weight)

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad if forgets else grad * (offset + weight), (grad * x).sum(0)

    model = mlp(Net(lambda self, x: Gain.apply(x, self.weight), weight=nn.Parameter(start(16))))
    assert [finding.site for finding in gp.check(model, randn(8, 16)).findings] == ["1"] * forgets


@pytest.mark.parametrize("after", [lambda y: 0 * y, lambda y: F.relu(y - 100), torch.sign])
def test_a_custom_backward_that_gets_only_zeros_is_checked_by_itself(after):
    def report(factor):
        model = Net(lambda self, x: x + after(self.branch(x)), branch=mlp(scaled(factor)))
        return gp.check_gradients(model, randn(8, 16))

    assert covered(passes(report(1.0)), "branch.1") == "verified"
    assert only_finding(report(1.01)).site == "branch.1"


@pytest.mark.parametrize(("hooked", "status"), [(True, "not checked"), (False, "not applicable")])
def test_a_hook_that_gets_only_zeros_is_not_checked(hooked, status):
    def act(x):
        y = x.tanh()
        if hooked:
            y.register_hook(lambda grad: 2 * grad)
        return y

    report = gp.check_gradients(Net(lambda self, x: x + 0 * self.branch(x), branch=mlp(act)), randn(8, 16))
    assert (report.ok, covered(report, "branch.1")) == (not hooked, status)


@pytest.mark.parametrize("loss", [None, torch.sum])
@pytest.mark.parametrize("act", [torch.tanh, scaled(3.0)])
def test_an_empty_batch_is_no_pass(loss, act):
    assert gp.check(mlp(act), torch.zeros(0, 16), loss=loss).verdict == "inconclusive"


def test_an_expert_without_tokens_is_no_gap_while_another_has_some():
    act = scaled(1.0)
    model = Net(lambda self, x: torch.cat([self.busy(x), self.idle(x[:0])]), busy=mlp(act), idle=mlp(act))
    assert covered(passes(gp.check(model, randn(8, 16))), "idle.0.weight") == "not applicable"


@pytest.mark.parametrize("returned", [lambda x: None, torch.sin])
@pytest.mark.parametrize("part", [lambda out: out, lambda out: out[:4]])
def test_what_is_written_into_an_argument_is_an_output(returned, part):
    def report(factor):
        def function(x, out):
            part(out).copy_(part(scaled(factor)(x)))
            return returned(x)

        return gp.check_gradients(function, (randn(8, 4), out))

    out = torch.zeros(8, 4)
    assert covered(passes(report(1.0)), "args[1]") == "verified"
    only_finding(report(1.01))
    assert not out.any() and out.grad_fn is None


@pytest.mark.parametrize("convert", [torch.Tensor.item, lambda y: y.detach().numpy(), torch.Tensor.detach])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_output_without_a_gradient_is_listed_and_searched_for_nan(convert, sign):
    report = passes(gp.check(lambda x: (x.sin(), convert((sign * x.square().sum()).log())), randn(8)))
    assert covered(report, "output[1]") == "not applicable"
    assert [each.names for each in report.warnings] == ([("output[1]",)] if sign < 0 else [])


@pytest.mark.parametrize("keep", [lambda self, y: setattr(self, "aux", y), lambda self, y: self.aux.copy_(y)])
def test_a_result_that_is_left_on_a_module_is_an_output(keep):
    def report(factor):
        model = Net(lambda self, x: (keep(self, self.router(x)), x.sin())[1], router=mlp(scaled(factor)))
        model.register_buffer("aux", torch.zeros(8, 16))
        return gp.check(model, randn(8, 16))

    assert [covered(passes(report(1.0)), name) for name in ("aux", "router.0.weight")] == ["verified"] * 2
    assert only_finding(report(1.01)).site == "router.1"


def test_a_statistic_that_is_left_on_a_module_is_no_output():
    def body(self, x):
        self.spare(x)
        self.size = (x * x.detach()).sqrt()
        return x.sin()

    passes(gp.check(Net(body, spare=nn.Linear(16, 1)), randn(8, 16)))


def test_a_sparse_weight_is_not_checked_unless_it_is_frozen():
    model = Net(lambda self, x: torch.sparse.mm(self.weight, x), weight=nn.Parameter(torch.eye(8).to_sparse()))
    assert gp.check(model, randn(8, 16)).verdict == "inconclusive"
    passes(gp.check(model.requires_grad_(False), randn(8, 16)))


def test_what_the_user_leaves_out_is_excluded():
    model = mlp(scaled(-1.0), torch.tanh)
    assert covered(passes(gp.check(model, randn(8, 16), allow="1")), "1") == "excluded"
    report = passes(gp.check(model, randn(8, 16), include="4"))
    assert [covered(report, name) for name in ("4.weight", "0.weight", "1")] == ["verified", "excluded", "excluded"]


@pytest.mark.parametrize("neighbour", [0, 2])
def test_a_fault_next_to_an_allowed_site(neighbour):
    acts = [scaled(1.0), lambda x: x + (x.round() - x).detach(), scaled(1.0)]
    acts[neighbour] = scaled(1.01)
    model = mlp(nn.Sequential(*map(Apply, acts)))
    assert only_finding(gp.check(model, randn(8, 16), allow="1.1")).site == f"1.{neighbour}"


MASKS = {
    "bool": torch.ones(4, 4).tril().bool(),
    "finite": torch.full((4, 4), -1e9).triu(1),
    "a hidden row": torch.full((4, 4), -1e4).triu(),
    "the lowest number": torch.full((4, 4), torch.finfo().min).triu(1),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("cause", ["nothing", "no gradient", "state"])
def test_a_checkpoint_that_goes_wrong_behind_masked_attention(mask, cause):
    def block(self, x):
        h = self.scale * self.proj(x)
        return F.scaled_dot_product_attention(h, h, h, attn_mask=MASKS[mask])

    def body(self, x):
        self.scale = 1.0
        y = checkpoint(block, self, x, use_reentrant=True)
        self.scale = 1.02 if cause == "state" else 1.0
        return self.head(y)

    x = randn(1, 1, 4, 8).requires_grad_(cause != "no gradient")
    report = gp.check(Net(body, proj=nn.Linear(8, 8), head=nn.Linear(8, 2)), x)
    if cause == "nothing":
        passes(report)
    else:
        assert ("use_reentrant=False" in only_finding(report).message) == (cause == "no gradient")


@pytest.mark.parametrize(
    ("dtype", "size", "verdict"), [(torch.float16, 1, "pass"), (torch.float16, 300, "inconclusive")]
)
def test_a_real_run_that_rounding_ruins_is_no_pass(dtype, size, verdict):
    def norm(x):
        return x * x.square().mean(-1, keepdim=True).rsqrt()

    assert gp.check_gradients(norm, randn(8, 16, dtype=dtype, scale=size)).verdict == verdict


@pytest.mark.parametrize(("offset", "warnings"), [(8, []), (4096, ["lost-precision"])])
def test_an_output_that_rounding_ruins_is_a_warning(offset, warnings):
    report = passes(gp.check_gradients(lambda x: x + offset - offset, randn(64, dtype=torch.bfloat16)))
    assert [each.kind for each in report.warnings] == warnings


def test_the_worst_call_of_a_faulty_backward_is_the_one_shown():
    class Shifted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, error):
            ctx.error = error
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad + ctx.error * grad.roll(1), None

    model = mlp(lambda x: Shifted.apply(x, 1.0), lambda x: Shifted.apply(x, 1e-3))
    assert only_finding(gp.check_gradients(model, randn(8, 16))).evidence["sites"] == ["1", "3"]


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("with_output", [False, True])
def test_a_penalty_without_create_graph_is_named(create_graph, with_output):
    def penalised(self, x):
        score = self.critic(x).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=create_graph, retain_graph=True)
        return slope.square().sum() + score if with_output else slope

    report = gp.check(Net(penalised, critic=mlp(torch.tanh)), randn(8, 16))
    if create_graph:
        passes(report)
    else:
        finding = only_finding(report, "cut-gradient")
        assert "create_graph=True" in finding.message and finding.site == ""


def in_thread(function, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, x).result()


@pytest.mark.parametrize(
    "work", [lambda self, x: in_thread(self.net, x), lambda self, x: in_thread(torch.sin, self.net(x))]
)
def test_work_in_another_thread_is_inconclusive(work):
    model = Net(work, net=mlp(torch.tanh))
    for report in (gp.check(model, randn(8, 16)), gp.compare(model, Net(work, net=model.net), randn(8, 16))):
        assert report.verdict == "inconclusive" and "another thread" in report.summary, str(report)


def jagged(values):
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 3, 8]))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    ("function", "make"),
    [
        (lambda x: jagged(x).sin().values(), lambda x: x),
        (jagged, lambda x: x),
        (lambda x: x.values(), jagged),
        (lambda x: torch.nested.as_nested_tensor([x[:3], x[3:]]), lambda x: x),
        (torch.sin, lambda x: TwoTensor(x.detach(), x.detach()).requires_grad_()),
    ],
)
def test_a_tensor_without_plain_memory_is_refused(function, make):
    with pytest.raises(gp.GradproofError):
        gp.check_gradients(function, make(randn(8, 4)))
    with pytest.raises(gp.GradproofError):
        gp.compare(function, lambda x: function(x), make(randn(8, 4)))


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_rows_that_lie_gigabytes_apart(index_dtype, phase):
    held = []

    def load(x):
        offsets = (torch.arange(len(x)) * x.stride(0) * x.element_size()).to(index_dtype)
        held.append(resident())
        return torch.where(offsets[:, None] >= 0, x, 0)

    in_backward = custom(torch.square, lambda x, grad: 2 * load(x) * grad)
    x = torch.empty_strided((3, 16), (2**28, 1)).copy_(torch.randn(3, 16)).requires_grad_()
    before = resident()
    report = gp.check_gradients(load if phase == "forward" else in_backward, x)
    assert [finding.phase for finding in report.findings] == ([phase] if index_dtype == torch.int32 else [])
    assert report.verdict != "inconclusive" and max(held) - before < 2**29


@pytest.mark.heavy
def test_a_fresh_lora_on_distilgpt2():
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    base.gradient_checkpointing_enable()
    model = get_peft_model(base, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)).train()
    ids, mask = torch.randint(1000, (2, 12)), (torch.arange(12) < torch.tensor([[12], [7]])).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}

    report = passes(gp.check(model, (), batch))
    adapters = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert len(adapters) == 12 and {covered(report, name) for name in adapters} == {"verified"}

    site = "base_model.model.transformer.h.3.attn.c_attn.lora_A.default"
    model.get_submodule(site).register_forward_hook(lambda _, __, output: scaled(1.01)(output))
    assert only_finding(gp.check(model, (), batch)).site == site
