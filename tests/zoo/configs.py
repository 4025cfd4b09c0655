"""Shrinks any transformers config by the names of its fields."""

import copy
import dataclasses
import re

from transformers import CONFIG_MAPPING, PreTrainedConfig

from .overrides import OVERRIDES

VOCABULARY = 128
FIRST_WORD = 32  # Ids below this one are special tokens.


def table(sizes):
    return {field: size for fields, size in sizes.items() for field in fields.split()}


LAYERS = (
    "num_hidden_layers num_layers n_layer n_layers layers depth num_blocks encoder_layers "
    "decoder_layers num_encoder_layers num_decoder_layers"
)
WIDTH = "hidden_size d_model n_embd emb_dim embed_dim dim"
HEADS = (
    "num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads"
)
INTERMEDIATE = (
    "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size d_ff dff dim_ff "
    "d_inner mlp_dim hidden_dim intermediate_size_mlp dense_intermediate_size"
)
EXPERTS = "num_experts num_local_experts n_routed_experts moe_num_experts"
TOP_K = "num_experts_per_tok num_experts_per_token moe_topk moe_k moe_top_k top_k_experts"

TEXT_SIZES = table(
    {
        LAYERS: 4,
        WIDTH: 32,
        HEADS: 4,
        INTERMEDIATE: 64,
        "num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads": 2,
        "swa_num_attention_heads num_sliding_attention_heads": 4,
        "head_dim d_kv d_head dim_head kv_channels swa_head_dim query_pre_attn_scalar": 8,
        "vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input": VOCABULARY,
        "max_position_embeddings n_positions n_ctx max_seq_len context_length": 128,
        "sliding_window sliding_window_size attention_window_size attention_chunk_size": 8,
        "window_size local_attention keep_window_size chunk_size block_size": 8,
        "embedding_size input_embedding_size hidden_size_per_layer_input": 16,
        "rotary_dim": 4,
        # Mixtures of experts.
        EXPERTS: 4,
        TOP_K: 2,
        "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size": 48,
        "shared_expert_intermediate_size shared_experts_intermediate_size share_expert_dim": 48,
        "moe_shared_expert_intermediate_size mlp_only_intermediate_size": 48,
        "n_group topk_group num_expert_group decoder_sparse_step": 1,
        "first_k_dense_replace num_dense_layers num_dense_blocks moe_layer_start_index": 0,
        # Latent and sparse attention.
        "kv_lora_rank q_lora_rank o_lora_rank index_head_dim indexer_head_dim": 16,
        "qk_rope_head_dim qk_nope_head_dim v_head_dim index_topk indexer_budget": 8,
        "index_n_heads index_num_heads indexer_n_heads": 4,
        "hc_mult hc_count o_groups": 2,
        "hc_lowrank": 8,
        "hc_sinkhorn_iters": 4,
        # State spaces and linear attention.
        "state_size ssm_state_size mamba_d_state mamba_chunk_size": 8,
        "mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim": 8,
        "time_step_rank mamba_dt_rank linear_num_heads linear_num_value_heads": 4,
        "linear_head_dim linear_key_head_dim linear_value_head_dim": 8,
        "linear_num_key_heads n_groups": 2,
        # Where a model meets its images.
        "image_size": 8,
        "patch_size image_seq_length mm_tokens_per_image num_query_tokens latent_query_num": 4,
        "projection_dim projector_hidden_size text_hidden_size out_hidden_size output_dim": 32,
        "adapter_out_dim": 32,
    }
)

# A vision or audio tower, or an adapter between such a tower and the text tower.
SIDE_SIZES = TEXT_SIZES | table(
    {
        LAYERS: 2,
        WIDTH: 16,
        HEADS: 2,
        INTERMEDIATE: 32,
        "encoder_hidden_size output_channels num_position_embeddings": 16,
        "pos_emb_height pos_emb_width posemb_grid_size num_patches": 4,
        "num_mel_bins": 8,
        "depth resampler_depth resampler_n_heads resampler_heads num_global_layers": 2,
        "resampler_n_latents resampler_num_latents num_image_tokens": 4,
        "resampler_head_dim resampler_dim_head": 8,
        "patch_embed_hidden_size": 48,
        "window_size": 2,
        "downsample_hidden_size": 8,
        "max_image_size max_img_size max_num_patches seq_len": 32,
    }
)
MAIN_TOWER = re.compile("text|vlm|dit|global|attn|ffn|^decoder$")

