"""Names the tensors of a model that a checkpoint holds."""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import Any

import torch
from torch import nn

from metaopt.comm.layout import is_dense
from metaopt.errors import CheckpointError
from metaopt.model.names import plain_name
from metaopt.parameters.placement import inner_tensors, local_tensor
from metaopt.parameters.table import held
from metaopt.runtime.state import RunState

QUANTISATION_SETTINGS = ".quant_state.bitsandbytes__"
"""In the key of a text that bitsandbytes adds to a state dict, and can't load from one."""


class Contents:
    """A model's and its optimizer's tensors, by name.

    Each plain tensor that a quantised weight consists of counts as a parameter, `name.inner`.
    """

    def __init__(self, model: nn.Module, run: RunState) -> None:
        table = run.job.table
        state = {plain_name(k): v for k, v in model.state_dict(keep_vars=True).items()}
        self.held = held(model, table.optimizers)
        names = {parameter: name for name, (parameter, *_) in self.held.items()}
        self.groups = [sorted(names[p] for p in group["params"]) for group in table.groups]

        weights: dict[str, torch.Tensor] = {
            key: value for key, value in state.items() if isinstance(value, nn.Parameter)
        }
        weights |= _quantisation_state(state)
        self.buffers = {key: value for key, value in state.items() if key not in weights}
        self.keys: dict[str, str] = {}
        """The parameter behind each key of the model's state dict. Tied keys share one."""
        self._of_model = set(model.parameters())
        """bitsandbytes' scales are not among them."""
        self._owners: dict[str, torch.Tensor] = {}
        for key, weight in weights.items():
            parts = {key: weight} if table.find(weight) else dict(_plain_tensors(key, weight))
            if key not in parts:
                names.pop(weight, None)
            self.keys |= {inner: names.setdefault(part, inner) for inner, part in parts.items()}
            self._owners |= {self.keys[inner]: weight for inner in parts}
        self.parameters = {name: parameter for parameter, name in names.items()}

    def frozen_among(self, unchanged: Set[torch.Tensor]) -> list[str]:
        """The names of these parameters, but for those that another optimizer may be training."""
        return [
            name
            for name, owner in self._owners.items()
            if not owner.requires_grad and (owner in unchanged or owner not in self._of_model)
        ]


def _plain_tensors(key: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    if not (parts := inner_tensors(tensor)):
        yield key, tensor
    for attribute, part in parts.items():
        for name, inner in _plain_tensors(f"{key}.{attribute}", part):
            if not is_dense(local_tensor(inner)):
                raise CheckpointError(
                    f"{name} has gaps or overlaps in memory, so a checkpoint can't hold it. Make "
                    "it contiguous before compose."
                )
            yield name, inner


def _quantisation_state(state: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The scales of bitsandbytes' weights, as the tensors that the model computes with."""
    owners = {
        key.partition(QUANTISATION_SETTINGS)[0] for key in state if QUANTISATION_SETTINGS in key
    }
    found = {}
    for key, value in state.items():
        owner, _, attribute = key.rpartition(".")
        is_of_8_bits = attribute == "SCB" and f"{key.removesuffix('SCB')}weight_format" in state
        if owner in owners or is_of_8_bits:
            found[key] = value
            if attribute == "nested_absmax":  # The state dict has this one only within the text.
                found[f"{owner}.nested_offset"] = state[owner].quant_state.offset
    return found
