import copy
import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from metaopt import DistributedStrategy, StrategyError
from metaopt.config.build import _lay_over
from metaopt.launch.handover import strategy_text
from metaopt.runtime.planner import forecast


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("lar", True, "no field 'lar'. Did you mean 'lars'"),
        ("LARS", True, "Did you mean 'lars'"),
        ("lars_config", {}, "Did you mean 'lars_configs'"),
        ("amp", "false", "strategy.amp must be True or False, but got 'false'"),
        ("amp", 1, "True or False"),
        ("strict", None, "True or False"),
        ("engine", "horovod", "must be 'native'"),
        ("lars_configs", True, "must be a mapping"),
        ("gradient_accumulation_configs", {"k_step": 4}, "Did you mean 'k_steps'"),
        (
            "gradient_accumulation_configs",
            {"k_steps": 0},
            r"whole number \(at least 1\), but got 0",
        ),
        ("gradient_accumulation_configs", {"k_steps": 2.5}, "whole number"),
        ("gradient_accumulation_configs", {"k_steps": True}, "whole number"),
        ("gradient_accumulation_configs", {"k_steps": "4"}, "whole number"),
        ("gradient_accumulation_configs", {3: 4}, "no key 3"),
        ("lars_configs", {"lars_coeff": float("nan")}, "finite number"),
        ("lars_configs", {"lars_coeff": 10**400}, "finite number"),
        ("lars_configs", {"exclude_from_weight_decay": "bias"}, "a list, each item a string"),
        ("amp_configs", {"dtype": "float8"}, "'auto' or 'bfloat16' or 'float16'"),
        ("amp_configs", {"decr_ratio": 1}, "above 0 and below 1"),
        ("amp_configs", {"min_loss_scaling": 8, "max_loss_scaling": 4}, "must not be above"),
        ("sharding_configs", {"stage": True}, "must be 1 or 2 or 3"),
        ("sharding_configs", {"stage": 4}, "must be 1 or 2 or 3"),
        ("bmuf_configs", {"replica_size": "rack"}, "or 'node'"),
        ("gradient_clip_configs", {"max_norm": 2, "max_value": 1}, "Choose one"),
    ],
)
def test_a_bad_assignment_is_an_error_that_changes_nothing(field, value, message):
    strategy = DistributedStrategy()
    with pytest.raises(StrategyError, match=message):
        setattr(strategy, field, value)
    assert strategy == DistributedStrategy()
    with pytest.raises(StrategyError, match=message):
        DistributedStrategy(**{field: value})


def test_assigning_configs_keeps_the_other_keys():
    strategy = DistributedStrategy(lars_configs={"epsilon": 0.5})
    configs = strategy.lars_configs
    strategy.lars_configs = {"lars_coeff": 0.25}
    configs["exclude_1d"] = True
    assert configs == {
        "lars_coeff": 0.25,
        "lars_weight_decay": 0.0005,
        "epsilon": 0.5,
        "exclude_from_weight_decay": [],
        "exclude_1d": True,
    }
    with pytest.raises(StrategyError, match="at least 0"):
        strategy.lars_configs = {"lars_coeff": 9, "epsilon": -1}
    assert strategy.lars_configs["lars_coeff"] == 0.25


def test_reading_what_is_not_there():
    strategy = DistributedStrategy()
    assert not hasattr(strategy, "lar")
    assert strategy.lars_configs.get("coeff", 7) == 7
    with pytest.raises(StrategyError, match="Did you mean 'lars_coeff'"):
        strategy.lars_configs["lars_coef"]


def test_values_take_their_plain_form():
    strategy = DistributedStrategy(
        amp_configs={"dtype": torch.float16, "keep_fp32": (torch.nn.LayerNorm,), "incr_ratio": 3},
        gradient_merge_configs={"k_steps": np.int64(4)},
    )
    assert repr([strategy.amp_configs[k] for k in ("dtype", "keep_fp32", "incr_ratio")]) == (
        "['float16', ['LayerNorm'], 3.0]"
    )
    assert type(strategy.gradient_accumulation_configs["k_steps"]) is int


