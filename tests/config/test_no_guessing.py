"""An importer follows the other tool, or says that it does not."""

import logging

import pytest
import torch
from torch import nn

import metaopt
from metaopt import cli
from metaopt.config.build import _optimizers
from metaopt.config.source import convert
from tests.config.test_importers import Strategy, has, noted
from tests.support.jobs import toggle


@pytest.mark.parametrize(
    "config",
    [
        {"lr": 0.001, "epoch": 10, "opt": "adam"},
        {"train": {"learning_rate": 0.001, "precision": 32}},
        {"optimizer": "adamw", "lr": 0.001, "lr_schedule": "cosine", "gradient_accumulation": 4},
        {"optimizer": "adam", "lr": 0.001, "lr_scheduler": "fixed"},
        {"trainer": {"max_epochs": 3}, "optimizer": {"class_path": "torch.optim.Adam"}},
        "python train.py --optimizer sgd --lr 0.1 --epoch 10",
    ],
    ids=str,
)
def test_keys_that_any_script_may_have_tell_no_kind(config):
    with pytest.raises(metaopt.StrategyError, match=r"kind=.*--from"):
        convert(config)


@pytest.mark.parametrize(
    ("more", "problem"),
    [
        ({"base_model": "gpt2", "optimizer": "adamw_torch", "micro_batch_size": 2}, "Axolotl"),
        ({"model_name_or_path": "gpt2", "per_device_train_batch_size": 2}, "don't tell whose"),
        ({"output_dir": "out", "train_batch_size": 2}, "don't tell whose"),
    ],
)
def test_a_trainers_config_is_not_taken_for_deepspeeds(more, problem):
    with pytest.raises(metaopt.StrategyError, match=problem):
        convert({"gradient_accumulation_steps": 4, "learning_rate": 1e-4, **more})


def test_a_kind_that_is_named_lists_what_it_drops_and_assumes():
    converted = convert({"lr": 0.001, "epoch": 10, "opt": "adam"}, kind="graphcore")
    noted(converted, "opt has no counterpart", "precision is absent, so it is 16.16")
    noted(convert("--optimizer adam"), "--lr is absent")


def test_errors_warnings_and_the_command_say_which_kind_was_seen(write, capsys):
    with pytest.raises(metaopt.StrategyError, match="read as a deepspeed config"):
        convert({"zero_optimization": {"stage": 7}})
    assert "read as a fairseq config" in convert("--optimizer adam").warning
    assert cli.main(["convert", str(write("a.sh", "train --optimizer adam --lr 1"))]) == 0
    out, err = capsys.readouterr()
    assert "fairseq" in out.splitlines()[0]
    assert "read as a fairseq config" in err


@pytest.mark.ranks(2)
def test_from_config_says_once_which_kind_was_seen(cluster):
    handler, logger = logging.Handler(logging.WARNING), logging.getLogger("metaopt")
    handler.emit = (records := []).append
    logger.addHandler(handler)
    try:
        for kind in (None, "fairseq"):
            metaopt.from_config(nn.Linear(2, 2), "--optimizer adam --lr 0.1", kind=kind)
    finally:
        logger.removeHandler(handler)
    said = [record.getMessage() for record in records]
    assert said == ["flags: read as a fairseq config."] * (cluster.rank == 0)


@pytest.mark.parametrize(
    ("before", "words", "named"),
    [
        ("", "$LR_ARGS", "$LR_ARGS"),
        ("", "--share-all-embeddings ${MORE}", "${MORE}"),
        ("", '"$@"', "$@"),
        ("", "$(cat more.txt)", "$(cat"),
        ("", "`cat more.txt`", "`cat"),
        ("A=(--clip-norm 1 --wd 2)", '"${A[@]}"', "${A[@]}"),
        ("A=(\n --adam-betas '(0.8, 0.9)' # it's (low)\n --lr 2\n)", "${A[*]}", "${A[*]}"),
        ("A=--fp16\nA+=' --wd 2'", "$A", "$A"),
        ('A="$B --arch big"', "$A", "$B"),
        ("if [ -n $1 ]; then\n A='--wd 2'\nfi", "$A", "$A"),
        ("if true; then A='--wd 2'; fi", "$A", "$A"),
        ("test -n $1 && A='--wd 2'", "$A", "$A"),
    ],
)
def test_a_word_that_may_hold_flags_is_named(write, before, words, named):
    for command in (f"data --lr 1 --optimizer adam {words}", f"{words} --lr 1 --optimizer adam"):
        converted = convert(write("train.sh", f"{before}\nfairseq-train {command}\n"))
        has(converted, type="adamw", lr=1, weight_decay=0, betas=(0.9, 0.999))
        noted(converted, f"the value of {named} is not known")


