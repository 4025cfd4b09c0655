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
HEAD = {"head_dim": 8}
SHARED_ATTENTION = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
BYTE_TOWER = {"hidden_size_global": 32}
GEMMA4 = {"global_head_dim": 16}
INKLING = {"d_rel": 4, "rel_extent": 16, "n_layers_per_attn_res_block": 2}

TEXT = {
    "AXK1": LATENT,
    "AXK2": LATENT,
    "BailingHybrid": LATENT,
    "Bamba": {"attn_layer_indices": [1, 3]},
    "BigBird": {"attention_type": "original_full"},
    "BigBirdPegasus": {"attention_type": "original_full"},
    # The model cannot make its own cache.
    "Blt": {
        "encoder_hash_byte_group_vocab": 32,
        "local_attention_window_len": 8,
        "encoder_hash_byte_group_size": [3, 4],
        "use_cache": False,
    },
    "BltLocalDecoder": BYTE_TOWER,
    "BltLocalEncoder": BYTE_TOWER,
    "CohereCompassText": {
        "layer_types": SLIDING_AND_FULL,
        "rope_parameters": dict.fromkeys(SLIDING_AND_FULL, mrope()["rope_parameters"]),
    },
    "CpmAnt": {"prompt_length": 4, "prompt_types": 4, "segment_types": 4},
    "DbrxAttention": {"rope_theta": 10000.0, "clip_qkv": 8.0},
    "DeepseekV2": LATENT,
    "DeepseekV3": LATENT,
    "DeepseekV32": LATENT,
    "DeepseekV4": {
        "num_key_value_heads": 1,
        "head_dim": 16,
        "partial_rotary_factor": 0.5,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8},
    },
    "DiffusionGemmaText": GEMMA4 | {"moe_intermediate_size": 48},
    # A smaller window would choose among the keys of repeated tokens, whose scores are tied.
    "Doge": {"keep_window_size": 128},
    "Dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "Dots1": {"n_shared_experts": 1, "layer_types": SLIDING_AND_FULL},
    "Dots3NoteText": LATENT
    | {
        "head_dim": 16,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_q_lora_rank": 16,
        "swa_kv_lora_rank": 16,
        "swa_head_dim": 16,
        "swa_qk_nope_head_dim": 8,
        "swa_v_head_dim": 8,
    },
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
    "HunYuanDenseV1": HEAD,
    "HunYuanMoEV1": HEAD,
    "HYV4": LATENT,
    "Inkling2LoopText": INKLING
    | {"loop_layer_index_start": 2, "loop_layer_index_end": 4, "loop_gate_rank": 8},
    "Inkling2Text": INKLING,
    "InklingText": {"d_rel": 4, "rel_extent": 16},
    "Jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "expert_layer_period": 1,
        "expert_layer_offset": 0,
    },
    "KimiLinear": LATENT,
    "Kolibri1_1": {
        "head_dim": 16,
        "index_num_heads": 2,
        "index_pool_size": 16,
        "index_compression": 2,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
    },
    "Laguna": {"layer_types": SLIDING_AND_FULL},
    "Lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 16},
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"] * 2},
    "LongcatFlash": LATENT | {"zero_expert_num": 2},
    "Mamba2": {"num_heads": 8},
    "Mellum": {"layer_types": SLIDING_AND_FULL},
    "MiniCPM3": LATENT | {"dim_model_base": 16},
    "Ministral": HEAD,
    "Mistral4": LATENT,
    "MllamaText": {"cross_attention_layers": [1, 3]},
    "MusicgenDecoder": {"num_codebooks": 2},
    "MusicgenMelodyDecoder": {"num_codebooks": 2},
    "NemotronH": {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]},
    "OPT": {"word_embed_proj_dim": 32},
    "Phi4MultimodalAudio": {
        "ext_pw_out_channel": 16,
        "depthwise_separable_out_channel": 16,
        "nemo_conv_channels": 16,
        "input_size": 16,
        "bias_max_distance": 16,
    },
    "Qwen3_5MoeText": QWEN3_5,
    "Qwen3_5Text": QWEN3_5,
    "Qwen4ExpText": QWEN4,
    "Qwen4MoeText": QWEN4,
    "Qwen4Text": QWEN4,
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
    # The cache is updated in place, which breaks the backward pass.
    "xLSTM": {"use_cache": False},
    "Xmod": {"default_language": "en_XX"},
    "Youtu": LATENT,
    "Zamba": SHARED_ATTENTION,
    "Zamba2": SHARED_ATTENTION,
    "Zaya": {"router_hidden_size": 16, "num_experts_per_tok": 1},
}

