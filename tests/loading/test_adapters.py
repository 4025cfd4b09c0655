"""`weights=` and the meta device under PEFT, against an adapter added after `from_pretrained`."""

import copy
import re

import pytest
import safetensors.torch
import torch

import metaopt
from tests.loading.models import (
    MODELS,
    adapted,
    assert_same,
    blank,
    class_named,
    compose,
    save,
    with_matrices_of,
)

ADAPTERS = {
    "dora": ("llama", {"target_modules": ["q_proj", "k_proj"], "use_dora": True}),
    "dora_conv1d": ("gpt2", {"use_dora": True, "fan_in_fan_out": True}),
    "dora_embedding": ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "dora_random": ("t5", {"use_dora": True, "init_lora_weights": False}),
    "copies": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "experts": ("mixtral", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
}


def starts_as_peft_does(cluster, folder, adapter, strategy, device):
    name, settings = ADAPTERS[adapter]
    kind = save(cluster, name, folder)
    model = adapted(blank(kind, folder, device), **settings)
    plan = compose(model, folder, strategy).plan
    assert plan.initialised == [name for name in model.state_dict() if ".lora_" in name]
    expected = with_matrices_of(model, kind.from_pretrained(folder), settings)
    assert_same(model, expected, MODELS[name][2])


@pytest.mark.parametrize(
    ("adapter", "ranks", "strategy", "device"),
    [
        *((adapter, 3, "stage3", "meta") for adapter in ADAPTERS if adapter != "dora"),
        *((adapter, 2, "stage0", "meta") for adapter in ("dora", "copies")),
        *((adapter, 2, "stage3", "cpu") for adapter in ("dora_random", "copies")),
        ("dora", 2, "tensor_mlp", "meta"),
    ],
)
def test_an_adapter_starts_as_it_would_on_the_loaded_model(
    on_ranks, tmp_path, adapter, ranks, strategy, device
):
    arguments = {"adapter": adapter, "strategy": strategy, "device": device}
    on_ranks(ranks, starts_as_peft_does, folder=tmp_path, **arguments)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("has_weights", [False, True])
def test_an_adapter_follows_what_initialisers_have_made(cluster, tmp_path, has_weights):
    save(cluster, "bert", tmp_path)
    kind = class_named("BertForSequenceClassification")
    settings = {"task_type": "SEQ_CLS", "use_dora": True, "target_modules": ["query", "dense"]}
    model = adapted(blank(kind, tmp_path), **settings)
    compose(model, tmp_path if has_weights else None, strict=False)

    base, state = blank(kind, tmp_path, "cpu"), metaopt.full_state_dict(model)
    for name, value in state.items():
        name = re.sub(r"base_model.model.|.base_layer|.original_module", "", name)
        base.load_state_dict({name: value}, strict=False)
    assert base.classifier.weight.std().item() == pytest.approx(0.02, rel=0.5)
    assert_same(model, with_matrices_of(model, base, settings), MODELS["bert"][2])


@pytest.mark.ranks(3)
def test_a_saved_adapter_loads_with_its_base(cluster, tmp_path):
    import peft

    kind = save(cluster, "llama", tmp_path / "base")
    settings = {"use_dora": True, "modules_to_save": ["lm_head"]}
    trained = adapted(kind.from_pretrained(tmp_path / "base"), **settings)
    if cluster.is_main:
        for parameter in (p for p in trained.parameters() if p.requires_grad):
            torch.nn.init.normal_(parameter, std=0.3)
        trained.save_pretrained(tmp_path / "adapter")
    cluster.barrier()

    model = adapted(blank(kind, tmp_path / "base"), **settings)
    assert not compose(model, tmp_path / "adapter").plan.initialised
    base = kind.from_pretrained(tmp_path / "base")
    expected = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_same(model, expected, MODELS["llama"][2])

    with pytest.raises(metaopt.CheckpointError, match=r"differ in 4 tensors: .*magnitude"):
        compose(adapted(blank(kind, tmp_path / "base")), tmp_path / "adapter")
    with pytest.raises(metaopt.CheckpointError, match="holds a PEFT adapter"):
        compose(blank(kind, tmp_path / "base"), tmp_path / "adapter")


@pytest.mark.ranks(2)
def test_a_file_with_the_wrappers_own_keys_loads_as_it_is(cluster, tmp_path):
    kind = save(cluster, "llama", tmp_path)
    saved = adapted(kind.from_pretrained(tmp_path), init_lora_weights=False)
    file = tmp_path / "state.safetensors"
    if cluster.is_main:
        safetensors.torch.save_file(saved.state_dict(), file)
    cluster.barrier()
    saved.load_state_dict(safetensors.torch.load_file(file))
    compose(model := copy.deepcopy(saved).to("meta"), file)
    assert_same(model, saved)


@pytest.mark.ranks(2)
def test_an_adapter_that_starts_from_the_bases_weights_is_refused(cluster, tmp_path):
    import peft

    kind = save(cluster, "llama", tmp_path)
    model = adapted(blank(kind, tmp_path, "cpu"), init_lora_weights="pissa")
    with pytest.raises(metaopt.MetaoptError, match=r"lora_A.* with init_lora_weights='pissa'"):
        compose(model, tmp_path)
    model = peft.get_peft_model(blank(kind, tmp_path), peft.IA3Config())
    with pytest.raises(metaopt.MetaoptError, match=r"ia3_l.* other than LoRA"):
        compose(model, None)
