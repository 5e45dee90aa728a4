"""Checkpoints and optimizers that hold none or only a part of a model, and layers that the model does not hold."""

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import gradproof as gp
from tests.cases.decoder import build
from tests.cases.tools import only_finding, passes
from tests.ties.test_audit import saved_as


def small():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)), nn.Linear(6, 2))


def prefixed(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


def statuses(report, part, phase=None):
    return {row["name"]: row["status"] for row in report.coverage if (row["part"], row["phase"]) == (part, phase)}


def gap(model, checkpoint):
    return only_finding(gp.check_ties(model, checkpoint=checkpoint), "checkpoint-gap")


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "model.", "module._orig_mod.", "base_model.model."])
@pytest.mark.parametrize("form", ["dict", "safetensors", "pt", "shards.safetensors"])
def test_a_prefix_to_strip(prefix, form, tmp_path):
    def checkpoint(state):
        return state if form == "dict" else saved_as(form, state, tmp_path)

    model = build().requires_grad_(form != "pt")
    finding = gap(model, checkpoint(prefixed(prefix, model)))
    assert f"Strip the prefix {prefix!r}" in finding.message and "fills no weight" in finding.message
    assert finding.evidence == {"strip": prefix, "add": ""}
    report = passes(gp.check_ties(model, checkpoint=checkpoint(model.state_dict())))
    assert "the checkpoint" in report.summary and set(statuses(report, "checkpoint").values()) == {"verified"}


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile, checkpoint_wrapper])
@pytest.mark.parametrize("inner", [False, True])
def test_the_verdict_is_that_of_a_real_load(wrap, inner):
    wrapped = small()
    if inner:
        wrapped[0] = wrap(wrapped[0])
    else:
        wrapped = wrap(wrapped)
    for model in (wrapped, small()):
        for source in (wrapped, small()):
            missing = model.load_state_dict(source.state_dict(), strict=False).missing_keys
            report = gp.check_ties(model, checkpoint=source.state_dict())
            assert [finding.kind for finding in report.findings] == ["checkpoint-gap"] * bool(missing), report


def test_the_change_is_named():
    model = small()
    assert "Add the prefix 'module.'" in gap(nn.DataParallel(model), model.state_dict()).message
    assert "'net.' of its keys with 'module.'" in gap(nn.DataParallel(model), prefixed("net.", model)).message
    assert "keys in checkpoint['state_dict']" in gap(model, {"state_dict": prefixed("model.", model)}).message
    assert (
        "checkpoint['state_dict']"
        in passes(gp.check_ties(model, checkpoint={"state_dict": model.state_dict()})).notes[0]
    )
    with_head = nn.ModuleDict({"backbone": model, "head": nn.Linear(2, 3)})
    assert "Even then it lacks head.weight" in gap(with_head, model.state_dict()).message
    partly = nn.Sequential(nn.DataParallel(model[0]), model[1])
    finding = gap(model, partly.state_dict())
    assert "Strip the part 'module.'" in finding.message and "1.weight" not in finding.names


def test_keys_of_other_models_do_no_harm():
    model = small()
    passes(gp.check_ties(model, checkpoint=model.state_dict() | prefixed("ema.", model)))


def test_running_statistics_belong_in_a_checkpoint():
    model = small()
    assert gap(model, dict(model.named_parameters())).names == ("0.1.running_mean", "0.1.running_var")
    state = model.state_dict()
    del state["0.1.num_batches_tracked"]
    passes(gp.check_ties(model, checkpoint=state))
    model[0].requires_grad_(False)
    passes(gp.check_ties(model, checkpoint=prefixed("1.", model[1])))


def test_another_shape_is_no_pass():
    report = gp.check_ties(nn.Linear(4, 3), checkpoint=nn.Linear(5, 3).state_dict())
    assert report.verdict == "inconclusive" and report.warnings[0].names == ("weight",)
    passes(gp.check_ties(nn.LazyLinear(3), checkpoint=nn.Linear(5, 3).state_dict()))


def test_what_from_pretrained_renames_is_a_note(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2))
    model.transformer.save_pretrained(tmp_path / "base")
    assert "from_pretrained" in " ".join(passes(gp.check_ties(model, checkpoint=tmp_path / "base")).notes)
    assert gap(model, model.transformer.state_dict()).evidence["add"] == "transformer."
    adapted = get_peft_model(model, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
    adapted.save_pretrained(tmp_path / "adapter")
    passes(gp.check_ties(adapted, checkpoint=tmp_path / "adapter"))


@pytest.mark.parametrize("check", [gp.check_ties, lambda model, **more: gp.check(model, torch.randn(5, 4), **more)])
def test_an_optimizer_that_trains_nothing(check):
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
    early = torch.optim.SGD(model[0].parameters())
    model[0].requires_grad_(False)
    finding = only_finding(check(model, optimizer=early), "never-stepped")
    assert finding.names == ("1.weight", "1.bias") and "holds none" in finding.message
    report = passes(check(model, optimizer=[early, torch.optim.SGD(model[1].parameters())]))
    assert "optimizer 0 holds none" in " ".join(report.notes)


def test_a_frozen_model_with_an_optimizer():
    model = small().requires_grad_(False)
    only_finding(gp.check_ties(model, optimizer=torch.optim.SGD(model.parameters())), "never-stepped")
    report = passes(gp.check_ties(model, optimizer=torch.optim.SGD([torch.ones(3, requires_grad=True)])))
    assert "optimizer" not in report.summary and statuses(report, "optimizer") == {"optimizer": "not applicable"}


def test_coverage_of_an_optimizer():
    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Linear(6, 2))
    model[1].bias.requires_grad_(False)
    report = gp.check_ties(model, optimizer=torch.optim.SGD(model[0].parameters()))
    expected = {"0.weight": "verified", "1.weight": "failed", "1.bias": "not applicable"}
    assert statuses(report, "weight", "update") == expected and statuses(report, "optimizer") == {"optimizer": "failed"}


@pytest.mark.parametrize(
    ("contain", "name"),
    [
        (lambda layer: [layer], "0.extra[0].weight"),
        (lambda layer: {"a": (layer,)}, "0.extra['a'][0].weight"),
        (lambda layer: [layer.weight], "0.extra[0]"),
    ],
)
def test_layers_in_a_plain_container(contain, name):
    model, layer = small(), nn.Linear(2, 2, bias=False)
    model[0].extra = contain(layer)
    (warning,) = passes(gp.check_ties(model)).warnings
    assert (warning.kind, warning.site, warning.names) == ("never-stepped", "0", (name,))
    only_finding(gp.check_ties(model, optimizer=torch.optim.SGD(model.parameters())), "never-stepped")
    assert not passes(gp.check_ties(model, optimizer=torch.optim.SGD([*model.parameters(), layer.weight]))).warnings
    layer.requires_grad_(False)
    assert not passes(gp.check_ties(model)).warnings


def test_containers_that_hide_nothing():
    parent = nn.ModuleDict({"rnn": nn.LSTM(2, 2), "other": nn.Linear(2, 2)})
    parent["rnn"].parent = [parent]
    parent.order = [parent["other"], parent["rnn"]]
    assert not passes(gp.check_ties(parent)).warnings and not passes(gp.check_ties(parent["rnn"])).warnings
