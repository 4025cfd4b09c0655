"""Checks what the user gives as a model."""

from torch import nn

from metaopt.errors import MetaoptError


def require_module(model: object, call: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise MetaoptError(f"{call} needs a torch.nn.Module, but got a {type(model).__name__}.")
    return model
