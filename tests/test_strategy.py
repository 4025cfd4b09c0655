import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from metaopt import DistributedStrategy, StrategyError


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
