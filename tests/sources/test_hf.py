"""Hugging Face models: tiny random ones from a folder, and real ones from the hub."""

import json

import pytest
import safetensors.torch
import torch
import transformers as hf
from typer.testing import CliRunner

import gradproof as gp
from gradproof._cli import app
from gradproof._sources.hf import load
from tests.cases.tools import Apply, only_finding, passes, text_at

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = {**SIZES, "vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
IMAGE = {**SIZES, "image_size": 16, "patch_size": 8}
WHISPER = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 16)]
}

TINY = {
    "decoder": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)),
    "encoder": lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)),
    "experts": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=4)),
    "encoder-decoder": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    ),
    "image": lambda: hf.ViTForImageClassification(hf.ViTConfig(**IMAGE)),
    "text and image": lambda: hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=IMAGE, projection_dim=8)),
    "waveform": lambda: hf.Wav2Vec2ForCTC(
        hf.Wav2Vec2Config(**TEXT, conv_dim=(8,) * 7, num_conv_pos_embedding_groups=2)
    ),
    "spectrogram": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(d_model=16, max_source_positions=20, **WHISPER)
    ),
}


def command(*words):
    result = CliRunner().invoke(app, ["check", *words, "--json", "-"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", TINY)
def test_default_input(name, tmp_path):
    TINY[name]().save_pretrained(tmp_path)
    assert command(f"hf:{tmp_path}")["verdict"] == "pass"
    assert command(f"hf:{tmp_path}", "--train", "--dtype", "bfloat16")["verdict"] == "pass"


def saved_with(change, model, folder):
    """A folder in which `change` has renamed each key, or has dropped it by returning None."""
    model.save_pretrained(folder)
    state = safetensors.torch.load_file(folder / "model.safetensors")
    changed = {change(key): value for key, value in state.items() if change(key)}
    safetensors.torch.save_file(changed, folder / "model.safetensors", {"format": "pt"})
    return f"hf:{folder}"


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("decoder", lambda key: f"_orig_mod.{key}", "the prefix '_orig_mod.'"),
        ("encoder-decoder", lambda key: f"module.{key}", "the prefix 'module.'"),
        ("decoder", lambda key: key.replace("lm_head", "net.lm_head"), "random: lm_head.weight"),
        ("decoder", lambda key: key.replace("mlp", "ffn"), "keys such as 'model.layers.0.ffn"),
        ("encoder-decoder", lambda key: None if "wo" in key else key, "leaves 2 of"),
    ],
)
def test_weights_that_were_not_loaded_are_refused(name, change, words, tmp_path):
    model = saved_with(change, TINY[name](), tmp_path)
    for line in (["check", model], ["ties", model], ["compare", model, model], ["explain", model, "--text", "a"]):
        result = CliRunner().invoke(app, line)
        assert result.exit_code == 2 and words in result.stderr, result.output


def test_a_fresh_head_is_a_note(tmp_path):
    classifier = hf.BertForSequenceClassification(hf.BertConfig(**TEXT))
    model = saved_with(lambda key: None if "classifier" in key or "pooler" in key else key, classifier, tmp_path)
    for name in ("check", "ties"):
        result = CliRunner().invoke(app, [name, model])
        assert result.exit_code == 0 and "classifier.weight" in result.output
    notes = []
    load(saved_with(lambda key: key, classifier, tmp_path).removeprefix("hf:"), None, notes=notes)
    assert not notes


def test_a_model_with_no_limit_on_its_length(tmp_path):
    config = hf.XLNetConfig(vocab_size=50, d_model=16, n_layer=1, n_head=2, d_inner=32)
    assert config.max_position_embeddings == -1
    hf.XLNetLMHeadModel(config).save_pretrained(tmp_path)
    assert command(f"hf:{tmp_path}")["verdict"] == "pass"


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_left_padding_cache_and_checkpointing(attention):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, attn_implementation=attention))
    ids = torch.randint(1, 50, (2, 8))
    kwargs = {"attention_mask": torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1], [1] * 8]), "labels": ids}
    passes(gp.check(model, ids, kwargs))
    passes(gp.check(model, ids, kwargs, include=["*.self_attn"]))
    for reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        passes(gp.check(model, ids, kwargs, loss=lambda out: out.loss))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "words", ["hf:distilbert/distilgpt2", "hf:distilbert/distilgpt2 --dtype bfloat16", "hf:microsoft/resnet-50 --train"]
)
def test_pretrained_model_passes(words):
    assert command(*words.split())["resolution"] < 1e-4


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_activation_that_is_one_percent_off_in_distilgpt2(dtype):
    class Gelu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.nn.functional.gelu(x, approximate="tanh")

        @staticmethod
        def backward(ctx, g):
            return 1.01 * torch.ops.aten.gelu_backward(g, ctx.saved_tensors[0], approximate="tanh")

    model, kwargs = load("distilbert/distilgpt2", dtype)
    model.transformer.h[3].mlp.act = Apply(Gelu.apply)
    finding = only_finding(gp.check(model, (), kwargs))
    assert finding.site == "transformer.h.3.mlp.act"
    assert "1.01 *" in text_at(finding.source)
