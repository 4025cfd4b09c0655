"""Tiny models of real classes, and `from_pretrained` as the oracle for `weights=`."""

import pytest
import torch

import metaopt

MLP = "base_model.model.model.layers.*.mlp"
MLP_PLAN = {f"{MLP}.[gu]*_proj": "colwise", f"{MLP}.down_proj": "rowwise"}
STRATEGIES = {
    "stage0": {},
    "stage3": {"sharding": True, "sharding_configs": {"stage": 3}},
    "tensor": {"tensor_parallel": True},
    "tensor_mlp": {"tensor_parallel": True, "tensor_parallel_configs": {"plan": MLP_PLAN}},
}
STRATEGIES["masters"] = STRATEGIES["stage3"] | {
    "amp": True,
    "amp_configs": {"dtype": "bfloat16", "mode": "master"},
}
TEXT = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = TEXT | {"intermediate_size": 20, "num_key_value_heads": 2}
IDS = torch.arange(3, 15).view(2, 6)

MODELS = {  # The class, its config, and inputs.
    "llama": ("LlamaForCausalLM", DECODER, {"input_ids": IDS}),
    "tied_llama": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}, {"input_ids": IDS}),
    # With more than ten experts, the order of their keys is not that of the alphabet.
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 11}, {"input_ids": IDS}),
    "gpt2": (
        "GPT2LMHeadModel",
        TEXT | {"n_positions": 8, "bos_token_id": 0, "eos_token_id": 0},
        {"input_ids": IDS},
    ),
    "bert": ("BertForMaskedLM", TEXT | {"intermediate_size": 20}, {"input_ids": IDS}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 40, "d_model": 16, "d_kv": 4, "d_ff": 20, "num_layers": 2, "num_heads": 4},
        {"input_ids": IDS, "decoder_input_ids": IDS},
    ),
    "vit": (
        "ViTForImageClassification",
        TEXT | {"intermediate_size": 20, "image_size": 8, "patch_size": 4},
        {"pixel_values": torch.linspace(-1, 1, 192).view(1, 3, 8, 8)},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {"vocab_size": 40, "d_model": 12, "num_mel_bins": 4, "max_source_positions": 5}
        | {"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 20, "decoder_ffn_dim": 20}
        | dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1)
        | {"decoder_start_token_id": 2, "max_target_positions": 8, "begin_suppress_tokens": [3]},
        {"input_features": torch.linspace(-1, 1, 40).view(1, 4, 10), "decoder_input_ids": IDS[:1]},
    ),
}


def class_named(name):
    import transformers

    return getattr(transformers, name)


def random_model(name, **changes):
    """No tensor has the values that its initialiser gives, so one that is not loaded shows."""
    kind, settings, _ = MODELS[name]
    torch.manual_seed(0)
    model = class_named(kind)(class_named(kind).config_class(**settings | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def save(cluster, name, folder, max_shard_size="1GB", **changes):
    """Collective. Returns the model's class."""
    if cluster.is_main:
        random_model(name, **changes).save_pretrained(folder, max_shard_size=max_shard_size)
    cluster.barrier()
    return class_named(MODELS[name][0])


def blank(kind, folder, device="meta", **changes):
    config = kind.config_class.from_pretrained(folder, **changes)
    with torch.device(device):
        return kind(config)


def adapted(model, **settings):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=4, **settings))


def with_matrices_of(model, base, settings):
    """Collective. PEFT's own start on `base`, had it drawn the model's random numbers."""
    state, expected = metaopt.full_state_dict(model), adapted(base, **settings)
    for name, parameter in expected.named_parameters():
        if ".lora_" in name and "magnitude" not in name and parameter.any():
            assert state[name].std().item() == pytest.approx(parameter.std().item(), rel=0.5)
            parameter.data.copy_(state[name])
    if settings.get("init_lora_weights") is False:  # Then the magnitudes depend on those numbers.
        for layer in expected.modules():
            if variant := vars(layer).get("lora_variant"):
                variant["default"].init(layer, "default")
    return expected


def compose(model, weights, strategy="stage3", strict=True):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    strategy = metaopt.DistributedStrategy(**STRATEGIES[strategy], strict=strict)
    return metaopt.compose(model, optimizer, strategy, weights=weights)[1]


def assert_same(model, expected, inputs=None, but=()):
    """Collective. All tensors bit for bit, those that are not saved too, and the logits."""
    found = dict(model.named_buffers()) | metaopt.full_state_dict(model)
    wanted = dict(expected.named_buffers()) | expected.state_dict()
    assert found.keys() == wanted.keys()
    for name in wanted.keys() - set(but):
        torch.testing.assert_close(found[name], wanted[name], rtol=0, atol=0, msg=name)
    assert list(dict(model.named_parameters())) == list(dict(expected.named_parameters()))
    if inputs:
        with torch.no_grad():
            logits = [each.eval()(**inputs).logits for each in (model, expected)]
        torch.testing.assert_close(*logits)
