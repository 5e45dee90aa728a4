"""Ordinary uses that go wrong. Each function returns True when gradproof answers rightly."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradproof as gp


def _llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, use_cache=False, **sizes)).train()


def _lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(target_modules=["q_proj"]))


def _batch():
    ids = torch.arange(1, 17).view(2, 8)
    return {"input_ids": ids, "labels": ids}


def _accumulated(size, per_token):
    """A trace of one step over eight rows, in micro-batches that are padded to their own longest row."""
    model, path = _llama(), Path(tempfile.mkdtemp(), "run")
    optimizer = torch.optim.AdamW(model.parameters())
    rows = [torch.arange(1, n + 1) for n in (3, 5, 9, 12, 4, 4, 7, 16)]
    count = {"num_items_in_batch": sum(len(row) - 1 for row in rows)} if per_token else {}
    with gp.record(model, path, optimizer=optimizer):
        for start in range(0, 8, size):
            x = nn.utils.rnn.pad_sequence(rows[start : start + size], batch_first=True)
            loss = model(input_ids=x, attention_mask=(x != 0).long(), labels=x.masked_fill(x == 0, -100), **count).loss
            (loss if per_token else loss * size / 8).backward()
        optimizer.step()
    return path


def _trained(first=0, rounded=False, frozen=False):
    """A trace of steps `first` to 9, numbered from 0 as a resumed script would number them."""
    torch.manual_seed(0)
    model, path = (
        nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 512), nn.Linear(512, 1)),
        Path(tempfile.mkdtemp(), "run"),
    )
    model[2].requires_grad_(not frozen)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    def steps(count):
        for _ in range(count):
            model(torch.randn(8, 16)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    steps(first)
    if rounded:
        model.load_state_dict({name: value.bfloat16() for name, value in model.state_dict().items()})
    with gp.record(model, path, optimizer=optimizer):
        steps(10 - first)
    return path


def no_gradient_behind_masked_attention():
    """A reentrant checkpoint leaves `proj` without a gradient. The mask must not turn that into a pass."""

    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj, self.head = nn.Linear(8, 8), nn.Linear(8, 2)

        def block(self, x):
            h = self.proj(x)
            return F.scaled_dot_product_attention(h, h, h, attn_mask=torch.ones(4, 4).tril().bool())

        def forward(self, x):
            return self.head(checkpoint(self.block, x, use_reentrant=True))

    return gp.check(Attend(), torch.randn(1, 1, 4, 8)).verdict == "fail"


def optimizer_holds_nothing_trainable():
    """An optimizer built before the adapter was added trains nothing."""
    base = _llama()
    optimizer = torch.optim.AdamW(base.parameters())
    return gp.check(_lora(base), (), _batch(), optimizer=optimizer).verdict == "fail"


def fault_behind_zero_weights():
    """A backward that is three times too large is found behind a zero-initialised weight, and a right one passes."""

    class Tripled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: 3 * grad)

    class Adapter(nn.Module):
        def __init__(self, between):
            super().__init__()
            self.between = between
            self.a, self.b = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
            nn.init.zeros_(self.b.weight)

        def forward(self, x):
            return x + self.b(self.between(self.a(x)))

    x = torch.randn(4, 8)
    return gp.check(Adapter(Tripled.apply), x).verdict == "fail" and gp.check(Adapter(torch.clone), x).ok


def accumulation_with_dynamic_padding():
    """Four micro-batches of two, weighted by tokens, are the same step as one batch of eight."""
    return gp.diff(_accumulated(8, True), _accumulated(2, True)).ok


def mean_of_means_is_named():
    """Micro-batches of unequal token counts are averaged alike. The finding speaks of their weighting, not of hooks."""
    report = gp.diff(_accumulated(8, False), _accumulated(2, False))
    return (
        report.verdict == "fail"
        and "micro-batch" in report.findings[0].message
        and "hook" not in report.findings[0].message
    )


def exact_resume_lines_up():
    """A run resumed at step 4 is the same run, though its steps are numbered from 0."""
    return gp.diff(_trained(), _trained(first=4)).ok


def resume_from_rounded_weights():
    """A float32 run resumed from bfloat16 weights has different weights."""
    report = gp.diff(_trained(), _trained(first=5, rounded=True))
    return report.verdict == "fail" and report.findings[0].kind == "different-weights"


def frozen_weights_are_stored_once():
    """A frozen weight of 1 MiB does not cost 1 MiB at each of ten steps."""
    return sum(f.stat().st_size for f in _trained(frozen=True).rglob("*") if f.is_file()) < 6e6


def backward_that_was_not_compared():
    """A NumPy candidate has no backward, so the summary must not claim one."""
    layer = nn.Linear(32, 4)
    weight, bias = layer.weight.detach().numpy(), layer.bias.detach().numpy()
    report = gp.compare(layer, lambda x: torch.from_numpy(x.detach().numpy() @ weight.T + bias), torch.randn(3, 32))
    return report.ok and "forward and backward" not in report.summary


def torchs_own_decomposition():
    """torch's hardsigmoid backward holds 1/6 in float32, which is no fault of its decomposition."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 8), nn.Hardsigmoid()), torch.randn(4, 32)
    return gp.compare(model, torch.export.unflatten(torch.export.export(model, (x,)).run_decompositions()), x).ok


def weights_that_did_not_load():
    """Two folders hold different weights under keys that the model ignores. Comparing them is no pass."""
    from safetensors.torch import save_file

    model, folder = _llama(), Path(tempfile.mkdtemp())
    for name, shift in (("a", 0), ("b", 1)):
        model.save_pretrained(folder / name)
        weights = {f"_orig_mod.{key}": value + shift for key, value in model.state_dict().items()}
        save_file(weights, folder / name / "model.safetensors", {"format": "pt"})
    command = [sys.executable, "-m", "gradproof", "compare", "hf:./a", "hf:./b"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.returncode != 0 and "Traceback" not in done.stderr


def recording_outlives_a_failed_step():
    """One `optimizer.step` of six raises, and the loop goes on. So does the recording."""
    model, path = nn.Linear(4, 2), Path(tempfile.mkdtemp(), "run")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gp.record(model, path, optimizer=optimizer):
        for width in (4, 5, 4, 4, 4, 4):
            with contextlib.suppress(RuntimeError):
                optimizer.step(lambda width=width: model(torch.ones(3, width)).sum().backward())
    return len(gp.open_trace(path).steps) >= 5


def colleagues_can_read_a_trace():
    """All files of a trace get the mode that the umask gives."""
    return len({f.stat().st_mode for f in _trained().rglob("*") if f.is_file()}) == 1


def jax_keeps_large_integers():
    """An int64 past 2**31 reaches JAX whole, or is refused."""
    try:
        return gp.from_jax(lambda w, i: w[i % 7])(torch.arange(7.0), torch.tensor([2**33 + 5, 3])).tolist() == [6, 3]
    except gp.GradproofError:
        return True


CASES = [
    weights_that_did_not_load,
    recording_outlives_a_failed_step,
    colleagues_can_read_a_trace,
    jax_keeps_large_integers,
    no_gradient_behind_masked_attention,
    optimizer_holds_nothing_trainable,
    fault_behind_zero_weights,
    accumulation_with_dynamic_padding,
    mean_of_means_is_named,
    exact_resume_lines_up,
    resume_from_rounded_weights,
    frozen_weights_are_stored_once,
    backward_that_was_not_compared,
    torchs_own_decomposition,
]