LARGE = {"vision_config": {"image_size": 16}}
TILED = {"image_grid_pinpoints": [[8, 16], [16, 8]]}
DEEPSTACK = {"deepstack_visual_indexes": [0, 1]}
WINDOWED = {"fullatt_block_indexes": [1], "window_size": 16}
SAM = {"image_size": 32, "global_attn_indexes": [1]}
MINICPM = {"insert_layer_id": 0, "vision_config": {"image_size": 16}}
MOLMO_ADAPTER = {"vision_feature_layer": [1, 0]}
MOLMO_VISION = {"image_size": [8, 8], "num_position_embeddings": 4}
# Image tokenizers have 8 codes, with ids among the special tokens. Their norms have 32 groups.
TOKENIZER = {
    "base_channels": 32,
    "channel_multiplier": [1, 1],
    "num_res_blocks": 1,
    "latent_channels": 8,
    "embed_dim": 8,
}
CHAMELEON_CODES = {f"IMGIMG{letter}Z": 20 + code for code, letter in enumerate("ABCDEFGH")}
EMU3_CODES = {f"<|visual token {code:06}|>": 20 + code for code in range(8)}
IMAGE = 4  # The id of the image placeholder, as in `configs.SPECIAL_IDS`.
OMNI = {"vision_start_token_id": 7, "vision_end_token_id": 8}
ROBOT = {"max_action_dim": 8}
SPARSE = {"mlp_layer_types": ["sparse"] * 4}


