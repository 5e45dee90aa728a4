"""Hugging Face models, with no set-up."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers

import gradproof as gp
from tests.cases import architectures
from tests.cases.sweeps import one_in
from tests.cases.tools import passes
from tests.cli.test_traces import run

FORWARD = ["repeat", "batch", "checkpointing", "reload"]
DECODER = [*FORWARD, "causal", "padding", "cache"]
PRETRAINED = {
    "distilbert/distilgpt2": "transformer.h.3.mlp",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "model.layers.17.mlp",
}


def verified(report):
    return {row["name"] for row in report.coverage if row["status"] == "verified"}


def look_ahead(module, args, output):
    return output + 1e-3 * F.pad(args[0], (0, 0, -1, 1))


@pytest.mark.parametrize(
    ("name", "promised"),
    one_in(
        99,
        [
            ("gpt2", [*DECODER, "accumulation"]),
            ("llama", [*DECODER, "packing", "accumulation"]),
            ("mixtral", [*DECODER, "packing", "accumulation"]),
            ("t5", DECODER),
            ("roberta", [*FORWARD, "padding"]),
            ("whisper", [*FORWARD, "causal", "cache"]),
            ("wav2vec2", FORWARD),
            ("vit", FORWARD),
        ],
    ),
)
def test_what_a_model_promises_holds(name, promised):
    model = architectures.build(name).bfloat16()
    report = passes(gp.check_invariants(model, (), architectures.batch(model)))
    assert verified(report) >= set(promised), str(report)
    assert not [note for note in report.notes if "not tested" in note or "own dtypes" in note]


@pytest.mark.heavy
def test_a_model_within_peft_needs_no_inputs():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(architectures.build("llama"), LoraConfig(task_type="CAUSAL_LM")).eval()
    report = passes(gp.check_invariants(model))
    assert (verified(report) >= set(DECODER), "not tested" in str(report.notes)) == (True, False)
    model.base_model.model.model.layers[1].mlp.register_forward_hook(look_ahead)
    assert gp.check_invariants(model).findings[0].site == "base_model.model.model.layers.1.mlp"


@pytest.mark.heavy
def test_a_fault_that_only_generate_shows():
    model = architectures.build("llama")
    prepare = model.prepare_inputs_for_generation

    def from_zero(*args, **kwargs):
        inputs = prepare(*args, **kwargs)
        return inputs | {"position_ids": torch.arange(inputs["input_ids"].shape[1])[None]}

    model.prepare_inputs_for_generation = from_zero
    (finding,) = gp.check_invariants(model, expect="cache").findings
    assert (finding.site, finding.evidence["only"]) == ("model", ["in generate()"])


@pytest.mark.heavy
def test_left_padding_without_position_ids_is_a_warning_with_the_cure():
    model = architectures.build("gpt2")
    batch = {name: tensor.flip(1) for name, tensor in architectures.batch(model).items()}
    (warning,) = passes(gp.check_invariants(model, (), batch, expect="padding")).warnings
    assert "position_ids" in warning.message


@pytest.mark.heavy
def test_the_commands_script_loads_the_model_itself(tmp_path):
    config = transformers.RwkvConfig(vocab_size=99, hidden_size=32, num_hidden_layers=2)
    transformers.RwkvForCausalLM(config).save_pretrained(tmp_path)
    report = json.loads(run("invariants", f"hf:{tmp_path}", "--expect", "padding", "--json", "-").stdout)
    with pytest.raises(AssertionError, match="the two runs differ"):
        exec(report["findings"][0]["evidence"]["script"], {})


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", PRETRAINED)
def test_a_pretrained_model_passes_and_a_planted_leak_is_named(name, dtype):
    result = run("invariants", f"hf:{name}", "--dtype", dtype, "--json", "-")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["warnings"], report["resolution"]) == (0, [], 1e-10)
    assert {row["status"] for row in report["coverage"]} == {"verified"}

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    model.get_submodule(PRETRAINED[name]).register_forward_hook(look_ahead)
    (finding,) = gp.check_invariants(model, expect="causal").findings
    assert (finding.site, [0, 1] in finding.evidence["dependence"]["leaks"]) == (PRETRAINED[name], True)


def test_a_head_that_finds_the_last_token_by_its_id_is_only_a_warning():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, vocab_size=50, pad_token_id=0)
    model = transformers.LlamaForSequenceClassification(config).eval()
    ids = torch.randint(1, 50, (2, 9))
    report = gp.check_invariants(model, (), {"input_ids": ids})
    assert report.ok and any("pad_token_id" in warning.message for warning in report.warnings), str(report)

    # A leak within the blocks is not excused.
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, y: y + 0.01 * y.mean(1, keepdim=True))
    report = gp.check_invariants(model, (), {"input_ids": ids})
    assert [finding.site for finding in report.findings] == ["model.layers.0.mlp"], str(report)


@pytest.mark.parametrize("length", [3, 4, 9])
def test_a_head_that_pools_over_the_padding_has_no_such_excuse(length):
    class MeanPooled(transformers.LlamaForSequenceClassification):
        def forward(self, input_ids=None, attention_mask=None, **kwargs):
            return self.score(self.model(input_ids, attention_mask=attention_mask).last_hidden_state.mean(1))

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = MeanPooled(transformers.LlamaConfig(**sizes, vocab_size=50, pad_token_id=0)).eval()
    report = gp.check_invariants(model, (), {"input_ids": torch.randint(1, 50, (2, length))})
    assert [finding.evidence["property"] for finding in report.findings] == ["padding"], str(report)
