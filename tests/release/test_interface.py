"""The release's names, signatures, options, files, commands and flags."""

import json

import pytest

import metaopt
from metaopt import DistributedStrategy
from tests.release import FIXTURES, record

RELEASED = json.loads((FIXTURES / "interface.json").read_text())


def split(words):
    """The parameters that have a position, and the others."""
    cut = words.index("*") if "*" in words else len(words)
    words, by_name = words[:cut], words[cut + 1 :]
    return [w for w in words if w[:2] != "**"], by_name + [w for w in words if w[:2] == "**"]


def accepts(now, then):
    """Whether every call that fitted the parameters `then` means the same `now`."""

    def is_kept(word, candidates):
        return any(word in (each, each.partition("=")[0]) for each in candidates)

    (positions, _), (old_positions, old_names) = split(now), split(then)
    required = {word for word in now if "=" not in word and word[0] != "*"}
    return (
        len(positions) >= len(old_positions)
        and all(is_kept(old, [new]) for old, new in zip(old_positions, positions, strict=False))
        and all(is_kept(old, now) for old in old_names)
        and required <= set(then)
    )


def test_the_comparison_of_signatures_tells_a_break_from_an_addition():
    then = ["a", "b=1", "*", "c=2"]
    assert accepts(["a=0", "b=1", "c=2", "d=3"], then)
    for now in ["a b=2 * c=2", "a * b=1 c=2", "a d=0 b=1 * c=2", "a b=1", "a b=1 * c=2 d"]:
        assert not accepts(now.split(), then), now


def test_documented_names_exist_and_take_the_same_calls():
    broken = {
        path: now
        for path, then in RELEASED["signatures"].items()
        for now in [record.parameters_of(path)]
        if then is not None and not accepts(now, then)
    }
    # `None` leaves the timeout to `init`, whose default is the number that this one had.
    lightning = broken.pop("metaopt.integrations.lightning.MetaoptStrategy")
    assert lightning == ["strategy=None", "*", "timeout=None"]
    # By default a rank still has weight 1, unless it repeats a batch.
    assert broken.pop("metaopt.Cluster.mean")[-2:] == ["value", "weight=None"]
    assert broken == {}
    for name in ("StrategyError", "ClusterError", "CheckpointError", "NonFiniteError"):
        assert issubclass(getattr(metaopt, name), metaopt.MetaoptError)


def assert_has_options(strategy, changed):
    expected, options = RELEASED["defaults"] | changed, record.options_of(strategy)
    assert {key: options.get(key, "missing") for key in expected} == expected


def test_every_option_keeps_its_name_and_default():
    assert_has_options(DistributedStrategy(), {})


@pytest.mark.parametrize("name", RELEASED["strategies"])
def test_a_strategy_means_the_same_as_a_file_and_as_a_preset(name):
    for source in (FIXTURES / f"strategies/{name}.yaml", name):
        assert_has_options(DistributedStrategy.load(source), RELEASED["strategies"][name])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", RELEASED["recipes"])
def test_a_recipe_means_the_same_as_a_file_and_as_a_preset(cluster, name):
    for source in (FIXTURES / f"strategies/recipes/{name}.yaml", name):
        assert record.meaning_of_recipe(source) == RELEASED["recipes"][name]


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command):
    assert set(RELEASED["flags"][command]) <= set(record.flags_of(command))


def test_the_documented_commands_run(tmp_path):
    listed = record.output_of("list")
    assert all(key.rpartition(".")[2] in listed for key in RELEASED["defaults"] if "." in key)

    words = ["low_memory", "--model", "tests.release.record:network", "--device", "cpu"]
    words += ["--nodes", 8, "--procs-per-node", 8]
    assert "sharding" in record.output_of("plan", *words)
    assert json.loads(record.output_of("plan", *words, "--json"))["version"] == 1

    config = {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}, "train_batch_size": 32}
    config |= {"train_micro_batch_size_per_gpu": 2}
    (path := tmp_path / "ds_config.json").write_text(json.dumps(config))
    words = ["--from", "deepspeed", path, "--ranks", 8, "--set", "lr=3e-4"]
    recipe = record.output_of("convert", *words)
    assert "lr: 0.0003" in recipe
    assert "k_steps: 2" in recipe
