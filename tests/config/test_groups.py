import pytest
from torch import nn

import metaopt
from metaopt.config.groups import named_parameters, sort_into_groups
from metaopt.config.source import convert


class OwnRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(nn.Linear(2, 2).bias.detach())


def model():
    blocks = [nn.ModuleDict({"fc": nn.Linear(2, 2), "ln": OwnRMSNorm()}) for _ in range(11)]
    parts = {"embed": nn.Embedding(3, 2), "blocks": nn.ModuleList(blocks), "bn": nn.BatchNorm1d(2)}
    net = nn.ModuleDict({**parts, "head": nn.Linear(2, 3)})
    net.head.weight = net.embed.weight
    return net


def settings(source=None, **recipe):
    """Each parameter's group, by its first name."""
    net = model()
    recipe = convert(source or {"optimizer": {"type": "adamw", "lr": 1}, **recipe}).recipe
    named = named_parameters({"": net})
    factors = recipe.layer_decay.factors(net, named) if recipe.layer_decay else [1] * len(named)
    choices, _ = sort_into_groups(named, recipe.optimizer, recipe.rules, factors)
    groups = {p: g for groups in choices.values() for g in groups for p in g["params"]}
    return {name: groups[p] for name, p in net.named_parameters()}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"match": "blocks.1", "kind": "matrix"}, ["blocks.1.fc.weight"]),
        ({"match": "BLOCKS.1*.ln"}, ["blocks.1.ln.gain", "blocks.10.ln.gain"]),
        ({"match": ["head"]}, ["embed.weight", "head.bias"]),
        ({"match": "bn.bias|nothing"}, ["bn.bias"]),
        ({"kind": "embedding"}, ["embed.weight"]),
        ({"kind": "norm", "exclude": "blocks.?"}, ["blocks.10.ln.gain", "bn.weight", "bn.bias"]),
    ],
    ids=str,
)
def test_what_a_rule_selects(rule, expected):
    found = settings(groups=[{**rule, "lr_factor": 0.5}])
    assert [name for name, group in found.items() if group["lr"] == 0.5] == expected


def test_factors_multiply_and_later_settings_win():
    rules = [
        {"match": "bn", "lr_factor": 0.5},
        {"match": "bn.bias", "lr_factor": 0.5, "weight_decay": 3},
    ]
    found = settings(groups=rules, no_decay=["bias", "norm"])
    assert (found["bn.bias"]["lr"], found["bn.bias"]["weight_decay"]) == (0.25, 3)
    assert (found["bn.weight"]["lr"], found["bn.weight"]["weight_decay"]) == (0.5, 0)
    assert "weight_decay" not in found["embed.weight"]


@pytest.mark.parametrize("layers", [None, "blocks"])
def test_layer_wise_decay(layers):
    found = settings(layer_decay={"factor": 0.5, "layers": layers})
    names = ["embed.weight", "blocks.0.fc.bias", "blocks.10.ln.gain", "bn.bias", "head.bias"]
    assert [found[name]["lr"] for name in names] == [2**-12, 2**-11, 0.5, 1, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("groups:\n- match: [bn, embde]", r"r\.yaml:3: .*'embde'.* no parameter.*mean 'embed'"),
        ("groups:\n- exclude: nothing", r"r\.yaml:3: groups\[0\]\.exclude"),
        ("groups:\n- match: bn\n  momentum: 0", r"r\.yaml:4: groups\[0\] \(adamw\) has no key"),
        ("layer_decay: {factor: 0.5, layers: block}", "Did you mean 'blocks'"),
    ],
)
def test_what_does_not_fit_the_model(write, text, message):
    with pytest.raises(metaopt.StrategyError, match=message):
        settings(write("r.yaml", f"optimizer: adamw\n{text}"))
