"""Runs a model's own initialisers for some of its tensors, and for no others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.comm.layout import flat_view
from metaopt.errors import MetaoptError
from metaopt.model.families.peft_adapters import Adapters
from metaopt.model.families.transformers_weights import INITIALISER

Wholes = Mapping[torch.Tensor, torch.Tensor]
"""For each of the model's tensors, a plain one of its whole shape that takes its values."""


def initialise(
    model: nn.Module, wholes: Wholes, names: Mapping[torch.Tensor, str], adapters: Adapters
) -> None:
    """Children come before their parents, and the base model before its adapters."""
    for whole in wholes.values():
        bytes_of(whole).fill_(0xFF)  # NaN, for a float
    lora = {t: whole for t, whole in wholes.items() if names.get(t) in adapters.resets}
    if base := {tensor: whole for tensor, whole in wholes.items() if tensor not in lora}:
        with _standing_in(model, base) as holders:
            _run_initialisers(model, holders, None)
    if lora:
        with _standing_in(model, lora):
            for reset in dict.fromkeys(adapters.resets[names[tensor]] for tensor in lora):
                reset()

    for tensor, whole in wholes.items():
        if whole.numel() and bytes_of(whole).min() == 0xFF:
            raise MetaoptError(
                f"{names.get(tensor, 'A parameter')} is on the meta device, and no initialiser "
                "sets it. Give its module a reset_parameters() that does, or pass compose a "
                "file with weights=."
            )


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return flat_view(tensor).view(torch.uint8)


@contextlib.contextmanager
def _standing_in(model: nn.Module, wholes: Wholes) -> Iterator[set[nn.Module]]:
    """Yields the modules that now hold `wholes`.

    All other tensors are hidden meanwhile, since a parent's initialiser may cover its children.
    """
    places = [
        (module, table, key, tensor)
        for module in model.modules()
        for table in torch_private.tensor_tables(module)
        for key, tensor in table.items()
        if tensor is not None
    ]
    try:
        for _, table, key, tensor in places:
            table[key] = wholes[tensor] if tensor in wholes else _hidden(tensor)
        yield {module for module, _, _, tensor in places if tensor in wholes}
    finally:
        for _, table, key, tensor in places:
            if tensor in wholes and table[key] is not wholes[tensor]:  # It was assigned.
                wholes[tensor].copy_(table[key])
            table[key] = tensor


def _run_initialisers(module: nn.Module, holders: set[nn.Module], owner: Any) -> bool:
    """`owner` is the nearest Hugging Face model. Returns whether `module` holds a blank."""
    owner = module if _has_own(module, INITIALISER) else owner
    below = [_run_initialisers(child, holders, owner) for child in module.children()]
    if not (module in holders or any(below)):
        return False
    for name in ("reset_parameters", "_reset_parameters"):
        if _has_own(module, name) and callable(initialiser := getattr(module, name)):
            initialiser()
    if owner is not None:
        getattr(owner, INITIALISER)(module)
    return True


def _has_own(module: nn.Module, name: str) -> bool:
    """Wrappers forward attributes, and would run an initialiser again after a later one."""
    return hasattr(type(module), name) or name in vars(module)


def _hidden(tensor: torch.Tensor) -> torch.Tensor:
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(meta, requires_grad=False) if isinstance(tensor, nn.Parameter) else meta
