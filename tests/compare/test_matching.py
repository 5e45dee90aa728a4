"""Module trees that differ."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import gradproof as gp
from tests.cases import decoder, sweeps
from tests.cases.divergence_cases import fused_qkv
from tests.cases.tools import Net, mlp, only_finding, passes, randn

IDS = decoder.tokens(2, 12)


class Scale(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.gain, self.tiny = norm.weight, norm.eps

    def forward(self, h):
        return F.rms_norm(h, h.shape[-1:], self.gain, self.tiny)


class Dense(nn.Module):
    """Keeps its matrix the other way round."""

    def __init__(self, linear):
        super().__init__()
        self.kernel = nn.Parameter(linear.weight.detach().T.contiguous())

    def forward(self, h):
        return h @ self.kernel


class Turn(decoder.Rotary):
    pass


class Mixer(nn.Module):
    def __init__(self, attn):
        super().__init__()
        self.wv, self.wk, self.wq, self.wo = map(Dense, (attn.v_proj, attn.k_proj, attn.q_proj, attn.o_proj))
        self.turn = Turn()

    def forward(self, h):
        v, k, q = (w(h).unflatten(-1, (-1, decoder.HEAD_DIM)).transpose(1, 2) for w in (self.wv, self.wk, self.wq))
        mixed = F.scaled_dot_product_attention(*self.turn(q, k), v, is_causal=True, enable_gqa=True)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class Swish(nn.Module):
    slope = 1.0

    def forward(self, h):
        return h * (self.slope * h).sigmoid()


class Stage(nn.Module):
    """Has no module of its own for the feed-forward part."""

    def __init__(self, block):
        super().__init__()
        self.ln1, self.mixer, self.ln2 = Scale(block.attn_norm), Mixer(block.attn), Scale(block.mlp_norm)
        self.w1, self.w3, self.w2 = map(Dense, (block.mlp.gate_proj, block.mlp.up_proj, block.mlp.down_proj))
        self.gate = Swish()

    def forward(self, h):
        h = h + self.mixer(self.ln1(h))
        n = self.ln2(h)
        return h + self.w2(self.gate(self.w1(n)) * self.w3(n))


class Port(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.tok, self.trunk = model.embed, nn.Sequential(*map(Stage, model.layers))
        self.ln_f, self.unembed = Scale(model.norm), model.head

    def forward(self, tokens):
        return self.unembed(self.ln_f(self.trunk(self.tok(tokens))))


def ported(dtype=torch.float32):
    reference = decoder.build()
    return reference, Port(copy.deepcopy(reference)).to(dtype).eval()


DAMAGE = {
    "trunk.3.ln2": lambda module: setattr(module, "tiny", 1e-6),
    "trunk.1.gate": lambda module: setattr(module, "slope", 1.702),
    "trunk.4.mixer.turn": lambda module: setattr(module, "base", 5e5),
    "trunk.2.mixer.wk": lambda module: module.kernel.data.normal_(0, 0.1),
    "trunk.5.mixer.wo": lambda module: module.kernel.data.copy_(module.kernel.data.T.clone()),
    "trunk.0.w3": lambda module: module.kernel.data.mul_(2),
}


@pytest.mark.parametrize("dtype", sweeps.one_in(2, [torch.float32, torch.bfloat16]), ids=str)
def test_renamed_port_passes_with_no_map(dtype):
    report = passes(gp.compare(*ported(dtype), IDS))
    assert [row["site"] for row in report.sites if row["status"] == "unmatched"] == ["trunk"]


@pytest.mark.parametrize("dtype", sweeps.one_in(2, [torch.float32, torch.bfloat16]), ids=str)
@pytest.mark.parametrize("site", sweeps.one_in(2, DAMAGE))
@pytest.mark.heavy
def test_bug_in_a_renamed_port_is_named(site, dtype):
    reference, port = ported(dtype)
    DAMAGE[site](port.get_submodule(site))
    assert [finding.site for finding in gp.compare(reference, port, IDS).findings] == [site]


def test_port_that_loaded_nothing():
    reference, port = ported()
    for weight in port.parameters():
        weight.data.normal_(0, 0.05)
    report = gp.compare(reference, port, IDS)
    assert report.findings[0].site == "tok"
    assert {row["site"]: row["status"] for row in report.sites}["trunk.5.mixer"] != "unmatched"


def test_names_settle_what_the_weights_would_get_wrong():
    reference, port = ported()
    mixer = port.trunk[2].mixer
    mixer.wk.kernel, mixer.wv.kernel = mixer.wv.kernel, mixer.wk.kernel
    names = {f"layers.*.attn.{x}_proj": f"trunk.*.mixer.w{x}" for x in "qkv"} | {"typo": "other"}
    report = gp.compare(reference, port, IDS, names=names)
    assert [(f.site, f.evidence["reference_site"]) for f in report.findings] == [
        ("trunk.2.mixer.wv", "layers.2.attn.v_proj"),
        ("trunk.2.mixer.wk", "layers.2.attn.k_proj"),
    ]
    assert "holds the values of the reference's layers.2.attn.k_proj.weight" in report.findings[0].message
    assert any("led to no call site of the candidate: typo" in note for note in report.notes)


class Holder(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


def checkpointed(model):
    model[1] = checkpoint_wrapper(model[1])
    return model


@pytest.mark.parametrize(
    ("wrap", "site"),
    [
        (nn.DataParallel, "1.1"),
        (lambda model: torch.compile(model, backend="eager"), "1.1"),
        (checkpointed, "1.1"),
        (Holder, "module.1.1"),
    ],
)
def test_wrappers_are_seen_through(wrap, site):
    reference = mlp(mlp(nn.GELU()))
    passes(gp.compare(reference, wrap(copy.deepcopy(reference)), randn(4, 16)))
    candidate = copy.deepcopy(reference)
    candidate[1][1].approximate = "tanh"
    assert only_finding(gp.compare(reference, wrap(candidate), randn(4, 16)), "different-code").site == site


def test_a_layer_added_to_a_sequential_shifts_the_numbers():
    reference = mlp(nn.Tanh(), nn.GELU(), nn.Tanh())
    candidate = copy.deepcopy(reference)
    candidate.insert(1, nn.Identity()).insert(1, nn.Dropout(0.0))
    passes(gp.compare(reference, candidate, randn(4, 16)))
    candidate[5].approximate = "tanh"
    assert only_finding(gp.compare(reference, candidate, randn(4, 16)), "different-code").site == "5"


def test_a_folded_batch_norm_passes_and_hides_nothing_beside_it():
    def unit():
        norm = nn.BatchNorm1d(16)
        norm.running_var.uniform_(0.5, 2), norm.running_mean.normal_()
        return nn.Sequential(nn.Linear(16, 16), norm).eval()

    reference = mlp(unit(), nn.GELU(), unit())
    candidate = copy.deepcopy(reference)
    for index in (1, 5):
        candidate[index] = nn.Sequential(nn.utils.fuse_linear_bn_eval(*candidate[index]), nn.Identity())
    passes(gp.compare(reference, candidate, randn(8, 16)))
    candidate[3].approximate = "tanh"
    assert only_finding(gp.compare(reference, candidate, randn(8, 16)), "different-code").site == "3"


@pytest.mark.parametrize("dtype", sweeps.one_in(2, [torch.float32, torch.bfloat16]), ids=str)
def test_fused_weights_in_the_wrong_order(dtype):
    reference, candidate, _ = fused_qkv()
    passes(gp.compare(reference, candidate.to(dtype), IDS))
    weight = candidate.layers[2].attn.qkv_proj.weight
    weight.data = weight.data.roll(64, 0)
    finding = only_finding(gp.compare(reference, candidate, IDS), "different-code")
    assert finding.site == "layers.2.attn" and "their order" in finding.message


def test_a_fold_beside_a_fault_in_the_same_parent():
    reference = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Linear(16, 4)).eval()
    reference[1].running_var.uniform_(0.5, 2)
    candidate = copy.deepcopy(reference)
    candidate[0], candidate[1] = nn.utils.fuse_linear_bn_eval(*candidate[:2]), nn.Identity()
    candidate[3].bias.data += 1
    assert only_finding(gp.compare(reference, candidate, randn(8, 16)), "different-weights").site == "3"
    passes(gp.compare(reference, candidate, randn(8, 16), allow="3"))
    candidate[0].weight.data *= 1.1
    assert gp.compare(reference, candidate, randn(8, 16), allow="3").findings[0].site == "0"


def test_a_finding_names_the_unmatched_modules_that_its_site_stands_for():
    reference = nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))
    first, second, _, last = copy.deepcopy(reference)
    stage = Net(lambda self, x: 1.01 * self.second(self.first(x)).tanh(), first=first, second=second)
    candidate = Net(lambda self, x: self.last(self.stage(x)), stage=stage, last=last)
    finding = only_finding(gp.compare(reference, candidate, randn(4, 8)), "different-code")
    assert "may also lie in 'stage'" in finding.message
