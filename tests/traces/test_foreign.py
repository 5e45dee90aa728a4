"""Dumps that other tools wrote."""

import copy
import os
import sys
import types
from typing import Any, NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch

import gradproof as gp
from tests.cases import divergence_cases as cases
from tests.cases import sweeps
from tests.cases.tools import only_finding, passes
from tests.cases.training import record_once


def olmo_dump(model, call, root, step=1):
    """The layout of OLMo's trainer. The files' times are wiped, as a copy would."""
    place = root / "traces" / f"step{step}"
    place.mkdir(parents=True)

    def hook(name):
        def save(module, args, output):
            k = len(list(place.glob(f"{name}_*[0-9]_input.pt")))
            torch.save(args[0] if args else torch.tensor(()), place / f"{name}_{k}_input.pt")
            torch.save(output, place / f"{name}_{k}_output.pt")

        return save

    handles = [module.register_forward_hook(hook(name)) for name, module in model.named_modules(prefix="model")]
    call(model)
    for handle in handles:
        handle.remove()
    for path in place.iterdir():
        os.utime(path, (0, 0))
    return root


class OLMoOutput(NamedTuple):
    logits: Any
    attn_key_values: Any
    hidden_states: Any


FORWARD = [
    "gelu_exact_for_tanh",
    "kv_heads_tiled",
    "residual_after_norm",
    "square_weight_transposed",
    "bf16_rope_interleaved",
]


@pytest.mark.parametrize("name", sweeps.one_in(5, [*FORWARD, "bf16_copy", "fused_attention", "fused_qkv"]))
@pytest.mark.heavy
def test_olmo_layout(name, tmp_path, monkeypatch):
    reference, candidate, (ids,) = getattr(cases, name)()
    trace = record_once(reference, (ids,), tmp_path / "ours", first_step=1)
    with monkeypatch.context() as patch:
        patch.setattr(OLMoOutput, "__module__", "olmo.model")
        patch.setitem(sys.modules, "olmo", types.ModuleType("olmo"))
        patch.setitem(sys.modules, "olmo.model", types.SimpleNamespace(OLMoOutput=OLMoOutput))
        for model, folder in ((reference, "a"), (candidate, "b")):
            model.register_forward_hook(lambda module, args, output: OLMoOutput(output, None, None))
            olmo_dump(model, lambda model: [model(ids=ids), model(ids=ids.flip(0))], tmp_path / folder)
    expected = [(1, cases.BUGS[name]["culprit"])] if name in FORWARD else []
    for first in (tmp_path / "a", trace):
        report = gp.diff(first, tmp_path / "b" / "traces")
        assert [(f.step, f.site) for f in report.findings] == expected and report.verdict != "inconclusive", str(report)
    dump = gp.open_trace(tmp_path / "a" / "traces" / "step1")
    assert (
        dump.micro_batches(1) == 2
        and torch.equal(dump.inputs(1, "embed")[0][0], ids)
        and dump.inputs(1, "") == ((), {})
    )


def test_olmo_dumps_of_other_data(tmp_path):
    model, _, (ids,) = cases.bf16_copy()
    a, b = (olmo_dump(model, lambda m, x=x: m(ids=x), tmp_path / n) for n, x in (("a", ids), ("b", ids.flip(0))))
    assert only_finding(gp.diff(a, b), "different-batch").phase == "input"


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_dump_runs_no_code(tmp_path):
    root = olmo_dump(torch.nn.Tanh(), lambda model: model(torch.ones(2)), tmp_path)
    torch.save(Touch(tmp_path / "ran"), root / "traces/step1/model_0_output.pt")
    np.savez(tmp_path / "a.npz", x=np.array([Touch(tmp_path / "ran")], dtype=object))
    for path, name in ((root, "model_0_output.pt"), (tmp_path / "a.npz", "a.npz")):
        with pytest.raises(gp.GradproofError, match=name):
            gp.diff(path, path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_real_olmo(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, os.path.join(sys.prefix, "olmo")])  # where `make test-all` puts it
    from olmo import OLMo
    from olmo.config import ModelConfig

    config = ModelConfig(
        d_model=64, n_heads=4, n_layers=12, vocab_size=128, embedding_size=128, rope=True, init_device="cpu"
    )
    reference, ids = OLMo(config).eval(), torch.randint(128, (2, 16))
    healthy, broken = (copy.deepcopy(reference).to(dtype) for _ in range(2))
    block = broken.transformer.blocks[10]
    plain = block.forward

    def residual_after_norm(x, *args, **kwargs):
        seen = []
        handle = block.ff_norm.register_forward_hook(lambda module, args, output: seen.append(output - args[0]))
        output, cache = plain(x, *args, **kwargs)
        handle.remove()
        return output + seen[0], cache

    block.forward = residual_after_norm
    a, b, c = (
        olmo_dump(m, lambda m: m(input_ids=ids), tmp_path / n)
        for n, m in zip("abc", (reference, healthy, broken), strict=True)
    )
    passes(gp.diff(a, b))
    assert only_finding(gp.diff(a, c), "different-code").site == "transformer.blocks.10"


