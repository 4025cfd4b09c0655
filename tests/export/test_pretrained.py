"""Exports of real model classes, against one process's training and its own `save_pretrained`."""

import warnings

import pytest
import safetensors.torch
import torch

import metaopt
from tests.integrations.plain import MASTER, assert_close, assert_equal, strategy

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

ROWS = 6
SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.3}
TOKENS = torch.randint(1, 17, (ROWS, 5), generator=torch.Generator().manual_seed(0))
TEXT = {"input_ids": TOKENS, "labels": TOKENS}


def llama(_=None):
    config = transformers.LlamaConfig(vocab_size=17, tie_word_embeddings=True, **SIZES)
    model = transformers.LlamaForCausalLM(config)
    model.generation_config.max_new_tokens = 3
    return model, TEXT


def mixtral(_):
    config = transformers.MixtralConfig(
        vocab_size=17, num_key_value_heads=2, num_local_experts=3, **SIZES
    )
    return transformers.MixtralForCausalLM(config), TEXT


def t5(_):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=17, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config), TEXT


def bert(folder):
    config = transformers.BertConfig(
        vocab_size=17, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **SIZES
    )
    body = transformers.BertForMaskedLM(config)
    metaopt.save_pretrained(body, folder / "body")
    model = transformers.BertForSequenceClassification.from_pretrained(
        folder / "body", num_labels=3
    )
    return model, {"input_ids": TOKENS, "labels": TOKENS[:, 0] % 3}


def vit(_):
    config = transformers.ViTConfig(image_size=4, patch_size=2, **SIZES)
    inputs = {"pixel_values": torch.randn(ROWS, 3, 4, 4), "labels": TOKENS[:, 0] % 2}
    return transformers.ViTForImageClassification(config), inputs


def whisper(_):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 12}
    config = transformers.WhisperConfig(
        vocab_size=17,
        d_model=8,
        num_mel_bins=4,
        max_source_positions=3,
        max_target_positions=8,
        begin_suppress_tokens=None,
        **{f"{side}_{key}": n for key, n in sizes.items() for side in ("encoder", "decoder")},
        **{f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")},
    )
    inputs = {"input_features": torch.randn(ROWS, 4, 6), "labels": TOKENS}
    return transformers.WhisperForConditionalGeneration(config), inputs


def lora(_, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], **options)
    return peft.get_peft_model(llama()[0], config), TEXT


def dora(_):
    return lora(_, use_dora=True, modules_to_save=["norm"])


def added_adapter(_):
    model, inputs = llama()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return model, inputs


def built(make, folder):
    torch.manual_seed(0)
    return make(folder)


def train(model, optimizer, inputs):
    for _ in range(2):
        loss = model(**inputs).loss
        getattr(optimizer, "backward", torch.Tensor.backward)(loss)
        optimizer.step()
        optimizer.zero_grad()


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)


def tensors_in(folder):
    files = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in file.items()}


def texts_in(folder):
    return {p.name: p.read_text() for p in folder.iterdir() if p.suffix != ".safetensors"}


@pytest.mark.parametrize(
    ("make", "size", "stage"),
    [
        (llama, 3, 3),
        (mixtral, 2, 3),
        (t5, 3, 3),
        (bert, 2, 2),
        (vit, 2, 3),
        (whisper, 2, 3),
        (lora, 3, 3),
        (dora, 2, 1),
        (added_adapter, 2, 3),
    ],
)
def test_the_export_is_that_of_one_process(on_ranks, tmp_path, make, size, stage):
    on_ranks(size, train_and_export, folder=tmp_path, make=make, stage=stage)


def train_and_export(cluster, folder, make, stage):
    model, inputs = built(make, folder)
    _, optimizer = metaopt.compose(model, sgd(model), strategy(stage))
    train(
        model, optimizer, {k: v.chunk(cluster.world_size)[cluster.rank] for k, v in inputs.items()}
    )
    metaopt.save_pretrained(model, folder / "ours", max_shard_size=2000)
    reference, _ = built(make, folder)
    if not cluster.is_main:
        return

    untrained = reference(**inputs).logits
    train(reference, sgd(reference), inputs)
    if hasattr(reference, "peft_config"):
        reference.save_pretrained(folder / "theirs")
        loaded = peft.PeftModel.from_pretrained(built(llama, folder)[0], folder / "ours")
    else:
        reference.save_pretrained(folder / "theirs", max_shard_size=2000)
        loaded = type(reference).from_pretrained(folder / "ours")
    assert_close(tensors_in(folder / "ours"), tensors_in(folder / "theirs"))
    texts = [texts_in(folder / name) for name in ("ours", "theirs")]
    for each in texts:
        if make is mixtral:  # transformers sizes an expert by the tensor that it is a view of.
            del each["model.safetensors.index.json"]
        if "adapter_config.json" in each:  # It holds sets, in any order.
            each["adapter_config.json"] = sorted(
                each["adapter_config.json"].replace(",", "").split()
            )
    assert texts[0] == texts[1]
    assert_close(loaded(**inputs).logits, reference(**inputs).logits)
    assert (untrained - reference(**inputs).logits).abs().max() > 1e-3


