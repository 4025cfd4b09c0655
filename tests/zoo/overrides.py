"""What the generic shrinker cannot guess, by the name of the config class less "Config".

A dictionary under the name of a sub-config holds overrides for that sub-config.
"""

LINEAR_AND_FULL = ["linear_attention", "full_attention"] * 2
SLIDING_AND_FULL = ["sliding_attention", "full_attention"] * 2


def mrope(sections=(2, 1, 1), **more):
    """Rotary parameters that split the frequencies of a head among time, height and width."""
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


DECODER = {"is_decoder": True}
# Latent attention expands its keys and values to every head.
LATENT = {"num_key_value_heads": 4}
QWEN3_5 = {"head_dim": 16, **mrope(partial_rotary_factor=0.5, mrope_interleaved=True)}
QWEN4 = QWEN3_5 | {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
GEMMA4 = {"global_head_dim": 16}
INKLING = {"d_rel": 4, "rel_extent": 16, "n_layers_per_attn_res_block": 2}

TEXT = {
    "AXK1": LATENT,
    "AXK2": LATENT,
    "BailingHybrid": LATENT,
    "Bamba": {"attn_layer_indices": [1, 3]},
    "BigBird": {"attention_type": "original_full"},
    "BigBirdPegasus": {"attention_type": "original_full"},
    "CpmAnt": {"prompt_length": 4, "prompt_types": 4, "segment_types": 4},
    "DeepseekV2": LATENT,
    "DeepseekV3": LATENT,
    "DeepseekV32": LATENT,
    "DiffusionGemmaText": GEMMA4,
    "Dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "FalconH1": {"mamba_d_ssm": 64},
    "Gemma3nText": {
        "intermediate_size": 64,
        "num_kv_shared_layers": 2,
        "laurel_rank": 8,
        "activation_sparsity_pattern": [0.5, 0.5, 0.0, 0.0],
    },
    "Gemma4Text": GEMMA4,
    "Gemma4UnifiedText": GEMMA4,
    "Glm4MoeLite": LATENT,
    "GlmMoeDsa": LATENT,
    "GPTNeo": {"attention_types": [[["global", "local"], 2]]},
    "GraniteMoeHybrid": {"layer_types": LINEAR_AND_FULL},
    "HYV4": LATENT,
    "Inkling2Text": INKLING,
    "Inkling2LoopText": INKLING
    | {"loop_layer_index_start": 2, "loop_layer_index_end": 4, "loop_gate_rank": 8},
    "InklingText": {"d_rel": 4, "rel_extent": 16},
    "Jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "expert_layer_period": 1,
        "expert_layer_offset": 0,
    },
    "KimiLinear": LATENT,
    "Lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 16},
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"] * 2},
    "LongcatFlash": LATENT | {"zero_expert_num": 2},
    "Mamba2": {"num_heads": 8},
    "MiniCPM3": LATENT | {"dim_model_base": 16},
    "Mistral4": LATENT,
    "MllamaText": {"cross_attention_layers": [1, 3]},
    "NemotronH": {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]},
    "OPT": {"word_embed_proj_dim": 32},
    "Qwen3_5Text": QWEN3_5,
    "Qwen3_5MoeText": QWEN3_5,
    "Qwen4Text": QWEN4,
    "Qwen4ExpText": QWEN4,
    "Qwen4MoeText": QWEN4,
    "RecurrentGemma": {"lru_width": 32, "block_types": ["recurrent", "attention"]},
    "Reformer": DECODER
    | {
        "attn_layers": ["local", "lsh"] * 2,
        "attention_head_size": 8,
        "feed_forward_size": 64,
        "axial_pos_embds": False,
        "hash_seed": 0,
    },
    "RemBert": {"output_embedding_size": 16},
    "RoCBert": {
        "pronunciation_embed_dim": 16,
        "pronunciation_vocab_size": 16,
        "shape_embed_dim": 16,
        "shape_vocab_size": 16,
    },
    "Rwkv": {"attention_hidden_size": 32},
    "Whisper": {
        "num_mel_bins": 8,
        "max_source_positions": 16,
        "max_target_positions": 64,
        "begin_suppress_tokens": None,
    },
    "XLM": {"causal": True},
    "Xmod": {"default_language": "en_XX"},
    "Youtu": LATENT,
    "Zaya": {"router_hidden_size": 16},
}

VISION = {}

OVERRIDES = TEXT | VISION
