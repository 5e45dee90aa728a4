"""`check_ties` and `param_groups`."""

import copy
import json

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import gradproof as gp
from tests.cases.decoder import build, tokens
from tests.cases.tie_cases import BUGS
from tests.cases.tools import only_finding, passes, text_at

pytestmark = pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")

TIED = [["embed.weight", "head.weight"]]


@pytest.mark.parametrize("name", BUGS)
def test_cases(name):
    report = gp.check_ties(**BUGS[name]["make"](True))
    assert len(report.findings) == 1 and set(BUGS[name]["names"]) <= set(report.findings[0].names), str(report)
    passes(gp.check_ties(**BUGS[name]["make"](False)))


@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        lambda layer: nn.utils.weight_norm(layer),
        lambda layer: layer.to(torch.bfloat16) and setattr(layer, "weight", nn.Parameter(layer.weight.double())),
        lambda layer: delattr(layer, "weight") or setattr(layer, "weight", torch.ones(2)),
    ],
    ids=["parametrization", "hook", "cast", "plain tensor"],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_whatever_loses_a_tie(wrap):
    for site, lost in (("layers.0.mlp.up_proj", False), ("head", True)):
        model = build()
        wrap(model.get_submodule(site))
        for expected in (TIED, build(), gp.find_ties(build())):
            found = gp.check_ties(model, expected=expected).findings
            assert [(f.kind, f.names) for f in found] == [("lost-tie", tuple(TIED[0]))] * lost


def test_ties_that_survive_a_wrapper():
    model = build()
    prune.identity(model.head, "weight")
    passes(gp.check_ties(model, expected=TIED))
    model = build()
    parametrize.register_parametrization(model.head, "weight", nn.Identity())
    passes(gp.check_ties(model, expected=TIED))
    passes(gp.check_ties(nn.ModuleDict({"body": build()}), expected=build()))
    passes(gp.check_ties(torch.compile(build()), expected=[["embed", "head"]]))


def test_shared_buffers():
    model = nn.Sequential(nn.Identity(), nn.Identity(), *[nn.BatchNorm1d(3, affine=False) for _ in range(2)])
    model[0].register_buffer("table", torch.ones(3))
    model[1].register_buffer("table", model[0].table)
    passes(gp.check_ties(model, expected=[]))
    model[3] = model[2]
    assert "3.running_var" in only_finding(gp.check_ties(model, expected=[]), "unwanted-tie").names


def test_slices_of_a_flat_buffer_are_no_tie_unless_they_overlap():
    for second, half in ((slice(4, 8), False), (slice(3, 7), True)):
        flat, model = torch.zeros(8, 8), nn.Sequential(nn.Linear(4, 8), nn.Linear(4, 8))
        model[0].weight, model[1].weight = nn.Parameter(flat[:, :4]), nn.Parameter(flat[:, second])
        assert [f.kind for f in gp.check_ties(model, expected=[]).findings] == ["half-tie"] * half


def test_optimizers():
    model = build()
    body = [p for name, p in model.named_parameters() if name != "embed.weight"]

    def check(*lists):
        return gp.check_ties(model, optimizer=[torch.optim.SGD(each) for each in lists])

    passes(check(body, model.head.parameters()))
    assert "from outside" in " ".join(passes(check(model.parameters(), nn.Linear(1, 1).parameters())).notes)
    twice = only_finding(check([*body, model.head.weight], model.embed.parameters()), "stepped-twice")
    assert "optimizer 0 and in group 0 of optimizer 1" in twice.message
    assert only_finding(check(body), "never-stepped").names == tuple(TIED[0])
    assert only_finding(check(body[:-1], model.head.parameters()), "never-stepped").names == ("norm.weight",)
    model.requires_grad_(False).norm.requires_grad_(True)  # as with an adapter
    passes(check(model.parameters()))
    passes(check(model.norm.parameters()))
    model.requires_grad_(True).bfloat16()
    assert check([p.detach().float() for p in model.parameters()]).verdict == "inconclusive"


def test_check_includes_the_audit():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    passes(gp.check(model, torch.ones(2, 4), optimizer=torch.optim.SGD(model[0].parameters())))
    model[1].weight = model[0].weight
    both = torch.optim.SGD([*model[0].parameters(), *model[1].parameters()])
    only_finding(gp.check(model, torch.ones(2, 4), optimizer=both), "stepped-twice")
    model.load_state_dict(model.state_dict(), assign=True)
    assert gp.check(model, torch.ones(2, 4)).findings[0].kind == "half-tie"


