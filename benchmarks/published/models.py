"""The models of the published runs, as the values of a `config.json` for transformers."""

from typing import Any

Config = dict[str, Any]

_LLAMA = {"8B": (32, 4096, 14336), "70B": (80, 8192, 28672), "405B": (126, 16384, 53248)}
_QWEN = {"7B": (28, 3584, 18944, 4), "32B": (64, 5120, 27648, 8)}
_MPT = {
    "125m": (12, 768, 12),
    "350m": (24, 1024, 16),
    "760m": (24, 1536, 12),
    "1b": (24, 2048, 16),
    "3b": (32, 2560, 20),
    "7b": (32, 4096, 32),
    "13b": (40, 5120, 40),
    "30b": (48, 7168, 56),
    "70b": (80, 8192, 64),
}
"""With these layers and widths, GPT-2 has exactly the published number of parameters."""
_MPT_VOCABULARY, _MEGATRON_VOCABULARY = 50368, 51200

_DEEPSEEK: Config = {"model_type": "deepseek_v3", "num_hidden_layers": 61}
"""The other defaults of transformers are those of 671B too."""
_MIXTURES: dict[str, Config] = {
    "DeepSeek V3 671B": _DEEPSEEK,
    "Kimi K2": _DEEPSEEK
    | {
        "n_routed_experts": 384,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "vocab_size": 163840,
    },
    "Qwen3 MoE 30B": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "vocab_size": 151936,
    },
}


def config_of(row: dict[str, str]) -> Config:
    """GPT-2 stands for MPT and for Megatron's GPTs, whose layers have the same sizes as its own."""
    name, length = row["model"], int(row["seq_len"])
    size = next((word for word in name.split() if word[-1] in "Bbm"), "")
    if name in _MIXTURES:
        config = _MIXTURES[name]
    elif name.startswith("Llama"):
        config = _gated("llama", 128256, *_LLAMA[size], 8)
    elif name.startswith("Qwen"):
        config = _gated("qwen2", 152064, *_QWEN[size])
    elif name.startswith("MPT"):
        config = _gpt(_MPT_VOCABULARY, *_MPT[size])
    else:
        sizes = (int(row[column]) for column in ("layers", "hidden", "heads"))
        config = _gpt(int(row["vocab"] or _MEGATRON_VOCABULARY), *sizes)
    if "no flash attention" in row["notes"]:
        config = config | {"attn_implementation": "eager"}
    return config | {"max_position_embeddings": length, "use_cache": False}


def _gated(kind: str, vocabulary: int, layers: int, width: int, inner: int, keys: int) -> Config:
    return {
        "model_type": kind,
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": width // 128,
        "num_key_value_heads": keys,
    }


def _gpt(vocabulary: int, layers: int, width: int, heads: int) -> Config:
    return {
        "model_type": "gpt2",
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "activation_function": "gelu",
        **dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0),
    }
