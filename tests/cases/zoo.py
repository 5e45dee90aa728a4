"""A tiny random model of nearly any architecture that transformers has, by shrinking its default config."""

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

KINDS = {
    "causal": (hf.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (hf.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "encoder-decoder": (hf.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}
VOCABULARY, LENGTH, MOST_WEIGHTS = 99, 12, 3_000_000

_SIZES = {
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
    64: "max_position_embeddings n_positions n_ctx max_seq_len context_length",
    48: "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size d_inner dff "
    "intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size",
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim attention_hidden_size "
    "lru_width embedding_dim hidden_dim",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank "
    "moe_shared_expert_intermediate_size mamba_d_head",
    8: "head_dim d_kv d_head kv_channels v_head_dim linear_key_head_dim linear_value_head_dim "
    "hidden_size_per_layer_input",
    6: "sliding_window attention_window_size sliding_window_size window_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts state_size mamba_d_state "
    "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads chunk_size mamba_chunk_size linear_num_key_heads "
    "linear_num_value_heads attention_chunk_size",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_experts_per_tok moe_k moe_topk eos_token_id",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id decoder_start_token_id",
    0: "pad_token_id",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}

_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_LATENT = {"head_dim": 4}
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba2": {"head_dim": 16},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "qwen3_next": _HYBRID,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "youtu", "minicpm3"], _LATENT),
}
"""Where the sizes above do not fit together, or would leave out a kind of layer."""


def names():
    """Each architecture once, as (kind, name). One that is also an encoder counts as that."""
    found = {name: kind for kind, (_, mapping) in KINDS.items() for name in mapping}
    return sorted((kind, name) for name, kind in found.items())


def build(kind, name):
    """The model in eval mode. Raises if this way of shrinking does not suit it."""
    default = hf.AutoConfig.for_model(name)
    if default.sub_configs:
        raise ValueError("it is made of several models")
    sizes = {key: SMALL[key] for key, value in vars(default).items() if key in SMALL and not isinstance(value, list)}
    sizes = {key: size for key, size in sizes.items() if vars(default)[key] is not None or "token" in key}
    config = hf.AutoConfig.for_model(name, **sizes | OVERRIDES.get(name, {}))
    with torch.device("meta"):
        if sum(weight.numel() for weight in KINDS[kind][0].from_config(config).parameters()) > MOST_WEIGHTS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = KINDS[kind][0].from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():  # zero biases and tiny weights would leak nothing
            weight += 0.05 * torch.randn_like(weight) * weight.requires_grad
        model(**batch(model))
    return model


def batch(model):
    ids = torch.randint(3, VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids} | ({"decoder_input_ids": ids.flip(1)[:, :9]} if model.config.is_encoder_decoder else {})