def saved_as(form, state, folder):
    state = {name: value.clone() for name, value in state.items()}
    if form == "safetensors":
        safetensors.torch.save_file(state, folder / "a.safetensors")
    elif form == "pt":
        torch.save({"epoch": 3, "model": {name: value.bfloat16() for name, value in state.items()}}, folder / "a.pt")
    else:
        places = {name: f"part-{int('head' in name)}.{form[7:]}" for name in state}
        for file in set(places.values()):
            save = torch.save if file.endswith("bin") else safetensors.torch.save_file
            save({name: state[name] for name in state if places[name] == file}, folder / file)
        (folder / f"model.{form[7:]}.index.json").write_text(json.dumps({"weight_map": places}))
    return folder if form.startswith("shards") else folder / f"a.{form}"


@pytest.mark.parametrize("form", ["safetensors", "pt", "shards.safetensors", "shards.bin"])
def test_checkpoint_files(form, tmp_path):
    model, state = build(), build(1).state_dict()
    once = {name: value for name, value in state.items() if name != "embed.weight"}
    passes(gp.check_ties(model, checkpoint=saved_as(form, state, tmp_path)))
    path = saved_as(form, state | {"head.weight": 2 * state["head.weight"]}, tmp_path)
    assert "differ by 50%" in only_finding(gp.check_ties(model, checkpoint=path), "checkpoint-conflict").message
    passes(gp.check_ties(model, checkpoint=str(saved_as(form, once, tmp_path))))
    model.embed = copy.deepcopy(model.embed)
    assert "ties it to head.weight" in only_finding(gp.check_ties(model, checkpoint=path), "checkpoint-gap").message


def test_checkpoint_of_a_view_and_of_an_adapter():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].register_buffer("flipped", model[0].weight.detach().T)
    state = {name: value.clone() for name, value in model.state_dict().items()}
    passes(gp.check_ties(model, checkpoint=state))
    only_finding(gp.check_ties(model, checkpoint=state | {"1.flipped": state["0.weight"]}), "checkpoint-conflict")
    model[0].requires_grad_(False)
    passes(gp.check_ties(model, checkpoint={name: state[name] for name in ("1.weight", "1.bias")}))


def test_misuse(tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(b"\x10\0\0")
    torch.save(nn.Linear(1, 1), tmp_path / "whole.pt")
    (tmp_path / "a.index.json").write_text('{"weight_map": {"a": "../x.bin"}}')
    for options, words in [
        ({"checkpoint": tmp_path / "cut.safetensors"}, "cut.safetensors"),
        ({"checkpoint": tmp_path / "whole.pt"}, "never loaded"),
        ({"checkpoint": tmp_path}, "cut.safetensors|own folder"),
        ({"checkpoint": tmp_path / "absent.pt"}, "no file"),
        ({"checkpoint": {"x": torch.ones(1)}}, "none of the model's names"),
        ({"expected": [["embed.weight", "head.wieght"]]}, "The closest: head.weight"),
        ({"expected": "embed.weight"}, "lists of names"),
        ({"expected": [["embed.weight"]]}, "two names or more"),
        ({"rules": {"*": {"lr": 1}}}, "lr_mult and decay_mult"),
        ({"rules": {"*": {"lr_mult": float("nan")}}}, "number from 0"),
        ({"rules": [("*", {})]}, "must be a dict"),
    ]:
        with pytest.raises(gp.GradproofError, match=words):
            gp.check_ties(build(), **options)
    assert gp.check_ties(nn.ReLU()).verdict == "inconclusive"


def test_param_groups():
    model = build()
    rules = {"head.*": {"decay_mult": 0}, "embed.*": {"lr_mult": 3}, "*norm.weight": {"decay_mult": 0}}
    optimizer = torch.optim.AdamW(gp.param_groups(model, rules, lr=0.5, weight_decay=0.1))
    found = {p: (group["lr"], group["weight_decay"]) for group in optimizer.param_groups for p in group["params"]}
    assert [found[p] for p in (model.head.weight, model.norm.weight, model.layers[0].mlp.up_proj.weight)] == [
        (1.5, 0),
        (0.5, 0),
        (0.5, 0.1),
    ]
    passes(gp.check_ties(model, optimizer=optimizer, rules=rules))
    with pytest.raises(gp.GradproofError, match=r"'\*' gives it lr_mult=1 and the rule 'head\.\*' gives it lr_mult=2"):
        gp.param_groups(model, {"head.*": {"lr_mult": 2}, "*": {"lr_mult": 1}}, lr=1)
    with pytest.warns(UserWarning, match="'heads.*' matches no parameter"):
        gp.param_groups(model, {"heads.*": {"lr_mult": 2}}, lr=1)
    assert "'head.*' never applies" in " ".join(gp.check_ties(model, rules={"*": {}, "head.*": {"lr_mult": 2}}).notes)
    model.head.weight = nn.Parameter(model.embed.weight.detach())
    with pytest.raises(gp.GradproofError, match="same memory"):
        gp.param_groups(model, {}, lr=1)


def test_each_sharer_is_held_to_its_own_owner():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(5)))
    model[2].weight, model[3].weight, model[4].weight = model[1].weight, model[0].weight, model[1].weight
    passes(gp.check_ties(model, rules={"[03].*": {"lr_mult": 2}, "[24].*": {"lr_mult": 5}}))
    finding = only_finding(
        gp.check_ties(model, rules={"[02].*": {"lr_mult": 2}, "4.*": {"lr_mult": 5}}), "rule-conflict"
    )
    assert finding.evidence["rules"] == ["[02].*", "4.*"] and finding.names == ("1.weight", "2.weight", "4.weight")


