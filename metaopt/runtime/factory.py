"""The model and the optimizer that `metaopt plan` is told to plan for."""

from __future__ import annotations

import functools
import importlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt import optim
from metaopt.errors import MetaoptError
from metaopt.model.families.peft import add_lora
from metaopt.model.families.transformers_weights import class_and_config, with_depth
from metaopt.options.config_file import read_text
from metaopt.options.typed import suggest
from metaopt.runtime import preflight

EIGHT_BIT = "AdamW8bit"
"""Stands for `metaopt.optim.AdamW` with `state_dtype=torch.int8`."""

_OPTIMIZERS = {
    name.lower(): found
    for name, found in vars(torch.optim).items()
    if isinstance(found, type) and issubclass(found, Optimizer) and found is not Optimizer
}


def build(
    source: str, device: str, depth: int | None = None, lora: int | None = None
) -> tuple[nn.Module, list[Optimizer] | None]:
    """Make the model that `source` stands for, and its optimizer if it comes with one.

    `source` is `package.module:function`, or a Hugging Face name, folder or `config.json`. With a
    `depth`, the caller needs only so many of the repeated blocks, so the rest may be left out.
    With `lora`, only adapters of that rank are trained.
    """
    is_factory = ":" in source and not os.path.exists(source)
    make = (
        functools.partial(_call, source)
        if is_factory
        else functools.partial(_from_config(source), depth)
    )
    try:
        with torch.device(device):
            built = make()
    except Exception as error:
        raise MetaoptError(f"{source} can't be built on the {device} device: {error!r}") from error
    model, *optimizer = built if isinstance(built, tuple) and len(built) == 2 else (built,)
    if not isinstance(model, nn.Module):
        raise MetaoptError(f"{source} must return a model, but returned {built!r:.80}.")
    optimizers = preflight.checked_optimizers(*optimizer) if optimizer else None
    if lora is not None:
        with torch.device(device):
            add_lora(model, lora)
        for first in (optimizers or [])[:1]:
            first.add_param_group({"params": [p for p in model.parameters() if p.requires_grad]})
    if not optimizers and not any(parameter.requires_grad for parameter in model.parameters()):
        raise MetaoptError(f"The model from {source} has nothing to train.")
    return model, optimizers


def optimizer_named(name: str, model: nn.Module) -> Optimizer:
    """One of torch's, with its usual settings, or `EIGHT_BIT`."""
    if name.lower() == EIGHT_BIT.lower():
        return optim.AdamW(model.parameters(), state_dtype=torch.int8)
    if (found := _OPTIMIZERS.get(name.lower())) is None:
        raise MetaoptError(f"torch has no optimizer {name!r}. {suggest(name, _OPTIMIZERS)}")
    settings: Any = {"momentum": 0.9} if found is torch.optim.SGD else {}
    try:
        return preflight.checked_optimizers(found(model.parameters(), **settings))[0]
    except ValueError as error:
        raise MetaoptError(f"{error}. Have the factory return (model, optimizer).") from None


def _call(factory: str) -> Any:
    module_name, _, path = factory.partition(":")
    sys.path.insert(0, "")  # As under `python -m`.
    module: Any = importlib.import_module(module_name)
    return functools.reduce(getattr, path.split("."), module)()


@functools.cache
def _from_config(source: str) -> Callable[[int | None], nn.Module]:
    """What builds the class that the config names, in float32. No weight is read."""
    forms = "package.module:factory, or a Hugging Face name, folder or config.json"
    try:
        values = None
        if (path := Path(source).expanduser()).exists():
            values = json.loads(read_text(path / "config.json" if path.is_dir() else path))
        kind, config = class_and_config(source, values)
    except KeyError as error:
        raise MetaoptError(
            f"{source} has no model_type that transformers knows ({error}). For a model with code "
            "of its own, give package.module:factory."
        ) from error
    except Exception as error:
        detail = " ".join(str(error).split())
        raise MetaoptError(
            f"The model must be {forms}, but {source!r} is none: {detail:.300}"
        ) from error
    return lambda depth: kind(with_depth(config, depth))
