"""`weights=` loads what `from_pretrained` would, or says why it can't."""

import json
import shutil
from unittest import mock

import pytest
import safetensors.torch
import torch

import metaopt
from tests.export.test_modules import network
from tests.loading.models import (
    IDS,
    MODELS,
    adapted,
    assert_same,
    blank,
    class_named,
    compose,
    random_model,
    save,
)


def write(cluster, action):
    if cluster.is_main:
        action()
    cluster.barrier()


def untied(seed=0):
    return {name: tensor.clone() for name, tensor in network(seed).state_dict().items()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("limit", [300, 10**6])
@pytest.mark.parametrize("name", ["model_old", "a_backup", "model-00001-of-00009"])
def test_a_backup_beside_the_export_is_not_loaded(cluster, tmp_path, limit, name):
    metaopt.save_pretrained(network(1), tmp_path, limit)
    write(cluster, lambda: safetensors.torch.save_file(untied(2), tmp_path / f"{name}.safetensors"))
    compose(model := network(), tmp_path)
    assert_same(model, network(1))


@pytest.mark.ranks(2)
def test_other_files_count_where_they_complete_each_other(cluster, tmp_path):
    def put(name, keys, seed=1):
        tensors = {key: value for key, value in untied(seed).items() if key[0] in keys}
        write(
            cluster, lambda: safetensors.torch.save_file(tensors, tmp_path / f"{name}.safetensors")
        )

    put("body", "01f")
    put("head", "23")
    compose(model := network(), tmp_path)
    assert_same(model, network(1))
    put("old_body", "01f", seed=2)
    with pytest.raises(metaopt.CheckpointError, match=r"Both .*body.* and .*old_body"):
        compose(network(), tmp_path)
    put("model", "01f")
    compose(model := network(), tmp_path)
    assert_same(model, network(1))


@pytest.mark.ranks(2)
def test_the_file_that_the_config_names_is_loaded(cluster, tmp_path):
    kind = save(cluster, "llama", tmp_path)

    def name_another():
        tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
        doubled = {name: 2 * tensor for name, tensor in tensors.items()}
        safetensors.torch.save_file(doubled, tmp_path / "tuned.safetensors", {"format": "pt"})
        edit(tmp_path / "config.json", transformers_weights="tuned.safetensors")

    write(cluster, name_another)
    compose(model := blank(kind, tmp_path), tmp_path)
    assert_same(model, kind.from_pretrained(tmp_path))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def save_adapter(kind, base, folder, **settings):
    trained = adapted(kind.from_pretrained(base), **settings)
    for parameter in (p for p in trained.parameters() if p.requires_grad):
        torch.nn.init.normal_(parameter, std=0.3)
    trained.save_pretrained(folder)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("is_wrapped", [True, False])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"lora_alpha": 3}),
        ("llama", {"use_dora": True, "use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("gpt2", {"fan_in_fan_out": True, "bias": "lora_only"}),
    ],
    ids=["lora", "dora", "conv1d"],
)
def test_an_adapter_beside_its_base_is_applied(cluster, tmp_path, name, settings, is_wrapped):
    import peft

    kind, both = save(cluster, name, tmp_path / "base"), tmp_path / "both"
    write(
        cluster,
        lambda: save_adapter(
            kind, tmp_path / "base", shutil.copytree(tmp_path / "base", both), **settings
        ),
    )
    model = adapted(blank(kind, both), **settings) if is_wrapped else blank(kind, both)
    assert not compose(model, both).plan.initialised
    base = kind.from_pretrained(tmp_path / "base")
    with torch.no_grad():
        alone, expected = base(IDS).logits, peft.PeftModel.from_pretrained(base, both)(IDS).logits
        assert (alone - expected).abs().max() > 0.01
        torch.testing.assert_close(model.eval()(IDS).logits, expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("lora_alpha", 64),
        ("use_rslora", True),
        ("alpha_pattern", {"q_proj": 2}),
        ("init_lora_weights", "pissa"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(cluster, tmp_path, setting, value):
    kind, folder = save(cluster, "llama", tmp_path / "base"), tmp_path / "adapter"
    write(cluster, lambda: save_adapter(kind, tmp_path / "base", folder))
    write(cluster, lambda: edit(folder / "adapter_config.json", **{setting: value}))
    with pytest.raises(metaopt.CheckpointError, match=f"{setting}="):
        compose(adapted(blank(kind, tmp_path / "base")), folder)


@pytest.mark.ranks(2)
def test_the_base_is_that_of_the_adapters_revision(cluster, tmp_path):
    """The hub's cache holds two revisions, and the hub is offline."""
    import huggingface_hub.constants
    import peft

    repository, folder = tmp_path / "cache/models--made--up", tmp_path / "adapter"
    main, older = (repository / "snapshots" / (digit * 40) for digit in "12")
    kind = save(cluster, "llama", older)
    save(cluster, "llama", main, initializer_range=0.5)

    def fill_in():
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(main.name)
        (repository / "refs/v1").write_text(older.name)
        save_adapter(kind, older, folder)
        edit(folder / "adapter_config.json", base_model_name_or_path="made/up", revision="v1")

    write(cluster, fill_in)
    settings = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": True}
    with mock.patch.multiple(huggingface_hub.constants, **settings):
        compose(model := adapted(blank(kind, older)), folder)
    expected = peft.PeftModel.from_pretrained(kind.from_pretrained(older), folder)
    assert_same(model, expected, MODELS["llama"][2])


@pytest.mark.ranks(2)
def test_tensors_with_no_place_are_an_error_for_a_plain_module(cluster, tmp_path):
    metaopt.save_pretrained(network(), tmp_path)
    (model := network()).pop(3)
    with pytest.raises(metaopt.CheckpointError, match=r"2 tensors .* no place: \['3.bias'"):
        compose(model, tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("change", ["fewer layers", "another head"])
def test_a_transformers_model_has_them_in_its_plan(cluster, tmp_path, change):
    kind = save(cluster, "llama", tmp_path)
    kind = class_named("LlamaModel") if change == "another head" else kind
    changes = {"num_hidden_layers": 1} if change == "fewer layers" else {}
    _, report = kind.from_pretrained(tmp_path, output_loading_info=True, **changes)

    model, strategy = blank(kind, tmp_path, **changes), metaopt.DistributedStrategy()
    plan = metaopt.compose(model, torch.optim.SGD(model.parameters()), strategy, weights=tmp_path)[
        1
    ].plan
    assert set(plan.unused) == set(report["unexpected_keys"]) != set()
    assert "unused" in str(plan)
    with pytest.raises(metaopt.CheckpointError, match=r"no place.*strict"):
        compose(blank(kind, tmp_path, **changes), tmp_path)


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
WRONG = {  # What to write into the folder, what to pass, and the cause.
    "empty": (lambda folder: None, "", "It is empty"),
    "other files": (lambda f: (f / "model.onnx").touch(), "", "such as ['model.onnx']"),
    "missing": (lambda folder: None, "none.safetensors", "No such file"),
    "torch.save": (lambda f: torch.save(untied(), f / "a.pt"), "a.pt", "written by torch.save"),
    "an old torch.save": (
        lambda f: torch.save(untied(), f / "a.pth", _use_new_zipfile_serialization=False),
        "a.pth",
        "written by torch.save",
    ),
    "pointer": (lambda f: (f / "model.safetensors").write_text(POINTER), "", "git lfs pull"),
    "pointer to a pickle": (lambda f: (f / "pytorch_model.bin").write_text(POINTER), "", "git lfs"),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", [*WRONG, "checkpoint", "root of checkpoints"])
def test_what_is_no_model_gets_its_cause(cluster, tmp_path, case):
    action, name, cause = WRONG.get(case, (lambda folder: None, "", "is a checkpoint"))
    write(cluster, lambda: action(tmp_path))
    if case not in WRONG:
        optimizer = compose(model := network(), None)
        metaopt.Checkpoints(tmp_path).save(model, optimizer)
        name = "checkpoint-000001" if case == "checkpoint" else ""
    for model in (network(), random_model("llama")):
        with pytest.raises(metaopt.CheckpointError) as error:
            compose(model, tmp_path / name)
        assert cause in str(error.value)
