"""`weights=` for Hugging Face models, against `from_pretrained`."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from packaging.version import Version

import metaopt
from metaopt.parameters.placement import is_sharded
from tests.loading.models import (
    MODELS,
    STRATEGIES,
    assert_same,
    blank,
    class_named,
    compose,
    random_model,
    save,
)


def loads_as_from_pretrained(cluster, folder, name, strategy, device):
    kind = save(cluster, name, folder, max_shard_size="10KB")
    model = blank(kind, folder, device)
    assert not compose(model, folder, strategy).plan.initialised
    assert_same(model, kind.from_pretrained(folder), MODELS[name][2])


@pytest.mark.parametrize(
    ("name", "ranks", "strategy", "device"),
    [
        ("bert", 3, "stage3", "meta"),
        ("t5", 2, "stage0", "meta"),
        ("gpt2", 2, "tensor", "meta"),
        ("mixtral", 3, "stage3", "cpu"),
        ("tied_llama", 2, "tensor", "cpu"),
    ],
)
def test_a_model_gets_what_from_pretrained_gives(on_ranks, tmp_path, name, ranks, strategy, device):
    arguments = {"name": name, "strategy": strategy, "device": device}
    on_ranks(ranks, loads_as_from_pretrained, folder=tmp_path, **arguments)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("strategy", ["stage0", "stage3"])
def test_a_frozen_model_gets_it_too(cluster, tmp_path, strategy):
    kind = save(cluster, "mixtral", tmp_path)
    fields = metaopt.DistributedStrategy(**STRATEGIES[strategy], strict=True)
    model, _ = metaopt.compose(blank(kind, tmp_path), None, fields, weights=tmp_path)
    assert {is_sharded(p) for p in model.parameters()} == {strategy == "stage3"}
    assert not any(p.requires_grad for p in model.parameters())
    assert_same(model, kind.from_pretrained(tmp_path), MODELS["mixtral"][2])


@pytest.mark.ranks(3)
def test_masters_start_from_the_files_full_precision(cluster, tmp_path):
    kind = save(cluster, "mixtral", tmp_path)
    compose(model := blank(kind, tmp_path), tmp_path, "masters")
    assert model.dtype is torch.bfloat16
    assert_same(model, kind.from_pretrained(tmp_path))


@pytest.mark.ranks(3)
def test_a_matrix_that_one_rank_owns_is_loaded_there(cluster, tmp_path):
    kind = save(cluster, "llama", tmp_path)
    model = blank(kind, tmp_path)
    muon = torch.optim.Muon([p for p in model.model.layers.parameters() if p.ndim == 2])
    strategy = metaopt.DistributedStrategy(**STRATEGIES["stage3"], strict=True)
    metaopt.compose(model, muon, strategy, weights=tmp_path)
    assert_same(model, kind.from_pretrained(tmp_path), MODELS["llama"][2])


def rewrite(cluster, file, change):
    """Collective."""
    if cluster.is_main:
        tensors = {key: value.clone() for key, value in safetensors.torch.load_file(file).items()}
        safetensors.torch.save_file(change(tensors), file, {"format": "pt"})
    cluster.barrier()


def without(key):
    return lambda tensors: {name: value for name, value in tensors.items() if name != key}


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("strategy", "device"), [("stage3", "meta"), ("stage0", "cpu")])
def test_a_new_head_gets_its_initialiser_and_is_named_in_the_plan(
    cluster, tmp_path, strategy, device
):
    save(cluster, "bert", tmp_path)

    def as_first_published(tensors):
        legacy = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
        for new, old in legacy.items():
            tensors = {key.replace(new, old): value for key, value in tensors.items()}
        return {key.removeprefix("bert."): value for key, value in tensors.items()}

    rewrite(cluster, tmp_path / "model.safetensors", as_first_published)
    kind, changes = class_named("BertForSequenceClassification"), {"num_labels": 50}
    model = blank(kind, tmp_path, device, initializer_range=0.5, **changes)
    plan = compose(model, tmp_path, strategy, strict=False).plan

    expected, report = kind.from_pretrained(tmp_path, output_loading_info=True, **changes)
    assert set(plan.initialised) == set(report["missing_keys"]) > {"classifier.weight"}
    assert "initialised 4 tensors bert.pooler.dense.weight," in " ".join(str(plan).split())
    assert_same(model, expected, but=["classifier.weight", "bert.pooler.dense.weight"])
    head = metaopt.full_state_dict(model)["classifier.weight"]
    assert head.std().item() == pytest.approx(0.5, rel=0.1)


@pytest.mark.ranks(2)
def test_a_head_that_the_user_added_is_new_and_the_classs_own_is_not(cluster, tmp_path):
    kind = save(cluster, "llama", tmp_path)
    model = blank(kind, tmp_path)
    model.value = torch.nn.Linear(16, 1, bias=False, device="meta")
    assert compose(model, tmp_path).plan.initialised == ["value.weight"]

    rewrite(cluster, tmp_path / "model.safetensors", without("lm_head.weight"))
    with pytest.raises(metaopt.CheckpointError, match=r"lacks 1 .*'lm_head.weight'"):
        compose(blank(kind, tmp_path), tmp_path)


@pytest.mark.ranks(2)
def test_a_base_model_loads_from_a_folder_with_a_head_and_a_stray_file(cluster, tmp_path):
    save(cluster, "llama", tmp_path)
    if cluster.is_main:
        stray = {"model.norm.weight": torch.zeros(16), "norm.weight": torch.zeros(16)}
        safetensors.torch.save_file(stray, tmp_path / "stray.safetensors")
    cluster.barrier()
    kind = class_named("LlamaModel")
    compose(model := blank(kind, tmp_path), str(tmp_path), strict=False)
    assert_same(model, kind.from_pretrained(tmp_path))


@pytest.mark.ranks(3)
def test_an_older_folder_with_a_pickle_and_settings_for_generate_in_its_config(cluster, tmp_path):
    saved = random_model("t5")
    if cluster.is_main:
        (tmp_path / "config.json").write_text(json.dumps(saved.config.to_dict() | {"num_beams": 3}))
        state = saved.state_dict()
        state["encoder.block.0.layer.1.DenseReluDense.wi.weight"] = (
            state["encoder.block.0.layer.1.DenseReluDense.wi.weight"].T.contiguous().T
        )
        torch.save(state, tmp_path / "pytorch_model.bin")
    cluster.barrier()
    compose(model := blank(type(saved), tmp_path), tmp_path)
    assert_same(model, saved)
    assert model.generation_config.num_beams == 3


@pytest.mark.ranks(2)
def test_the_generation_config_is_loaded_under_what_the_user_has_set(cluster, tmp_path):
    kind = save(cluster, "llama", tmp_path)
    if cluster.is_main:
        settings = {"do_sample": True, "top_k": 3, "eos_token_id": [2, 7]}
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    cluster.barrier()
    model, expected = blank(kind, tmp_path), kind.from_pretrained(tmp_path)
    model.generation_config.top_k = expected.generation_config.top_k = 5
    compose(model, tmp_path)
    assert model.generation_config.to_diff_dict() == expected.generation_config.to_diff_dict()
    assert model.generation_config.eos_token_id == [2, 7]


@pytest.mark.ranks(2)
def test_weights_take_the_models_dtype_but_for_modules_kept_in_float32(cluster, tmp_path):
    kind = save(cluster, "t5", tmp_path)
    compose(model := blank(kind, tmp_path).half(), tmp_path)
    assert_same(model, kind.from_pretrained(tmp_path, dtype=torch.float16))
    assert {p.dtype for p in model.parameters()} == {torch.float16, torch.float32}


@pytest.mark.ranks(3)
def test_tied_weights_that_are_stored_apart_become_two_and_both_train(cluster, tmp_path):
    """That is how flan-t5 is published."""
    kind = save(cluster, "t5", tmp_path)
    head = {"lm_head.weight": torch.linspace(-1, 1, 640).view(40, 16)}
    rewrite(cluster, tmp_path / "model.safetensors", lambda tensors: tensors | head)
    model, expected = blank(kind, tmp_path).eval(), kind.from_pretrained(tmp_path)
    with pytest.warns(metaopt.StrategyWarning, match="ties lm_head.weight to shared.weight"):
        optimizer = compose(model, tmp_path)
    assert_same(model, expected, inputs := MODELS["t5"][2])

    optimizer.minimize(model(**inputs, labels=inputs["input_ids"]).loss)
    expected(**inputs, labels=inputs["input_ids"]).loss.backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    torch.testing.assert_close(metaopt.full_state_dict(model), dict(expected.state_dict()))


@pytest.mark.ranks(3)
def test_tied_weights_that_are_stored_twice_stay_one_only_if_all_values_agree(cluster, tmp_path):
    kind, file = save(cluster, "tied_llama", tmp_path), tmp_path / "model.safetensors"
    rewrite(cluster, file, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    compose(model := blank(kind, tmp_path), tmp_path)
    assert_same(model, kind.from_pretrained(tmp_path))
    cluster.barrier()

    def change_the_last_row(tensors):
        tensors["lm_head.weight"][-1] += 1
        return tensors

    rewrite(cluster, file, change_the_last_row)
    with pytest.raises(metaopt.CheckpointError, match=r"embed_tokens.weight under several names"):
        compose(blank(kind, tmp_path), tmp_path)


@pytest.mark.ranks(2)
def test_a_tie_that_init_empty_weights_has_cut_is_restored(cluster, tmp_path):
    import accelerate

    kind = save(cluster, "tied_llama", tmp_path)
    with accelerate.init_empty_weights():
        model = blank(kind, tmp_path, "cpu")
    assert model.lm_head.weight is not model.model.embed_tokens.weight
    compose(model, tmp_path)
    assert_same(model, kind.from_pretrained(tmp_path))


is_recent = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="older ones can't run it by itself"
)
RECENT_OPERATIONS = [pytest.param(name, marks=is_recent) for name in ("Split", "PermuteForRope")]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("operation", ["Transpose", *RECENT_OPERATIONS])
def test_a_conversion_that_the_user_has_registered_is_run(cluster, tmp_path, operation):
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    targets = ["q_proj.weight", "k_proj.weight"] if operation == "Split" else "q_proj.weight"
    converter = loading.WeightConverter("fused.weight", targets, [getattr(loading, operation)()])
    kind = type(f"LlamaWith{operation}", (save(cluster, "llama", tmp_path),), {})
    conversion_mapping.register_checkpoint_conversion_mapping(kind.__name__, [converter], True)

    def fuse(tensors):
        for prefix in (f"model.layers.{layer}.self_attn." for layer in range(2)):
            names = targets if operation == "Split" else [targets]
            tensors[f"{prefix}fused.weight"] = torch.cat([tensors.pop(prefix + n) for n in names])
        return tensors

    rewrite(cluster, tmp_path / "model.safetensors", fuse)
    compose(model := blank(kind, tmp_path), tmp_path)
    assert_same(model, kind.from_pretrained(tmp_path))


EXPERT = "model.layers.1.block_sparse_moe.experts.{}.w3.weight"
NORM = "model.layers.1.input_layernorm.weight"


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(NORM), f"lacks 1 of the model's tensors: .'{NORM}'"),
        (without(EXPERT.format(10)), f"experts.gate_up_proj.* lacks {EXPERT.format(10)}"),
        (lambda t: t | {NORM: torch.ones(3)}, rf"{NORM} in shape \(3,\), not \(16,\)"),
        (
            lambda t: t | {EXPERT.format(0): torch.ones(20, 15)},
            rf"{EXPERT.format(0)} in shape \(20, 15\), not \(20, 16\)",
        ),
    ],
    ids=["missing", "missing expert", "misshapen", "misshapen expert"],
)
def test_a_tensor_that_does_not_fit_is_named_on_all_ranks(cluster, tmp_path, change, message):
    kind = save(cluster, "mixtral", tmp_path)
    rewrite(cluster, tmp_path / "model.safetensors", change)
    with pytest.raises(metaopt.CheckpointError, match=message):
        compose(blank(kind, tmp_path), tmp_path)


INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (SHARD, lambda content: content[:-1], "can't be read as safetensors"),
        (SHARD, None, "can't be read: No such file"),
        (INDEX, lambda content: content[:-9], "can't be read as JSON"),
        (INDEX, lambda content: b'{"weight_map": []}', "has no weight_map"),
        (INDEX, lambda content: content.replace(b"model-", b"../"), "names .* outside its folder"),
        ("generation_config.json", lambda content: b"[]", "holds a list"),
    ],
    ids=["cut", "missing", "cut index", "empty index", "outside", "generation config"],
)
def test_a_file_that_is_damaged_on_one_host_is_named_on_all_ranks(
    cluster, tmp_path, file, change, message
):
    kind = save(cluster, "llama", tmp_path / "saved", max_shard_size="12KB")
    folder = shutil.copytree(tmp_path / "saved", tmp_path / str(cluster.rank))
    if cluster.rank == 1 and change:
        (folder / file).write_bytes(change((folder / file).read_bytes()))
    elif cluster.rank == 1:
        (folder / file).unlink()
    with pytest.raises(metaopt.CheckpointError, match=f"{file} {message}"):
        compose(blank(kind, folder), folder)


@pytest.mark.ranks(2)
def test_quantised_files_are_refused(cluster, tmp_path):
    kind = save(cluster, "llama", tmp_path, quantization_config={"quant_method": "fp8"})
    with pytest.raises(metaopt.CheckpointError, match="holds quantised weights"):
        compose(blank(kind, tmp_path), tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("library", ["torchao", None])
def test_floats_are_not_loaded_into_a_quantised_model(cluster, tmp_path, library):
    model = blank(save(cluster, "llama", tmp_path), tmp_path, "cpu")
    if library:
        from torchao import quantization

        quantization.quantize_(model.lm_head, quantization.Int8WeightOnlyConfig())
    else:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.char(), requires_grad=False)
    with pytest.raises(metaopt.CheckpointError, match=r"lm_head\.weight is quantised"):
        compose(model, tmp_path)


@pytest.mark.ranks(3)
def test_ranks_whose_files_differ_all_start_from_rank_0s(cluster, tmp_path):
    kind = save(cluster, "llama", tmp_path / "saved")
    folder = shutil.copytree(tmp_path / "saved", tmp_path / str(cluster.rank))
    tensors = safetensors.torch.load_file(tmp_path / "saved/model.safetensors")
    changed = tensors | {NORM: tensors[NORM] + cluster.rank}
    safetensors.torch.save_file(changed, folder / "model.safetensors")
    with pytest.warns(metaopt.StrategyWarning, match="different values in the files"):
        compose(model := blank(kind, folder), folder)
    assert_same(model, random_model("llama"))
