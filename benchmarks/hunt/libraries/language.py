"""Transformers, adapters, quantisers and fused kernels."""

from functools import partial

import torch
from torch import nn

from benchmarks.hunt.subjects import ROWS, functions, given, integers, layers, normal
from tests.cases.tools import Apply

TOKENS = integers(40, ROWS, 8)


def x_transformers():
    from x_transformers import Decoder, TransformerWrapper

    def model(options):
        layers = Decoder(dim=32, depth=2, heads=2, **{"attn_dim_head": 32} | options)
        return TransformerWrapper(num_tokens=40, max_seq_len=16, attn_layers=layers)

    switches = """
        rotary_pos_emb alibi_pos_bias rel_pos_bias dynamic_pos_bias use_scalenorm use_rmsnorm use_simple_rmsnorm
        use_dynamic_tanh ff_glu ff_relu_squared ff_swish attn_flash attn_qk_norm attn_gate_values attn_head_scale
        attn_pre_talking_heads attn_on_attn attn_one_kv_head attn_laser attn_selective attn_sigmoid attn_hard
        attn_l2_distance attn_softclamp_logits attn_use_cope macaron sandwich_norm residual_attn gate_residual
        scale_residual use_layerscale add_value_residual weight_tie_layers"""
    settings = {name: {name: True} for name in switches.split()} | {
        "attn_sparse_topk": {"attn_sparse_topk": 3},
        "attn_num_mem_kv": {"attn_num_mem_kv": 2},
        "shift_tokens": {"shift_tokens": 1},
        "num_residual_streams": {"num_residual_streams": 2},
    }
    return [given(name, partial(model, options), TOKENS) for name, options in settings.items()]


def peft():
    import peft

    def model(config, options):
        base = nn.Sequential(nn.Embedding(40, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
        return peft.get_peft_model(base, config(target_modules=["1", "3"], **options))

    options = {
        "IA3Config": {"feedforward_modules": ["3"]},
        "AdaLoraConfig": {"total_step": 10},
        "OFTConfig": {"oft_block_size": 4},
        "BOFTConfig": {"boft_block_size": 4},
        "FourierFTConfig": {"n_frequency": 20},
        "VBLoRAConfig": {"vector_length": 4, "num_vectors": 8},
        "C3AConfig": {"block_size": 4},
        "RoadConfig": {"group_size": 4},
        "WaveFTConfig": {"n_frequency": 20},
    }
    configs = sorted(set(peft.PEFT_TYPE_TO_CONFIG_MAPPING.values()), key=lambda each: each.__name__)
    settings = {each.__name__: (each, options.get(each.__name__, {})) for each in configs}
    settings |= {name: (peft.LoraConfig, {name: True}) for name in ("use_dora", "use_rslora", "lora_bias")}
    return [given(name, partial(model, *setting), TOKENS) for name, setting in settings.items()]


def liger_kernel():
    """Needs `TRITON_INTERPRET=1` on a CPU."""
    from liger_kernel import transformers as liger

    table = {
        "hidden_size num_channels dim": 16,
        "num_groups": 4,
        "x X hidden_states _input y_pred log_q log_p p q": [normal(6, 16), normal(ROWS, 16, 8)],
        "target y_true": [integers(16, 6), lambda: torch.randn(6, 16).softmax(-1)],
        "lin_weight": normal(16, 16),
        "residual": normal(6, 16),
    }
    from liger_kernel.transformers import functional

    gated = [
        given(name, partial(Apply, getattr(functional, name)), normal(ROWS, 16), normal(ROWS, 16))
        for name in ("liger_swiglu", "liger_geglu")
    ]
    return [*layers(liger, table, "whole"), *gated]


def vector_quantize_pytorch():
    import vector_quantize_pytorch

    table = {"dim": 4, "levels": [[5, 4, 4, 3]], "num_quantizers": 2, "codebook_size": 16, "x z": normal(ROWS, 8, 4)}
    return layers(vector_quantize_pytorch, table)


def sentence_transformers():
    from sentence_transformers import util

    return functions(util, {"a b x y embeddings": normal(6, 8)})