def flat(model, args, path):
    outputs = {}
    handles = [
        module.register_forward_hook(lambda m, a, y, name=name: outputs.update({name: y.detach().contiguous()}))
        for name, module in model.named_modules()
        if name and not name.endswith("rotary")
    ]
    model(*args)
    for handle in handles:
        handle.remove()
    if path.suffix == ".npz":
        np.savez(path, **{name: value.numpy() for name, value in outputs.items()})
    else:
        safetensors.torch.save_file({name: value.clone() for name, value in outputs.items()}, path)
    return path


FLAT = ["gelu_exact_for_tanh", "norm_eps", "residual_after_norm", "fused_attention", "float64_reference"]


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
@pytest.mark.parametrize("name", sweeps.one_in(3, FLAT))
def test_flat_files(name, suffix, tmp_path):
    reference, candidate, args = getattr(cases, name)()
    other = flat(candidate, args, tmp_path / f"b{suffix}")
    expected = [cases.BUGS[name]["culprit"]] if name in cases.BUGS else []
    for first in (
        flat(reference, args, tmp_path / f"a{suffix}"),
        record_once(reference, args, tmp_path / "a", "sketch"),
    ):
        report = gp.diff(first, other)
        assert [f.site for f in report.findings] == expected and report.verdict != "inconclusive", str(report)


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", "a.txt", "empty", "absent"])
def test_what_is_no_trace(name, tmp_path):
    if name != "absent":
        (tmp_path / name).mkdir() if name == "empty" else (tmp_path / name).write_bytes(b"PK\3\4 nonsense")
    with pytest.raises(gp.GradproofError, match=name):
        gp.open_trace(tmp_path / name)


def test_unrelated_names_are_no_pass(tmp_path):
    for name in "ab":
        np.savez(tmp_path / name, **{name: np.ones(3)})
    assert gp.diff(tmp_path / "a.npz", tmp_path / "b.npz").verdict == "inconclusive"


def test_another_shape_is_no_pass(tmp_path):
    for name, width in (("a", 4), ("b", 7)):
        np.savez(tmp_path / name, first=np.ones(3), last=np.ones((2, width)))
    assert only_finding(gp.diff(tmp_path / "a.npz", tmp_path / "b.npz"), "different-code").site == "last"


@pytest.mark.parametrize("array", [np.zeros((0, 3), "float32"), np.full(4, np.nan, "float32")], ids=["empty", "NaN"])
def test_dumps_with_nothing_to_compare_do_not_pass(array, tmp_path):
    np.savez(tmp_path / "dump.npz", layer=array)
    assert gp.diff(tmp_path / "dump.npz", tmp_path / "dump.npz").verdict == "inconclusive"


def test_a_header_past_the_limit_is_refused(tmp_path):
    path, size = tmp_path / "large.safetensors", 100_000_008
    with path.open("wb") as file:
        file.write(size.to_bytes(8, "little"))
        file.truncate(size + 8)
    with pytest.raises(gp.GradproofError) as caught:
        gp.diff(path, path)
    assert "headertoolarge" in str(caught.value.__cause__).lower().replace(" ", "")
