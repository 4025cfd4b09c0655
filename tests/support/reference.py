"""Numbers that other systems computed. Each file in tests/reference names its source."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn


def cases(name, **config):
    content = json.loads((Path(__file__).parents[1] / "reference" / f"{name}.json").read_text())
    chosen = [case for case in content["cases"] if config.items() <= case["config"].items()]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


def tensors(values):
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}


def model_with(weights):
    model = nn.ModuleDict()
    for name, value in tensors(weights).items():
        layer, kind = name.split(".")
        if layer not in model:
            model[layer] = nn.Module()
        model[layer].register_parameter(kind, nn.Parameter(value))
    return model


def loss_with(model, gradients):
    return sum((model.get_parameter(name) * g).sum() for name, g in tensors(gradients).items())
