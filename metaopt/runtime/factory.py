"""The model and the optimizer that `metaopt plan` is told to plan for."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt.errors import MetaoptError
from metaopt.options.typed import suggest
from metaopt.runtime import preflight

_OPTIMIZERS = {
    name.lower(): found
    for name, found in vars(torch.optim).items()
    if isinstance(found, type) and issubclass(found, Optimizer) and found is not Optimizer
}


def build_on_meta(factory: str) -> tuple[nn.Module, list[Optimizer] | None]:
    """Call `package.module:function`, which returns a model, or a model and its optimizer."""
    module_name, _, path = factory.partition(":")
    if not (module_name and path):
        raise MetaoptError(f"The model must be given as package.module:factory, not {factory!r}.")
    sys.path.insert(0, "")  # As under `python -m`.
    try:
        found: Any = importlib.import_module(module_name)
        for name in path.split("."):
            found = getattr(found, name)
        with torch.device("meta"):
            built = found()
    except Exception as error:
        raise MetaoptError(f"{factory} can't be built on the meta device: {error!r}") from error
    model, *optimizer = built if isinstance(built, tuple) and len(built) == 2 else (built,)
    if not isinstance(model, nn.Module):
        raise MetaoptError(f"{factory} must return a model, but returned {built!r:.80}.")
    if not optimizer and not any(parameter.requires_grad for parameter in model.parameters()):
        raise MetaoptError(f"The model from {factory} has nothing to train.")
    return model, preflight.checked_optimizers(*optimizer) if optimizer else None


def optimizer_named(name: str, model: nn.Module) -> Optimizer:
    """One of torch's, with its usual settings."""
    if (found := _OPTIMIZERS.get(name.lower())) is None:
        raise MetaoptError(f"torch has no optimizer {name!r}. {suggest(name, _OPTIMIZERS)}")
    settings: Any = {"momentum": 0.9} if found is torch.optim.SGD else {}
    try:
        return preflight.checked_optimizers(found(model.parameters(), **settings))[0]
    except ValueError as error:
        raise MetaoptError(f"{error}. Have the factory return (model, optimizer).") from None