def four_bits():
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)


def eight_bits():
    return transformers.BitsAndBytesConfig(load_in_8bit=True)


def torchao_int8():
    from torchao.quantization import Int8WeightOnlyConfig

    return transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))


@pytest.mark.parametrize(("size", "config"), [(3, four_bits), (2, eight_bits), (3, torchao_int8)])
def test_a_frozen_quantised_model_is_written_as_it_writes_itself(on_ranks, tmp_path, size, config):
    on_ranks(size, export_quantised, folder=tmp_path, config=config)


def export_quantised(cluster, folder, config):
    warnings.filterwarnings("ignore", module="bitsandbytes")
    torch.manual_seed(0)
    sizes = SIZES | {"hidden_size": 64, "intermediate_size": 64, "tie_word_embeddings": True}
    kind = transformers.LlamaForCausalLM
    metaopt.save_pretrained(kind(transformers.LlamaConfig(vocab_size=17, **sizes)), folder / "full")
    model = kind.from_pretrained(folder / "full", quantization_config=config(), device_map="cpu")
    model.save_pretrained(folder / "theirs", max_shard_size=20_000)
    metaopt.compose(model, None, strategy(3))
    with torch.no_grad():
        logits = model(TOKENS).logits
    metaopt.save_pretrained(model, folder / "ours", max_shard_size=20_000)
    assert_equal(tensors_in(folder / "ours"), tensors_in(folder / "theirs"))
    assert texts_in(folder / "ours") == texts_in(folder / "theirs")
    with torch.no_grad():
        loaded = kind.from_pretrained(folder / "ours", device_map="cpu")
        for module in loaded.modules():  # As at stage 3, since that kernel rounds to bfloat16.
            module.support_avx512bf16_for_cpu = False
        assert_close(loaded(TOKENS).logits, logits)
    if config is torchao_int8:
        with pytest.raises(metaopt.CheckpointError, match="full_state_dict"):
            metaopt.save_pretrained(model.model.layers, folder / "plain")
        state = metaopt.full_state_dict(model, main_only=True)
        assert bool(state) == cluster.is_main
        for name, tensor in state.items():
            assert_equal(tensor.dequantize(), loaded.state_dict()[name].dequantize())


@pytest.mark.ranks(2)
def test_a_compiled_model_with_masters_loads_in_full_precision(cluster, tmp_path):
    model, expected = (built(mixtral, None)[0] for _ in range(2))
    model.model.layers[0] = torch.compile(model.model.layers[0])
    metaopt.compose(model, sgd(model), strategy(2, **MASTER))
    metaopt.save_pretrained(torch.compile(model), tmp_path)
    assert model.dtype is torch.bfloat16
    assert_equal(type(expected).from_pretrained(tmp_path).state_dict(), expected.state_dict())


@pytest.mark.ranks(2)
def test_adapters_leave_the_model_and_the_card_in_their_folder(cluster, tmp_path):
    base, model = built(llama, None)[0], built(lora, None)[0]
    model.add_adapter("second", peft.LoraConfig(r=3, target_modules=["k_proj"]))
    metaopt.save_pretrained(base, tmp_path)
    if cluster.is_main:
        (tmp_path / "README.md").write_text("Trained on a Tuesday.")
    metaopt.save_pretrained(model, tmp_path)
    assert (tmp_path / "model.safetensors").exists()
    assert "Tuesday" in (tmp_path / "README.md").read_text()
    second = safetensors.torch.load_file(tmp_path / "second/adapter_model.safetensors")
    assert_equal(second, peft.get_peft_model_state_dict(model, adapter_name="second"))
    metaopt.save_pretrained(model, tmp_path)  # It replaces the files in both of its folders.
    again = safetensors.torch.load_file(tmp_path / "second/adapter_model.safetensors")
    assert_equal(again, second)
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))
