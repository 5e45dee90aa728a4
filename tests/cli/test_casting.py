"""`--dtype` holds no more copies of the weights than it needs, and gives what `deepcopy` and `to` would."""

import copy
import sys
import weakref

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

from gradproof._cli import app, casting, models

BFLOAT16 = models.LoadSettings(dtype="bfloat16")

MODELS = """
import accelerate, torch
from torch import nn
def deep():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(16)))
    for layer in model:
        layer.register_buffer("table", torch.randn(64, 64))
    return model, (torch.randn(1, 64),)
def offloaded():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    return accelerate.dispatch_model(model, {"0": "cpu", "1": "disk"}, offload_dir="offload"), (torch.randn(2, 4),)
"""


class Allocations(TorchDispatchMode):
    """The most bytes that torch's operators have held at once. A file that is mapped does not count."""

    def __init__(self):
        super().__init__()
        self.alive = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.is_cpu and result.untyped_storage().resizable():
            self.alive.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


def float32_bytes(model):
    return 4 * sum(tensor.numel() for tensor in [*model.parameters(), *model.buffers()])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "built.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a dispatch mode sees only its own thread
    yield
    sys.modules.pop("built", None)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """In float16, so that neither float32 nor bfloat16 can be mapped from the file."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 64}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=50, tie_word_embeddings=True))
    model.half().save_pretrained(folder := tmp_path_factory.mktemp("saved"))
    return f"hf:{folder}"


@pytest.mark.parametrize("names", [("hf", None), ("hf", "hf"), ("built.py:deep", None), ("built.py:deep", "hf")])
def test_compare_holds_the_reference_and_the_cast(names, saved):
    with Allocations() as allocations:
        loaded, candidate = models.load_pair(*(saved if name == "hf" else name for name in names), BFLOAT16, [])
    needed = float32_bytes(loaded.model) + float32_bytes(candidate) / 2
    assert allocations.peak == pytest.approx(needed, rel=0.1)


@pytest.mark.parametrize(("name", "share"), [("hf", 0.5), ("built.py:deep", 1)])
def test_check_holds_one_model(name, share, saved):
    with Allocations() as allocations:
        model = models.load(saved if name == "hf" else name, BFLOAT16).model
    assert allocations.peak == pytest.approx(share * float32_bytes(model), rel=0.1)


class StaysInFloat32(nn.LayerNorm):
    def _apply(self, fn, recurse=True):
        return self


def test_a_cast_copy_is_what_deepcopy_and_to_give():
    model = nn.Sequential(nn.Embedding(4, 4), nn.BatchNorm1d(4), StaysInFloat32(4), nn.LSTM(4, 4), nn.Linear(4, 4))
    model[4].weight = model[0].weight
    model[4].bias.requires_grad_(False)
    model[2].weight.data.normal_()
    model.also_an_attribute = [model[1].running_var]
    before = copy.deepcopy(model.state_dict())

    got, expected = casting.cast_copy(model, torch.bfloat16), copy.deepcopy(model).bfloat16()
    torch.testing.assert_close(got.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert [each.requires_grad for each in got.parameters()] == [each.requires_grad for each in expected.parameters()]
    assert got[4].weight is got[0].weight
    got[3](torch.ones(2, 4, dtype=torch.bfloat16))

    for tensor in [*got.state_dict().values(), *got.also_an_attribute]:
        tensor.fill_(7)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_offloaded_model_is_checked_and_not_cast():
    assert CliRunner().invoke(app, ["check", "built.py:offloaded"]).exit_code == 0
    for command in ("check", "compare"):
        result = CliRunner().invoke(app, [command, "built.py:offloaded", "--dtype", "bfloat16"])
        assert result.exit_code == 2 and "accelerate has offloaded" in result.stderr