def test_variables_that_are_known_or_hold_one_word_need_no_note(write):
    text = """
    if [ -d data ]; then
        MORE="--wd 2"
        fairseq-train "$DATA" --save-dir $OUT/run --optimizer adam --lr $LR $MORE
    fi
    """
    converted = convert(write("train.sh", text), values={"lr": 3})
    has(converted, lr=3, weight_decay=2)
    noted(converted)


def cerebras(**init):
    return convert({"trainer": {"init": {"optimizer": {"AdamW": {"lr": 1}}, **init}}})


def test_cerebras_defaults_depend_on_the_layout():
    converted = cerebras(precision={"enabled": True})
    assert converted.recipe.strategy == Strategy(**toggle("amp", dtype="bfloat16"))
    noted(converted)
    flat = {"optimizer_type": "AdamW", "learning_rate": 1}
    has(converted := convert({"optimizer": flat}), bias_correction=True)
    noted(converted, "False before")
    noted(convert({"optimizer": flat | {"correct_bias": True}}))


def test_cerebras_callbacks_that_change_training_are_listed():
    callbacks = [{"ComputeNorm": {}}, "CheckLoss", {"Lora": {"lora_params": {"r": 8}}}]
    noted(cerebras(callbacks=callbacks), "callbacks.lora is left out")
    noted(cerebras(model={"selective_grad": {"init_method": "outlier"}}), "model.selective_grad")


def language_model():
    """With the names of Hugging Face's encoders and decoders, and of torch's own attention."""

    def block():
        matrices = {name: nn.Linear(4, 4) for name in ("query", "k_proj", "c_attn", "dense")}
        others = {"attention": nn.MultiheadAttention(4, 1), "relative": nn.Embedding(3, 4)}
        return nn.ModuleDict({**matrices, **others, "norm": nn.LayerNorm(4)})

    layers = nn.ModuleList([block(), block()])
    return nn.ModuleDict({"embed": nn.Embedding(9, 4), "h": layers, "lm_head": nn.Linear(4, 9)})


def names_where(converted, model, condition):
    optimizers, _ = _optimizers(converted.recipe, model, None)
    groups = [group for each in optimizers for group in each.param_groups if condition(each, group)]
    chosen = {p for group in groups for p in group["params"]}
    return {name for name, p in model.named_parameters() if p in chosen}


MATRICES = ["query.", "k_proj.", "c_attn.", "dense.", "attention.in_proj_", "attention.out_proj."]
IN_BLOCKS = {f"h.{i}.{name}weight" for i in (0, 1) for name in MATRICES}


def test_decoder_kernel_reaches_every_matrix_of_a_block():
    converted = cerebras(
        optimizer={"SGD": {"lr": 1, "adjust_learning_rate": {"decoder_kernel": 0.1}}}
    )
    assert names_where(converted, language_model(), lambda _, g: g["lr"] == 0.1) == IN_BLOCKS


def deepspeed(kind="Adam", **params):
    return {"optimizer": {"type": kind, "params": params}, "gradient_clipping": 0}


@pytest.mark.parametrize(
    ("kind", "params", "theirs"),
    [
        ("AdamW", {}, torch.optim.AdamW),
        ("Adam", {}, torch.optim.AdamW),
        ("Adam", {"adam_w_mode": False}, torch.optim.Adam),
    ],
)
def test_deepspeeds_torch_adam_has_torchs_decay(kind, params, theirs):
    decay = theirs([torch.zeros(1)]).defaults["weight_decay"]
    has(convert(deepspeed(kind, torch_adam=True, **params)), weight_decay=decay)
    has(convert(deepspeed(kind, torch_adam=True, weight_decay=0, **params)), weight_decay=0)
    has(convert(deepspeed(kind, **params)), weight_decay=0)


def test_deepspeeds_muon_has_defaults_of_its_own_and_spares_the_head():
    def is_muon(optimizer, group):
        return isinstance(optimizer, torch.optim.Muon) and group["lr"] == 0.02

    converted = convert(deepspeed("Muon"))
    has(converted, type="adamw", lr=3e-4, betas=(0.9, 0.95), eps=1e-10, weight_decay=0)
    by_name = IN_BLOCKS | {"h.0.relative.weight", "h.1.relative.weight"}
    assert names_where(converted, language_model(), is_muon) == by_name
    assert names_where(converted, nn.Linear(2, 2), is_muon) == {"weight"}