def test_paddles_name_is_the_same_toggle():
    assert DistributedStrategy(gradient_merge=True).gradient_accumulation
    with pytest.raises(StrategyError, match="are one field"):
        DistributedStrategy(gradient_merge=True, gradient_accumulation=False)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda strategy: pickle.loads(pickle.dumps(strategy)),
        lambda strategy: DistributedStrategy.from_dict(strategy.to_dict()),
    ],
)
def test_a_copy_shares_nothing(duplicate):
    strategy = DistributedStrategy(lars=True, lars_configs={"exclude_from_weight_decay": ["bias"]})
    other = duplicate(strategy)
    assert other == strategy
    other.lars_configs["exclude_from_weight_decay"].append("norm")
    assert strategy.lars_configs["exclude_from_weight_decay"] == ["bias"]


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=3,
)
OPTIONS = [
    (field, key)
    for field, value in DistributedStrategy().to_dict().items()
    if isinstance(value, dict)
    for key in value
]


@given(st.lists(st.tuples(st.sampled_from(OPTIONS), anything), max_size=20), st.booleans())
def test_whatever_is_accepted_survives_a_file(tmp_path_factory, writes, as_json):
    strategy = DistributedStrategy()
    for (field, key), value in writes:
        before = strategy.to_dict()
        try:
            setattr(strategy, field, {key: value})
        except StrategyError:
            assert strategy.to_dict() == before
    path = tmp_path_factory.getbasetemp() / ("s.json" if as_json else "s.yaml")
    strategy.save(path)
    assert DistributedStrategy.load(path) == strategy


def chosen_by_auto(strategy):
    """For a job in which `auto` wants all three of amp, recompute and sharding."""
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(8, 8)) for _ in range(3)))
    optimizers = [torch.optim.AdamW(model.parameters())]
    job = {"hosts": ["a", "a"], "device_type": "cuda", "memory": 100}
    return set(forecast(model, optimizers, strategy, **job).plan.chosen)


AUTOMATIC = {"amp", "recompute", "sharding"}


@pytest.fixture(params=["deepcopy", "pickle", "dict", "keywords", "dumped dict", "file", "launch"])
def carry(request, tmp_path, monkeypatch):
    def from_env(text):
        monkeypatch.setenv("METAOPT_STRATEGY", text)
        return DistributedStrategy.from_env()

    def saved(strategy):
        strategy.save(tmp_path / "s.yaml")
        return str(tmp_path / "s.yaml")

    return {
        "deepcopy": copy.deepcopy,
        "pickle": lambda s: pickle.loads(pickle.dumps(s)),
        "dict": lambda s: DistributedStrategy.from_dict(s.to_dict()),
        "keywords": lambda s: DistributedStrategy(**s.to_dict()),
        "dumped dict": lambda s: from_env(json.dumps(s.to_dict())),
        "file": lambda s: DistributedStrategy.load(saved(s)),
        "launch": lambda s: from_env(strategy_text(saved(s), [])),
    }[request.param]


@pytest.mark.parametrize("off", [[], ["amp"], ["recompute", "sharding"]], ids=str)
def test_auto_leaves_off_what_was_turned_off_and_nothing_else(carry, off):
    strategy = DistributedStrategy(auto=True)
    assert not any(getattr(strategy, name) for name in AUTOMATIC)  # Reading is no choice.
    for name in off:
        setattr(strategy, name, False)
    assert carry(strategy) == strategy
    assert chosen_by_auto(carry(strategy)) == AUTOMATIC - set(off)


def test_each_way_to_turn_a_toggle_off_binds_auto(tmp_path):
    (tmp_path / "mine.yaml").write_text("auto: yes\namp: no\namp_configs: {dtype: bf16}")
    DistributedStrategy(amp=False).save(tmp_path / "plain.yaml")
    for strategy in (
        DistributedStrategy(amp=False, auto=True),
        DistributedStrategy.from_dict({"auto": True, "amp": False}),
        DistributedStrategy.load(tmp_path / "mine.yaml"),
        DistributedStrategy.from_dict(json.loads(strategy_text(None, ["amp=off", "auto=on"]))),
        DistributedStrategy.from_dict(
            json.loads(strategy_text(str(tmp_path / "plain.yaml"), ["auto=on"]))
        ),
    ):
        assert chosen_by_auto(strategy) == AUTOMATIC - {"amp"}
        del strategy.amp
        assert chosen_by_auto(strategy) == AUTOMATIC


def test_turning_a_toggle_off_changes_nothing_without_auto():
    assert DistributedStrategy(amp=False).to_dict() == DistributedStrategy().to_dict()


@pytest.mark.parametrize("form", [lambda s: s, DistributedStrategy.to_dict], ids=["whole", "dict"])
def test_a_strategy_laid_over_a_recipes_keeps_the_choices_of_both(form):
    base = DistributedStrategy(recompute=False)
    _lay_over(base, form(DistributedStrategy(auto=True, amp=False)))
    assert chosen_by_auto(base) == {"sharding"}