class Detached(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight.detach())


def test_shares():
    model, untied, ids = build(), build(), tokens(2, 8)
    untied.head = copy.deepcopy(untied.head)
    untied(ids).square().mean().backward()
    total = untied.embed.weight.grad + untied.head.weight.grad
    (row,) = passes(gp.check_ties(model, args=ids, loss=lambda logits: logits.square().mean())).ties
    for site in ("embed", "head"):
        expected = (untied.get_submodule(site).weight.grad * total).sum() / total.square().sum()
        assert row["shares"][site] == pytest.approx(float(expected), abs=1e-5)
    assert row["residual"] < 1e-6 and model.embed.weight.grad is None
    with model.embed.weight.register_hook(lambda gradient: 2 * gradient):
        assert "Look for a hook" in gp.check_ties(model, args=ids).summary
    model.head.__class__ = Detached
    finding = only_finding(gp.check_ties(model, args=ids), "cut-gradient")
    assert finding.site == "head" and "self.weight.detach()" in text_at(finding.source)


def assert_assign_unties(model):
    passes(gp.check_ties(model))
    ties = gp.find_ties(model)
    model.load_state_dict(model.state_dict(), assign=True)
    assert "lm_head.weight" in only_finding(gp.check_ties(model), "half-tie").names
    ties.restore(model)
    passes(gp.check_ties(model))
    model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}, assign=True)
    only_finding(gp.check_ties(nn.Sequential(model)), "lost-tie")


def test_what_a_hugging_face_model_declares():
    sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 2, "n_head": 2}
    assert_assign_unties(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)))
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, tie_word_embeddings=False))
    passes(gp.check_ties(nn.ModuleList([model, model])))
    model.lm_head.weight = model.transformer.wte.weight
    only_finding(gp.check_ties(model), "unwanted-tie")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "kind"),
    [("openai-community/gpt2", "AutoModelForCausalLM"), ("google-t5/t5-small", "AutoModelForSeq2SeqLM")],
)
def test_real_models(name, kind):
    from huggingface_hub import hf_hub_download

    model = getattr(transformers, kind).from_pretrained(name)
    passes(gp.check_ties(model, checkpoint=hf_hub_download(name, "model.safetensors")))
    assert_assign_unties(model)


def test_an_adapter_around_a_tied_layer():
    model = build()
    model.head = nn.ModuleDict({"low_rank": nn.Linear(128, 2), "base": model.head})
    passes(gp.check_ties(model, expected=TIED))
    model.head["base"] = copy.deepcopy(model.head["base"])
    only_finding(gp.check_ties(model, expected=TIED), "lost-tie")


def test_decay_rules_without_a_decay():
    with pytest.warns(UserWarning, match="weight_decay=0"):
        gp.param_groups(build(), {"norm.*": {"decay_mult": 0}}, lr=1)


def test_a_checkpoint_without_values_does_not_pass():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    assert gp.check_ties(model, checkpoint=model.state_dict()).ok
    empty = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    assert gp.check_ties(model, checkpoint=empty).verdict == "inconclusive"
