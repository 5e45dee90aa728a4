"""Tiny random models from transformers, each with a padded batch."""

import torch
import transformers as hf

TEXT = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
PLAIN = TEXT | LAYERS
GROUPED = PLAIN | {"num_key_value_heads": 2, "head_dim": 8}
TWO_SIDED = (
    TEXT
    | {"d_model": 32, "decoder_start_token_id": 1}
    | {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 48)]
    }
)
T5 = TEXT | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
PATCHES = LAYERS | {"image_size": 16, "patch_size": 4}
WAVES = PLAIN | {
    "conv_dim": (8, 8),
    "conv_stride": (4, 2),
    "conv_kernel": (8, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}

FAMILIES = {
    "decoder": (
        hf.AutoModelForCausalLM,
        {
            "bloom": PLAIN,
            "falcon": TEXT | {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
            "gemma2": GROUPED,
            "gpt2": PLAIN,
            "gpt_neox": PLAIN,
            "llama": GROUPED,
            "olmo2": GROUPED,
            "opt": PLAIN | {"ffn_dim": 48, "word_embed_proj_dim": 32},
            "phi3": GROUPED,
            "qwen3": GROUPED,
        },
    ),
    "encoder": (
        hf.AutoModelForMaskedLM,
        {
            "albert": PLAIN | {"embedding_size": 16},
            "bert": PLAIN,
            "deberta-v2": PLAIN,
            "electra": PLAIN,
            "roberta": PLAIN,
        },
    ),
    "encoder-decoder": (hf.AutoModelForSeq2SeqLM, {"bart": TWO_SIDED, "marian": TWO_SIDED, "mt5": T5, "t5": T5}),
    "mixture of experts": (
        hf.AutoModelForCausalLM,
        {
            "mixtral": GROUPED | {"num_local_experts": 4},
            "olmoe": PLAIN | {"num_experts": 4, "num_experts_per_tok": 2},
            "qwen2_moe": GROUPED | EXPERTS | {"shared_expert_intermediate_size": 16},
        },
    ),
    "state space": (
        hf.AutoModelForCausalLM,
        {
            "falcon_mamba": TEXT | {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
            "mamba": TEXT | {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
            "mamba2": TEXT
            | {
                "hidden_size": 32,
                "num_hidden_layers": 2,
                "state_size": 4,
                "num_heads": 4,
                "head_dim": 16,
                "n_groups": 1,
                "chunk_size": 4,
            },
        },
    ),
    "vision": (
        hf.AutoModelForImageClassification,
        {
            "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "layer_scale_init_value": 0.5},
            "dinov2": PATCHES,
            "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
            "swin": {
                "image_size": 16,
                "patch_size": 2,
                "embed_dim": 8,
                "depths": [1, 1],
                "num_heads": [2, 2],
                "window_size": 2,
            },
            "vit": PATCHES,
        },
    ),
    "audio": (
        hf.AutoModel,
        {
            "hubert": WAVES,
            "wav2vec2": WAVES,
            "whisper": TWO_SIDED
            | {"num_mel_bins": 8, "max_source_positions": 10, "suppress_tokens": None, "begin_suppress_tokens": None},
        },
    ),
}
ARCHITECTURES = {
    name: (family, auto, sizes) for family, (auto, members) in FAMILIES.items() for name, sizes in members.items()
}


def build(name):
    """The model in eval mode, with the same weights each time."""
    _, auto, sizes = ARCHITECTURES[name]
    torch.manual_seed(0)
    return auto.from_config(hf.AutoConfig.for_model(name, **sizes)).eval()


def batch(model, seed=0):
    """Keyword inputs for four rows, of which two are padded. An image has no padding."""
    generator, main = torch.Generator().manual_seed(seed), model.main_input_name
    if main == "pixel_values":
        return {main: torch.randn(4, 3, 16, 16, generator=generator).to(model.dtype)}
    shape = {"input_ids": (4, 12), "input_values": (4, 160), "input_features": (4, 8, 20)}[main]
    mask = torch.arange(shape[-1]) < torch.tensor([1, 0.7, 1, 0.4])[:, None] * shape[-1]
    ids = torch.randint(3, 99, (4, 12), generator=generator)
    values = ids if main == "input_ids" else torch.randn(shape, generator=generator).to(model.dtype)
    inputs = {main: values * mask.view(4, *[1] * (len(shape) - 2), -1), "attention_mask": mask.long()}
    return inputs | ({"decoder_input_ids": ids[:, :7]} if model.config.is_encoder_decoder else {})
