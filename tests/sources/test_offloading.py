"""Models that accelerate has offloaded are checked as they lie, and are left as they were."""

import copy

import accelerate
import pytest
import torch
import transformers as hf
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn

import gradproof as gp
from gradproof._sources import offloading
from tests.cases.tools import Net, mlp, only_finding, passes, randn, scaled, text_at

IDS = torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(8) + 0.5)
        self.register_buffer("shift", torch.randn(8))
        self.eps = 1e-5
        self.slope = 1.0

    def forward(self, x):
        weight = self.weight if self.slope == 1 else scaled(self.slope)(self.weight)
        return weight * x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() + self.shift


def resident():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 8), Norm(), nn.Linear(8, 10))
    model[2].weight = model[0].weight
    return model.eval()


def on_cpu(model, folder):
    return accelerate.cpu_offload(model, offload_buffers=True)


def on_disk(model, folder):
    return accelerate.disk_offload(model, folder, offload_buffers=True)


def preloaded(model, folder):
    return accelerate.cpu_offload(model, preload_module_classes=["Sequential"])


def dispatched(model, folder):
    model = accelerate.dispatch_model(model, {"0": "cpu", "1": "disk", "2": "disk"}, offload_dir=folder)
    model(IDS)  # until its first forward the head still has the embedding's weight
    return model


ways = pytest.mark.parametrize("offload", [on_cpu, on_disk, preloaded, dispatched])

CHECKS = {
    "check": lambda model: gp.check(model, IDS),
    "captured": lambda model: gp.check_gradients(lambda ids: model(ids), IDS),
    "candidate": lambda model: gp.compare(resident(), model, IDS),
    "reference": lambda model: gp.compare(model, resident(), IDS),
    "invariants": lambda model: gp.check_invariants(model, IDS, expect=["batch", "checkpointing", "reload"]),
}


def statuses(report):
    return {(row["part"], row["name"], row["phase"]): row["status"] for row in report.coverage}


def state(model, folder):
    """The identity of all that the modules hold, and the bytes of the files."""
    held = [each for module in model.modules() for each in vars(module).values()]
    tensors = model.state_dict(keep_vars=True).values()
    return [id(each) for each in [*held, *tensors]], {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
@pytest.mark.parametrize("offload", [on_cpu, dispatched])
def test_the_coverage_is_that_of_a_resident_model(offload, check, tmp_path):
    model = offload(resident(), tmp_path)
    before = state(model, tmp_path)
    assert statuses(passes(check(model))) == statuses(check(resident()))
    assert state(model, tmp_path) == before
    assert torch.equal(model(IDS), resident()(IDS))


@ways
def test_a_wrong_eps_is_named_as_in_a_resident_model(offload, tmp_path):
    models = resident(), offload(resident(), tmp_path)
    for model in models:
        model[1].eps = 1e-4
    expected, got = (gp.compare(resident(), model, IDS) for model in models)
    assert only_finding(got, "different-code").site == "1"
    assert (got.findings[0].message, got.findings[0].source) == (
        expected.findings[0].message,
        expected.findings[0].source,
    )
    assert [site["type"] for site in got.sites] == [site["type"] for site in expected.sites]


@ways
def test_a_wrong_backward_is_named(offload, tmp_path):
    model = offload(resident(), tmp_path)
    model[1].slope = 1.01
    finding = only_finding(gp.check(model, IDS))
    assert (finding.site, finding.names) == ("1", ("1.weight",))


def test_a_line_is_the_users_and_not_accelerates(tmp_path):
    model = on_cpu(Net(lambda self, x: self.layer(x), layer=nn.Linear(4, 4)), tmp_path)
    (finding,) = gp.check(model, torch.full((2, 4), 3e38)).findings
    assert "self.layer(x)" in text_at(finding.source)


@offloading.with_weights_in_place
def while_checked(look, *models):
    return look(*models)


def is_tied(model, *others):
    return model[0].weight is model[2].weight


def test_ties_stay_ties_and_copies_stay_apart(tmp_path):
    for index, offload in enumerate([on_cpu, preloaded, dispatched]):
        assert while_checked(is_tied, offload(resident(), tmp_path / f"tied{index}"))
        untied = resident()
        untied[2].weight = copy.deepcopy(untied[0].weight)
        assert not while_checked(is_tied, offload(untied, tmp_path / f"untied{index}"))


def shares_a_weight(first, second):
    return not set(first.parameters()).isdisjoint(second.parameters())


def test_no_tie_is_made_between_two_models(tmp_path):
    model, twin = (dispatched(resident(), tmp_path / name) for name in "ab")
    assert not while_checked(shares_a_weight, model, twin)
    # Accelerate keeps the addresses of weights that it has freed, and another model's weight may land on one.
    other = resident()
    model[2]._hf_hook.tied_params_map[other[0].weight.data_ptr()] = {}
    assert not while_checked(shares_a_weight, other, model)
    passes(gp.compare(other, model, IDS))


def test_a_tie_that_the_files_have_lost_is_taken_from_the_other_model(tmp_path):
    model = on_disk(resident(), tmp_path)
    assert not while_checked(is_tied, model)
    assert while_checked(is_tied, model, resident())
    torch.ones(10, 8).numpy().tofile(tmp_path / "2.weight.dat")
    assert not while_checked(is_tied, model, resident())


def test_a_weight_is_the_offloaded_memory_itself(tmp_path):
    model = resident()
    address = model[1].weight.data_ptr()
    assert while_checked(lambda model: model[1].weight.data_ptr(), on_cpu(model, tmp_path)) == address

    def after_the_file_changes(model):
        with open(tmp_path / "1.weight.dat", "r+b") as file:
            file.write(bytes(32))
        return model[1].weight.any()

    assert not while_checked(after_the_file_changes, on_disk(resident(), tmp_path))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_all_is_put_back_after_an_error_and_no_file_is_written(error, tmp_path):
    def write_and_raise(module, args):
        module.weight.data.zero_()
        raise error

    model = on_disk(resident(), tmp_path)
    handle = model[1].register_forward_pre_hook(write_and_raise)
    before = state(model, tmp_path)
    with pytest.raises((gp.GradproofError, KeyboardInterrupt)):
        gp.check(model, IDS)
    assert state(model, tmp_path) == before
    handle.remove()
    assert torch.equal(model(IDS), resident()(IDS))


def test_the_users_own_hook_still_runs(tmp_path):
    class Doubling(ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    model = resident()
    add_hook_to_module(model[1], Doubling())
    assert only_finding(gp.compare(resident(), on_cpu(model, tmp_path), IDS), "different-code").site == "1"


@pytest.mark.parametrize("check", [gp.check, gp.check_invariants, lambda model, x: gp.compare(model, torch.tanh, x)])
def test_a_weight_that_accelerate_would_not_load_is_refused(check):
    """Without biases torch raises nothing, and the offloaded layer returns garbage."""
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, bias=False)
    with pytest.raises(gp.GradproofError, match=r"self_attn\.out_proj\.weight is used outside the forward of its own"):
        check(accelerate.cpu_offload(layer), randn(3, 2, 8))


def test_a_preloaded_weight_may_be_used_and_any_may_be_asked_for_its_dtype():
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0)
    model = Net(lambda self, x: self.layer(x.to(self.layer.linear1.weight.dtype)), layer=layer)
    offloaded = accelerate.cpu_offload(copy.deepcopy(model), preload_module_classes=["MultiheadAttention"])
    passes(gp.compare(model, offloaded, randn(3, 2, 8)))


