"""`hf:` with the folder of a peft adapter."""

import json
import shutil
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from typer.testing import CliRunner

import gradproof as gp
from gradproof._cli import app
from gradproof._sources.hf import load, load_tokenizer, loading_code

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
IDS = torch.arange(5, 13).view(2, 4)
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, **SIZES)).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    hf.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    return str(folder)


def lora(task="CAUSAL_LM", **options):
    return peft.LoraConfig(task_type=task, r=2, target_modules=["q_proj", "v_proj"], **options)


def trained(model, config, folder):
    """The model with an adapter whose weights are no longer those that it starts with, saved in `folder`."""
    model = peft.get_peft_model(model, config).eval()
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data.normal_(std=0.3)
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    trained(hf.LlamaForCausalLM.from_pretrained(base), lora(), folder)
    return folder


@pytest.fixture
def adapter(saved, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(saved, tmp_path / "adapter")


def with_more_tokens(base):
    model = hf.LlamaForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(len(WORDS) + 3, mean_resizing=False)
    return model


def classifier(base):
    return hf.LlamaForSequenceClassification.from_pretrained(base, num_labels=3)


KINDS = {
    "LoRA": (hf.LlamaForCausalLM.from_pretrained, lora),
    "no task": (hf.LlamaForCausalLM.from_pretrained, lambda: lora(task=None)),
    "DoRA": (hf.LlamaForCausalLM.from_pretrained, lambda: lora(use_dora=True)),
    "added tokens": (with_more_tokens, lora),
    "a head of its own": (classifier, lambda: lora("SEQ_CLS")),
    "a prompt": (
        hf.LlamaForCausalLM.from_pretrained,
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ),
}
LINES = ["check --train --dtype bfloat16", "compare --dtype bfloat16", "ties", "explain --text abc"]


def trainable(model):
    return [name for name, weight in model.named_parameters() if weight.requires_grad]


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("kind", KINDS)
def test_the_model_is_the_one_that_was_saved(kind, base, tmp_path):
    make_base, make_config = KINDS[kind]
    original = trained(make_base(base), make_config(), tmp_path)
    notes = []
    model, _ = load(str(tmp_path), None, notes=notes)
    assert trainable(model) == trainable(original) and not model.training
    assert not any("random" in note for note in notes)
    script = {}
    exec(loading_code(str(tmp_path), model), script)
    for loaded in (model, script["model"]):
        assert torch.equal(loaded(input_ids=IDS).logits, original(input_ids=IDS).logits)


def test_check_judges_the_gradients_of_the_adapter(saved):
    report = json.loads(CliRunner().invoke(app, ["check", f"hf:{saved}", "--json", "-"]).stdout)
    rows = [row for row in report["coverage"] if (row["part"], row["phase"]) == ("weight", "backward")]
    assert report["verdict"] == "pass"
    assert {(row["status"], "lora_" in row["name"]) for row in rows} == {("verified", True), ("not applicable", False)}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("line", "kind"),
    [
        *((line, kind) for line in LINES for kind in ("LoRA", "no task", "a head of its own", "a prompt")),
        *(("invariants", kind) for kind in ("LoRA", "no task", "a prompt")),
    ],
)
def test_each_command_takes_it(line, kind, base, tmp_path):
    make_base, make_config = KINDS[kind]
    trained(make_base(base), make_config(), tmp_path)
    result = CliRunner().invoke(app, [*line.split(), f"hf:{tmp_path}"])
    assert result.exit_code == 0, result.output


@pytest.mark.heavy
def test_diff_takes_it(saved, tmp_path):
    model, kwargs = load(str(saved), None)
    with gp.record(model, tmp_path / "run"):
        model(**kwargs).logits.square().mean().backward()
    result = CliRunner().invoke(app, ["diff", f"hf:{saved}", str(tmp_path / "run")])
    assert result.exit_code == 0, result.output


def test_its_own_tokenizer_wins_over_that_of_the_base(base, adapter):
    model, _ = load(str(adapter), None)
    tokenizer = load_tokenizer(str(adapter), model)
    tokenizer.add_tokens(["ferry"])
    tokenizer.save_pretrained(adapter)
    assert len(load_tokenizer(str(adapter), model)) == len(WORDS) + 1


def config_with(**changes):
    def damage(folder):
        path = folder / "adapter_config.json"
        settings = {key: value(folder) if callable(value) else value for key, value in changes.items()}
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    return damage


def keys_changed(change):
    """`change` renames each key, or drops it by returning None."""

    def damage(folder):
        state = safetensors.torch.load_file(folder / WEIGHTS)
        changed = {change(key): value.clone() for key, value in state.items() if change(key)}
        safetensors.torch.save_file(changed, folder / WEIGHTS)

    return damage


def written(file, text):
    return lambda folder: (folder / file).write_text(text)


DAMAGE = {
    "half a config": (written("adapter_config.json", '{"r": '), "adapter_config.json is damaged"),
    "a list": (written("adapter_config.json", "[]"), "adapter_config.json is damaged"),
    "an empty config": (written("adapter_config.json", "{}"), "names no peft_type"),
    "no config": (lambda folder: (folder / "adapter_config.json").unlink(), "no adapter_config.json"),
    "an unknown method": (config_with(peft_type="NEW"), "from a newer peft"),
    "no base": (config_with(base_model_name_or_path=None), "names no base_model_name_or_path"),
    "a moved base": (config_with(base_model_name_or_path=lambda folder: f"{folder}/gone"), "to where it is now"),
    "its own base": (config_with(base_model_name_or_path=str), "is an adapter too"),
    "another rank": (config_with(r=4), "does not fit"),
    "fewer targets": (config_with(target_modules=["q_proj"]), "2 weights that the adapter has no place for"),
    "no weights": (lambda folder: (folder / WEIGHTS).unlink(), f"has no {WEIGHTS}"),
    "damaged weights": (written(WEIGHTS, "text"), "are damaged"),
    "lost weights": (keys_changed(lambda key: None if "v_proj" in key else key), "no values for 2 weights"),
    "a wrapper": (keys_changed(lambda key: f"module.{key}"), "keys such as 'module."),
}


def refusal(folder):
    result = CliRunner().invoke(app, ["check", f"hf:{folder}"])
    assert result.exit_code == 2 and "could not finish" not in result.stderr, result.output
    return result.stderr


@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_folder_is_refused(name, adapter):
    damage, words = DAMAGE[name]
    damage(adapter)
    assert words in refusal(adapter)


def test_without_peft(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "pip install peft" in refusal(saved)


class Touches:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_bin_file_is_read_but_never_unpickled(adapter):
    state = safetensors.torch.load_file(adapter / WEIGHTS)
    torch.save(state, adapter / "adapter_model.bin")
    (adapter / WEIGHTS).unlink()
    load(str(adapter), None)
    torch.save(state | {"extra": Touches(adapter / "ran")}, adapter / "adapter_model.bin")
    assert "more than tensors" in refusal(adapter) and not (adapter / "ran").exists()


def test_code_that_the_config_names_is_never_run(adapter, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    mapping = {"base_model_class": "LlamaForCausalLM", "parent_library": "planted"}
    config_with(task_type=None, auto_mapping=mapping, megatron_config={"a": 1}, megatron_core="planted")(adapter)
    load(str(adapter), None)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "new", "auto_map": {"AutoConfig": "planted.C"}}))
    config_with(base_model_name_or_path=str(tmp_path))(adapter)
    assert "the base model of the adapter" in refusal(adapter)