@pytest.mark.parametrize("key", ["data_efficiency", "curriculum_learning", "elasticity"])
def test_deepspeed_sections_that_shape_the_batches_are_listed(key):
    noted(convert(deepspeed() | {key: {"enabled": True}}), key)
    noted(convert(deepspeed() | {key: {"enabled": False}}))


HYDRA = {"optimizer": {"_name": "adam"}, "optimization": {"lr": [1]}}


def test_other_files_that_a_config_builds_on_are_listed():
    noted(convert(HYDRA | {"defaults": ["_self_", {"lr_scheduler": "cosine"}]}), "defaults names")
    noted(convert(HYDRA | {"defaults": ["_self_"]}))
    flat = {"optimizer": {"optimizer_type": "sgd", "learning_rate": 1}}
    noted(convert(flat | {"extends": "base.yaml"}), "extends names")


def test_a_value_under_a_name_that_it_replaces_is_listed():
    noted(convert({"strategy": "sharded"}, values={"strategy.amp": True}), "was 'sharded'")


@pytest.mark.parametrize(
    ("call", "expected", "notes"),
    [
        ("Momentum(0.1, 0.8, ps, True, 1e-4)", {"nesterov": True, "weight_decay": 1e-4}, []),
        ("SGD(0.1, ps, L2Decay(0.5))", {"momentum": 0, "weight_decay": 0.5}, []),
        ("Adam(0.1, 0.8, 0.9, 1e-3, ps, 0.5)", {"betas": (0.8, 0.9), "weight_decay": 0.5}, []),
        ("Lamb(0.1, 0.5, 0.8)", {"weight_decay": 0.5, "betas": (0.8, 0.999)}, []),
        ("AdamW(0.1, 0.8, 0.9, 1e-3, ps, 0.5, ratio)", {"eps": 1e-3}, ["argument_7"]),
        ("Momentum(0.1, *rest, 0.5)", {"momentum": 0.9}, ["argument_2", "argument_3"]),
        ("SGD(0.1, [{'params': ps, 'learning_rate': 9}])", {}, ["parameters has groups"]),
    ],
)
def test_paddles_positional_arguments(write, call, expected, notes):
    text = f"strategy = fleet.DistributedStrategy()\noptimizer = paddle.optimizer.{call}"
    has(converted := convert(write("train.py", text)), lr=0.1, **expected)
    noted(converted, *notes)


def test_graphcores_replicas_are_compared_with_the_ranks():
    config = {"precision": "32.32", "replicas": 16}
    noted(convert(config, ranks=2), "replicas is 16, but the job has 2 ranks")
    noted(convert(config, ranks=16))


@pytest.mark.parametrize(
    "config",
    [
        lambda n: deepspeed() | {"tensor_parallel": {"autotp_size": n}},
        lambda n: f"--optimizer adam --lr 1 --model-parallel-size {n}",
        lambda n: {
            "tensor_parallel": True,
            "tensor_parallel_configs": {"tensor_parallel_degree": n},
        },
        lambda n: {"hybrid_configs": {"mp_degree": n}},
        lambda n: {"sharding": True, "sharding_configs": {"mp_degree": n}},
    ],
)
def test_tensor_parallelism_is_suggested_and_not_turned_on(config):
    split, whole = convert(config(4)), convert(config(1))
    (note,) = set(split.notes) - set(whole.notes)
    assert "strategy.tensor_parallel with degree 4" in note
    assert len(split.notes) == len(whole.notes) + 1
    assert split.recipe.strategy == whole.recipe.strategy


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("g.yml", "net:\n  precision: 32.32\n  lr: 0.5\n  epoch: 2\n  lr: AGAIN"),
        ("d.json", '{"optimizer": {"type": "SGD", "params": {"lr": 0.5, "lr": AGAIN}}}'),
        ("p.prototxt", 'optimizer {\n type: "SGD" learning_rate: 0.5 learning_rate: AGAIN }'),
    ],
)
def test_a_key_may_come_again_with_the_same_value(write, name, text):
    has(convert(write(name, text.replace("AGAIN", "5e-1"))), lr=0.5)
    with pytest.raises(metaopt.StrategyError, match="given twice"):
        convert(write(name, text.replace("AGAIN", "0.6")))