# These are set even where the default is None. Other sizes are then off, or derived.
REQUIRED = {"num_key_value_heads", "vocab_size", *EXPERTS.split(), *TOP_K.split()}

RANDOMNESS = re.compile("dropout|pdrop|layerdrop|drop_path|jitter|mask_(time|feature)_prob")
INITIAL_SCALE = {"initializer_range", "init_std", "embed_init_std", "embedding_initializer_range"}
SPECIAL = re.compile(r"(.*)_token_(id|index)$")
SPECIAL_IDS = {
    name: index
    for index, name in enumerate(
        [
            *("pad", "bos", "eos", "decoder_start", "image", "video", "audio"),
            *("vision_start", "vision_end", "image_start", "image_end", "video_start"),
            *("video_end", "audio_start", "audio_end", "boi", "eoi", "boa", "eoa", "other"),
        ]
    )
}


def shrink(config_class, sizes=TEXT_SIZES, given=None, own=None):
    """Returns a tiny config of `config_class`.

    `given` holds the defaults of a parent config for this sub-config, and `own` holds values that
    win over everything else. The sizes go through the constructor, which derives the other fields.
    """
    own = OVERRIDES.get(config_class.__name__.removesuffix("Config"), {}) | (own or {})
    given = copy.deepcopy(given or {})
    default = config_class(**copy.deepcopy(given))
    values = {
        field.name: vars(default).get(config_class.attribute_map.get(field.name, field.name))
        for field in dataclasses.fields(config_class)
    }
    depth = next((values[field] for field in LAYERS.split() if values.get(field)), None)

    small = {
        field: value
        for field, value in given.items()
        if field in values and not isinstance(value, list)
    }
    for field, value in values.items():
        spec = getattr(config_class, "sub_configs_defaults", {}).get(field)
        if isinstance(value, PreTrainedConfig) or (spec and field in own):
            small[field] = shrink_part(field, spec, value, own.pop(field, {}))
        elif field in sizes and (field in REQUIRED if value is None else is_size(value)):
            small[field] = sizes[field]
        elif RANDOMNESS.search(field) and type(value) in (int, float):
            small[field] = type(value)(0)
        elif field in INITIAL_SCALE:
            small[field] = 0.1
        elif (special := SPECIAL.match(field)) and (value is not None or special[1] == "image"):
            small[field] = SPECIAL_IDS.get(special[1], SPECIAL_IDS["other"])
        elif field == "rope_parameters" and value:
            small[field] = shrink_rope(value)
        elif field == "mlp_only_layers":
            small[field] = []
        elif isinstance(value, list | tuple) and len(value) == depth and field.endswith("types"):
            small[field] = shrink_pattern(value, sizes["num_layers"])
    return config_class(**small | copy.deepcopy(own))


def is_size(value):
    """Zero and negative values turn a feature off, and lists hold a size for each stage."""
    return type(value) is int and value > 0


def shrink_part(field, spec, default, own):
    """Shrinks a sub-config. If it is optional, only the parent's `spec` knows its class."""
    config_class = CONFIG_MAPPING[spec.model_type] if default is None else type(default)
    sizes = TEXT_SIZES if MAIN_TOWER.search(field) else SIDE_SIZES
    return shrink(config_class, sizes, spec and spec.init_kwargs, own)


def shrink_pattern(kinds, depth):
    """Alternates the kinds of layer, and puts experts in every layer that may have them."""
    distinct = list(dict.fromkeys(kinds))
    if "sparse" in distinct:
        return ["sparse"] * depth
    distinct.sort(key=lambda kind: kind == "full_attention")
    return [distinct[layer % len(distinct)] for layer in range(depth)]


def shrink_rope(rope):
    """Rotates at least half of a head, because a smaller share of a tiny head is empty or odd."""
    small = {k: shrink_rope(v) if isinstance(v, dict) else v for k, v in rope.items()}
    if small.get("partial_rotary_factor", 1) < 1:
        small["partial_rotary_factor"] = 0.5
    return small
