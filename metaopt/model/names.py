"""The names of a model's modules, parameters and buffers."""

from __future__ import annotations

import torch
from torch import nn

from metaopt import torch_private


def plain_name(name: str) -> str:
    """A name without the level that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def names_in(model: nn.Module) -> dict[torch.Tensor, str]:
    return {parameter: plain_name(name) for name, parameter in model.named_parameters()}


def modules_in(model: nn.Module) -> dict[str, nn.Module]:
    """A model's modules, by their names without the level that `torch.compile` adds."""
    return {plain_name(name): module for name, module in model.named_modules()}


def labels_of(name: str, module_class: type) -> set[str]:
    """What an option may call a module: its name, or that of its class or of a base class."""
    return {name, *(base.__name__ for base in module_class.__mro__[:-1])}


def shared_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """All buffers but those on DDP's ignore list, which are each rank's own."""
    ignored = torch_private.ignored_by_ddp(model)
    return {name: b for name, b in model.named_buffers() if plain_name(name) not in ignored}


def persistent_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The shared buffers in the state dict. The others are caches, whose size may differ."""
    saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
    return {name: buffer for name, buffer in shared_buffers(model).items() if id(buffer) in saved}


def describe_buffers(model: nn.Module) -> dict[str, str]:
    """What ranks must agree on before they exchange buffers."""
    buffers = persistent_buffers(model)
    return {f"the buffer {name}": f"{b.dtype} {tuple(b.shape)}" for name, b in buffers.items()}
