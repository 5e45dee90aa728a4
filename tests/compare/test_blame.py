"""One cause is one finding, what is harmless is none, and the advice names the setting."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import gradproof as gp
from tests.cases import sweeps
from tests.cases.tools import Apply, mlp, only_finding, passes, randn, scaled
from tests.compare.test_hidden import Net, X, named, places, status
from tests.sources.test_hf import TEXT

MASK = (torch.arange(6) < torch.tensor([[6], [4], [2]])).long()


def attend(self, x, mask):
    out = (self.proj(x) @ x.mT + (1.0 - mask[:, None].to(x.dtype)) * -1e4).softmax(-1) @ x
    return out * mask[..., None] if self.unpads else out


def encode(self, x, attention_mask):
    for attention, act in zip(self.attention, self.acts, strict=True):
        x = act(x + attention(x, attention_mask))
    return (x * attention_mask[..., None]).sum(1) if self.pools else x


@pytest.mark.parametrize("dtype", sweeps.one_in(2, [torch.float32, torch.bfloat16]), ids=str)
@pytest.mark.parametrize("pools", [True, False])
def test_padded_positions_get_no_blame(pools, dtype):
    attention = nn.ModuleList(Net(attend, proj=nn.Linear(8, 8), unpads=False) for _ in range(2))
    reference = Net(encode, attention=attention, acts=nn.ModuleList([nn.Tanh(), nn.Tanh()]), pools=pools)
    port, inputs = copy.deepcopy(reference).to(dtype), (randn(3, 6, 8), {"attention_mask": MASK})
    for layer in port.attention:
        layer.unpads = True
    passes(gp.compare(reference, port, *inputs))
    port.acts[0] = Apply(lambda x: scaled(1.01)(x).tanh())
    assert places(gp.compare(reference, port, *inputs)) == [("acts.0", "backward")]
    port.acts[0] = nn.Softsign()
    assert places(gp.compare(reference, port, *inputs)) == [("acts.0", "forward")]
    passes(gp.compare(reference, port, *inputs, allow="acts.0"))
    port.acts[0] = Apply(lambda x: x.tanh().index_fill(1, torch.tensor([1]), 0))  # a real position
    assert places(gp.compare(reference, port, *inputs)) == [("acts.0", "forward")]


def trained(norm):
    for tensor in (norm.weight, getattr(norm, "running_var", norm.weight)):
        tensor.data.uniform_(0.5, 2)
    for tensor in (norm.bias, getattr(norm, "running_mean", norm.bias)):
        tensor.data.normal_(0, 0.5)
    return norm.eval()


def into_layer_before(port, number):
    setattr(
        port, f"fc{number}", nn.utils.fuse_linear_bn_eval(getattr(port, f"fc{number}"), getattr(port, f"norm{number}"))
    )
    setattr(port, f"norm{number}", nn.Identity())


def and_removed(port, number):
    into_layer_before(port, number)
    delattr(port, f"norm{number}")


def into_layer_after(port, number):
    norm, layer = getattr(port, f"norm{number}"), getattr(port, f"out{number}")
    layer.bias.data += layer.weight.data @ norm.bias.data
    layer.weight.data *= norm.weight.data
    norm.weight.data.fill_(1), norm.bias.data.zero_()


@pytest.mark.parametrize("dtype", sweeps.one_in(3, [torch.bfloat16, torch.float16, torch.float32]), ids=str)
@pytest.mark.parametrize("fold", [into_layer_before, and_removed, into_layer_after])
def test_a_healthy_fold_gets_no_blame_and_hides_nothing(fold, dtype):
    layers = {}
    for n in range(2):
        layers |= {f"fc{n}": nn.Linear(16, 16), f"norm{n}": trained(nn.BatchNorm1d(16))}
        layers |= {f"out{n}": nn.Linear(16, 16), f"act{n}": nn.GELU()}
    reference, x = named(**layers).eval(), randn(32, 16)
    port = copy.deepcopy(reference)
    fold(port, 0), fold(port, 1)
    passes(gp.compare(reference, port.to(dtype), x))
    port.act0 = Apply(lambda x: F.gelu(scaled(1.01)(x)))
    assert places(gp.compare(reference, port, x)) == [("act0", "backward")]
    port.act0 = nn.GELU("tanh")
    assert places(gp.compare(reference, port, x)) == [("act0", "forward")]
    port.act0 = nn.GELU()
    port.fc1.weight.data *= 1.2
    assert gp.compare(reference, port, x).findings[0].site == "fc1"


def route(self, x):
    weights, chosen = self.gate(x).float().softmax(-1).topk(2)
    return x + torch.einsum("tk,td,tkdf->tf", (self.factor * weights).to(x.dtype), x, self.experts[chosen])


@sweeps.seeds(2, 12)
def test_a_router_is_not_blamed_for_near_ties(seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        layers = [
            Net(route, gate=nn.Linear(16, 8), experts=nn.Parameter(torch.randn(8, 16, 16) / 4), factor=1)
            for _ in range(3)
        ]
        reference, x = nn.Sequential(*layers), torch.randn(48, 16)
        port = copy.deepcopy(reference).bfloat16()
        passes(gp.compare(reference, port, x))
        port[0].factor = 1.1
        assert places(gp.compare(reference, port, x)) == [("0", "forward")]


@sweeps.seeds(2, 8)
def test_a_checkpoint_that_was_never_loaded_is_one_finding(seeds):
    def build():
        return named(
            conv=nn.Conv1d(3, 4, 1), norm=nn.BatchNorm1d(4), flat=nn.Flatten(), up=nn.Linear(20, 8), out=nn.Linear(8, 1)
        ).eval()

    for seed in seeds:
        torch.manual_seed(seed)
        reference = build()
        trained(reference.norm)
        finding = only_finding(gp.compare(reference, build(), torch.randn(4, 3, 5)), "different-weights")
        assert finding.evidence["sites"] == ["conv", "norm", "up", "out"] and "never loaded" in finding.message


@pytest.mark.parametrize(
    ("later", "site", "words"), [(1.0015, "1", ""), (1.005, "1", "worst at 3"), (2.0, "3", "first at 1")]
)
def test_the_worst_of_merged_findings_is_not_hidden(later, site, words):
    def scaling(factor):
        return Apply(lambda x: factor * x)

    reference = mlp(scaling(1.0), scaling(1.0))
    candidate = copy.deepcopy(reference)
    candidate[1], candidate[3] = scaling(1.001), scaling(later)
    finding = only_finding(gp.compare(reference, candidate, X), "different-code")
    assert (finding.site, finding.evidence["sites"]) == (site, ["1", "3"]) and words in finding.message


def test_a_slightly_wrong_bias_does_not_hide_a_wrong_matrix():
    reference = nn.Linear(16, 4)
    candidate = copy.deepcopy(reference)
    candidate.bias.data *= 1.001
    candidate.weight.data *= 2
    assert "weight is scaled by 2" in only_finding(gp.compare(reference, candidate, X), "different-weights").message


def test_a_packed_sequence():
    reference, rows = nn.GRU(16, 8), (nn.utils.rnn.pack_sequence([X[:3], X[3:5]]),)
    candidate = copy.deepcopy(reference)
    passes(gp.compare(reference, candidate, rows))
    candidate.bias_hh_l0.data += 1
    only_finding(gp.compare(reference, candidate, rows), "different-weights")


def test_torchs_own_float32_constant_is_no_fault_and_hides_none():
    reference = mlp(nn.Hardsigmoid())
    candidate = copy.deepcopy(reference)
    candidate[1] = Apply(lambda x: F.relu6(x + 3) / 6)
    assert status(passes(gp.compare(reference, candidate, X)), "1", "backward") == "verified"
    candidate[1] = Apply(lambda x: F.relu6(scaled(1.0001)(x) + 3) / 6)
    assert places(gp.compare(reference, candidate, X)) == [("1", "backward")]


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_buffer(layout):
    def build(factor):
        torch.manual_seed(0)
        model = Net(lambda self, x: torch.sparse.mm(self.edges, self.net(x)), net=mlp(nn.Tanh()))
        model.register_buffer("edges", (factor * torch.rand(6, 6).tril()).to_sparse(layout=layout))
        return model

    passes(gp.compare(build(1), build(1), X))
    passes(gp.compare(build(1).double(), build(1), X))
    assert places(gp.compare(build(1), build(1.01), X)) == [("", "forward")]


def test_a_lazy_module_is_refused():
    with pytest.raises(gp.GradproofError, match="not initialised"):
        gp.compare(nn.Linear(16, 2), nn.LazyLinear(2), X)


# Advice


class Rotary(nn.Module):
    def __init__(self, theta):
        super().__init__()
        self.register_buffer("inv_freq", theta ** (-torch.arange(16) / 16), persistent=False)

    def forward(self, x):
        return x * (torch.arange(len(x))[:, None] * self.inv_freq).cos()


class Configured(nn.Module):
    def __init__(self, **values):
        super().__init__()
        self.config = types.SimpleNamespace(**values)

    def forward(self, x):
        return x * self.config.temperature


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (Rotary, "rope_theta of about 500000"),
        (lambda value: Net(lambda self, x: self.rotary(x), rotary=Rotary(value), theta=value), "theta=500000"),
        (lambda value: Configured(seed=value + 1, temperature=value), "has config.temperature=500000"),
        (lambda value: Net(lambda self, x: x * self.scaling["a"], scaling={"a": value}), "scaling['a']=500000"),
    ],
)
def test_the_setting_at_fault_is_named(build, words):
    passes(gp.compare(build(1e4), build(1e4), X))
    (finding,) = gp.compare(build(1e4), build(5e5), X).findings
    assert words in finding.message and "seed" not in finding.message


def llama(**settings):
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT | settings)).eval()


def test_rope_theta_of_a_llama():
    finding = only_finding(
        gp.compare(llama(rope_theta=1e4), llama(rope_theta=5e5), MASK * torch.arange(3, 9)), "different-weights"
    )
    assert finding.site == "model.rotary_emb" and "rope_theta" in finding.message and "=500000" in finding.message


@pytest.mark.heavy
def test_a_fresh_lora():
    from peft import LoraConfig, get_peft_model

    def adapted(alpha):
        return get_peft_model(llama(), LoraConfig(r=4, lora_alpha=alpha, target_modules=["q_proj", "v_proj"]))

    reference, inputs = adapted(8), {"input_ids": MASK * torch.arange(3, 9), "attention_mask": MASK}
    report = passes(gp.compare(reference, adapted(8).bfloat16(), (), inputs))
    weights = [row for row in report.coverage if row["part"] == "weight"]
    assert len(weights) == 4 * TEXT["num_hidden_layers"] and {row["status"] for row in weights} == {"verified"}, weights
    finding = only_finding(gp.compare(reference, adapted(16), (), inputs), "different-code")
    assert finding.site.endswith("0.self_attn.q_proj") and "scaling['default']=4.0" in finding.message
