"""Hugging Face models: keyword arguments, model outputs, caches, and real weights."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

import gradproof as gp
from gradproof._sources.hf import load
from tests.cases import sweeps
from tests.cases.tools import only_finding, passes
from tests.sources.test_hf import TEXT, TINY


@pytest.mark.parametrize("train", sweeps.one_in(2, [False, True]))
@pytest.mark.parametrize("name", TINY)
@pytest.mark.heavy
def test_bfloat16_copy_passes(name, train, tmp_path):
    TINY[name]().save_pretrained(tmp_path)
    reference, kwargs = load(str(tmp_path), None)
    passes(gp.compare(reference.train(train), copy.deepcopy(reference).bfloat16(), (), kwargs))


@pytest.mark.heavy
def test_a_filled_cache_is_replayed_and_does_not_spread_the_blame():
    reference = hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT | {"num_hidden_layers": 3})).eval()
    ids = torch.randint(1, 50, (2, 9))
    with torch.no_grad():
        cache = reference(ids[:, :6]).past_key_values
    candidate = copy.deepcopy(reference).bfloat16()
    passes(gp.compare(reference, candidate, ids[:, 6:], {"past_key_values": cache}))
    assert cache.get_seq_length() == 6

    attention = candidate.model.layers[1].self_attn
    attention.k_proj.weight.data *= 2
    assert only_finding(gp.compare(reference, candidate, ids), "different-weights").site.endswith("1.self_attn.k_proj")
    attention.k_proj.weight.data /= 2
    forward = attention.forward
    attention.forward = lambda **k: forward(**k | {"position_embeddings": k["position_embeddings"][::-1]})
    assert only_finding(gp.compare(reference, candidate, ids), "different-code").site == "model.layers.1.self_attn"


@pytest.fixture(scope="module")
def distilgpt2():
    reference, kwargs = load("distilbert/distilgpt2", None)
    return reference, kwargs | {"use_cache": True}


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_distilgpt2_passes(distilgpt2, attention, dtype):
    reference, kwargs = distilgpt2
    candidate = copy.deepcopy(reference).to(dtype)
    candidate.set_attn_implementation(attention)
    assert reference.config._attn_implementation == "sdpa" and candidate.config._attn_implementation == attention
    passes(gp.compare(reference, candidate, (), kwargs))


@pytest.mark.heavy
@pytest.mark.parametrize("site", ["transformer.h.3.mlp.act", "transformer.h.4.ln_2", "transformer.ln_f"])
def test_distilgpt2_bug_below_rounding(distilgpt2, site):
    reference, kwargs = distilgpt2
    candidate = copy.deepcopy(reference).bfloat16()
    if site.endswith("act"):
        candidate.set_submodule(site, nn.GELU())
    else:
        candidate.get_submodule(site).eps = 1e-6
    assert only_finding(gp.compare(reference, candidate, (), kwargs), "different-code").site == site