def test_half_precision_and_running_statistics(tmp_path):
    model, x = mlp(nn.BatchNorm1d(16)), randn(8, 16)
    passes(gp.compare(model, on_disk(copy.deepcopy(model).bfloat16(), tmp_path), x))


def test_a_device_map_of_transformers(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    tied = not hf.__version__.startswith(("4.", "5.0."))  # these cannot run a tied head from disk at all
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=50, tie_word_embeddings=tied)).eval()
    model.save_pretrained(tmp_path)
    places = {"model.layers": "cpu", "model.rotary_emb": "cpu"}
    places |= dict.fromkeys(["model.embed_tokens", "model.norm", "lm_head"], "disk")
    offloaded = hf.LlamaForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert offloaded.lm_head.weight.is_meta
    saved, options = (tmp_path / "model.safetensors").read_bytes(), {"use_cache": False}
    assert statuses(passes(gp.check(offloaded, IDS, options))) == statuses(gp.check(model, IDS, options))
    passes(gp.compare(model, offloaded, IDS, options))
    passes(gp.check_invariants(offloaded, expect=["cache", "reload"]))
    assert (tmp_path / "model.safetensors").read_bytes() == saved


def test_what_cannot_be_checked_says_why(tmp_path):
    with pytest.raises(gp.GradproofError, match=r"0\.weight is on the meta device\. Load the model's weights first"):
        gp.check(resident().to("meta"), IDS)
    model = on_disk(resident(), tmp_path)
    deep = [[[model]]]
    with pytest.raises(gp.GradproofError, match="If accelerate has offloaded it, pass the model itself"):
        gp.check(lambda ids: deep[0][0][0](ids), IDS)
    (tmp_path / "1.weight.dat").write_bytes(b"cut")
    with pytest.raises(gp.GradproofError, match=r"offloaded 1\.weight, and it cannot be read back"):
        gp.check(model, IDS)
    assert (tmp_path / "1.weight.dat").read_bytes() == b"cut"


def test_a_plain_layer_is_not_blamed_for_the_rows_that_it_is_given():
    model = Net(lambda self, x: self.second(self.first(x).flip(0)), first=nn.Linear(8, 8), second=nn.Linear(8, 8))
    sites = [gp.check_invariants(model, randn(4, 8), expect="batch").findings[0].site]
    sites += [gp.check_invariants(accelerate.cpu_offload(model), randn(4, 8), expect="batch").findings[0].site]
    assert sites == ["", ""]