VISION = {
    "Apertus1p5": {"image_token_offset": 20, "audio_token_offset": 28},
    "Apertus1p5VisionTokenizer": TOKENIZER | {"codebook_size": 8, "base_channels": 64},
    "Aria": {"projector_patch_to_query_dict": {4: 4}},
    "AyaVision": LARGE,
    "Chameleon": {"vocabulary_map": CHAMELEON_CODES | {"<image>": IMAGE}},
    # With smaller weights, every image gets the same codes.
    "ChameleonVQVAE": TOKENIZER | {"num_embeddings": 8, "resolution": 4, "initializer_range": 0.5},
    "Cohere2Vision": LARGE | {"alignment_intermediate_size": 64},
    "CohereCompassVision": DEEPSTACK,
    "Cosmos3EdgeText": mrope(),
    "DeepseekOcr2SamVision": SAM | {"downsample_channels": [16, 16]},
    "DeepseekOcr2Text": SPARSE | {"max_position_embeddings": 512},
    "DiffusionGemma": {"canvas_length": 8},
    "Dots3NoteAudio": {"adapter_input_size": 16, "feature_size": 8},
    "Dots3NoteVision": {"adapter_in_dim": 16, "mlp_layer_types": ["dense", "sparse"]},
    "Emu3": {"vocabulary_map": EMU3_CODES | {"<image>": IMAGE, "<|extra_200|>": 28}},
    "Emu3VQVAE": TOKENIZER | {"codebook_size": 8, "hidden_size": 32, "attn_resolutions": []},
    "Ernie4_5_VLMoeText": mrope((1, 1, 2)) | {"moe_intermediate_size": [48, 16]},
    "Evolla": {
        "aligner_num_add_layers": 2,
        "resampler_depth": 2,
        "resampler_dim_head": 8,
        "resampler_heads": 2,
        "resampler_num_latents": 4,
    },
    "Exaone4_5_Vision": WINDOWED,
    "Florence2Vision": {
        "depths": [1, 1],
        "patch_size": [7, 3],
        "patch_stride": [4, 2],
        "patch_padding": [3, 1],
        "patch_prenorm": [False, True],
        "embed_dim": [8, 16],
        "num_heads": [2, 2],
        "num_groups": [2, 2],
    },
    "Gemma3": LARGE,
    "Gemma4": {
        "vision_config": {},
        "text_config": {"enable_moe_block": True, "moe_intermediate_size": 48},
    },
    "Gemma4Unified": {"vision_config": {}},
    "Gemma4UnifiedVision": {
        "pooling_kernel_size": 2,
        "mm_embed_dim": 16,
        "mm_posemb_size": 8,
        "output_proj_dims": 16,
    },
    "Gemma4Vision": {"pooling_kernel_size": 2, "position_embedding_size": 8},
    "Glm4vMoeText": {"head_dim": 16, **mrope(partial_rotary_factor=0.5)},
    "Glm4vText": mrope(),
    "Glm5NextText": LATENT | {"index_kpool": 2},
    "Glm5NextVision": {"projection_intermediate_size": 32},
    "GlmOcrText": mrope(),
    "GotOcr2Vision": SAM,
    # The config gives the Q-Former one head for every 64 features of the vision tower.
    "Granite4Vision": TILED
    | {
        "vision_config": {"hidden_size": 64},
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0], [-2, 1]],
        "spatial_target_layers": [0, 1, 2, 3],
    },
    "GraniteDoclingVision": DEEPSTACK | {"image_size": 16, "scale_factor": 2},
    "HunYuanVLText": HEAD | mrope((1, 1, 1, 1)),
    "HYV4VLText": LATENT | mrope(),
    "Idefics3": LARGE,
    "Inkling2Vision": {"projection_hidden_dim": 32},
    "InklingAudio": {"n_mel_bins": 8, "mel_vocab_size": 8},
    "InstructBlipVideo": {"video_token_index": 5},
    "InternVLVision": {"image_size": [16, 16], "patch_size": [4, 4]},
    "JanusVQVAE": TOKENIZER | {"num_embeddings": 8, "image_token_embed_dim": 32},
    "Kimi_K25": {"projection_hidden_size": 16},
    "Llama4Vision": {
        "image_size": 16,
        "intermediate_size": 64,
        "vision_output_dim": 32,
        "projector_input_dim": 32,
        "projector_output_dim": 32,
    },
    "LlavaNext": TILED,
    "LlavaNextVideo": TILED,
    "LlavaOnevision": TILED,
    "MiniCPMOcr": MINICPM,
    "MiniCPMV4_6": MINICPM,
    "MiniCPMV4_7": MINICPM,
    "MistralLarge4Text": LATENT,
    "MllamaVision": {
        "max_num_tiles": 2,
        "supported_aspect_ratios": [[1, 1], [1, 2], [2, 1]],
        "intermediate_layers_indices": [0],
        "vision_output_dim": 32,
    },
    "Molmo2": {"image_patch_id": IMAGE},
    "Molmo2Adapter": MOLMO_ADAPTER,
    "Molmo2Vision": MOLMO_VISION,
    "Molmo3": {
        "image_patch_id": IMAGE,
        "image_low_res_id": 20,
        "point_patch_id": 21,
        "point_subpatch_id": 22,
        "point_loc_id": 23,
        "seg_mask_id": 24,
        "center_patch_id": 25,
        "point_query_dims": [16, 16, 8],
        "subpatch_hidden_size": 32,
        "patch_position_embedding_size": 16,
    },
    "Molmo3Adapter": MOLMO_ADAPTER | {"num_pooling_positions": 4},
    "Molmo3Vision": MOLMO_VISION,
    "MuseGlimmer": {"out_hidden_size": 64},
    "MuseSpark": {"out_hidden_size": 64},
    "MuseSparkAudio": {"patch_sizes": [4, 2], "hidden_sizes": [8, 16], "depths": [1, 1]},
    "MuseSparkText": {"moe_hidden_size": 16},
    "NemotronH_Omni_Reasoning_V3_": {"vision_hidden_size": 16},
    "Ovis2_5": {"image_start_token_id": 7, "image_end_token_id": 8},
    "Ovis2_5Vision": {"window_size": 16, "layer_types": ["window_attention", "full_attention"]},
    "PaddleOCRText": mrope(),
    "PI0": ROBOT | {"max_state_dim": 8},
    "PI05": ROBOT,
    "Pix2StructVision": {"hidden_size": 32},
    "PPFormulaNetVision": SAM
    | {
        "decoder_hidden_size": 32,
        "post_conv_in_channels": 16,
        "post_conv_mid_channels": 16,
        "post_conv_out_channels": 16,
    },
    "QianfanOCRVision": {"image_size": [16, 16], "patch_size": [4, 4]},
    "Qwen2_5_VLText": mrope(),
    "Qwen2_5_VLVision": WINDOWED,
    "Qwen2_5OmniText": mrope(),
    "Qwen2_5OmniThinker": OMNI,
    "Qwen2_5OmniVisionEncoder": WINDOWED,
    "Qwen2VLText": mrope(),
    "Qwen2VLVision": {"hidden_size": 32},
    "Qwen3OmniMoeText": mrope(),
    "Qwen3OmniMoeThinker": OMNI,
    "Qwen3OmniMoeVisionEncoder": DEEPSTACK,
    "Qwen3VLMoeText": mrope(),
    "Qwen3VLMoeVision": DEEPSTACK,
    "Qwen3VLText": mrope(),
    "Qwen3VLVision": DEEPSTACK,
    "SamVision": SAM,
    "SmolVLM": LARGE,
    "Step3p7Text": {"sliding_window": 8, "layer_types": SLIDING_AND_FULL},
    "T5Gemma2Encoder": LARGE,
    "Udop": {"decoder_start_token_id": 0},
    "UnlimitedOcrSamVision": SAM | {"downsample_channels": [16, 16]},
    "VipLlava": {"vision_feature_layers": [-2, -1]},
    "VisionEncoderDecoder": {
        "pad_token_id": 0,
        "decoder_start_token_id": 1,
        "decoder": DECODER | {"add_cross_attention": True},
    },
    "WavTokenizerEncoder": {
        "codebook_dim": 16,
        "codebook_size": 4,
        "num_filters": 2,
        "upsampling_ratios": [2, 2],
    },
}

OVERRIDES = TEXT | VISION
