"""The user's optimizer's state, by way of its own `state_dict` and `load_state_dict`.

A *table* is a dict with torch's `state` and `param_groups`. A state dict is usually one table, but
an optimizer that wraps another may hold several, and anything else besides.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from metaopt.parameters.update import holding
from metaopt.plugin.job import Job

States = dict[torch.Tensor, dict[Any, Any]]

_OF_THIS_RUN = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
"""Settings that suit a machine or a script and don't change the result."""


def take_apart(optimizer: Optimizer) -> tuple[dict[str, Any], States]:
    """Its state dict without each parameter's state, and that state.

    The keys of a nested table's state start with the table's path.
    """
    rest, states = _copy_dicts(optimizer.state_dict()), States()
    for path, table, tensors in _tables(rest, optimizer):
        for index, tensor in tensors.items():
            for key, value in table["state"].pop(index, {}).items():
                states.setdefault(tensor, {})[f"{path}{key}" if path else key] = value
    return rest, states


def put_together(optimizer: Optimizer, rest: dict[str, Any], states: States) -> dict[str, Any]:
    """The inverse of `take_apart`. The optimizer may list its parameters in another order."""
    packed: dict[str, Any] = _copy_dicts(rest)
    left = {tensor: dict(state) for tensor, state in states.items()}
    own = {path: table for path, table, _ in _tables(optimizer.state_dict(), optimizer)}
    tables = sorted(_tables(packed, optimizer), key=lambda entry: -len(entry[0]))
    for path, table, tensors in tables:
        groups = zip(own.get(path, table)["param_groups"], table["param_groups"], strict=True)
        table["param_groups"] = [group | settings_of(saved) for group, saved in groups]
        for index, tensor in tensors.items():
            state = left.get(tensor, {})
            keys = [key for key in state if str(key).startswith(path)]
            if keys:
                table["state"][index] = {k[len(path) :] if path else k: state.pop(k) for k in keys}
    return packed


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _OF_THIS_RUN}


def load_into(optimizer: Optimizer, packed: dict[str, Any], job: Job, is_ours: bool = True) -> None:
    """The state may cover this rank's shards, or whole tensors. Our own keeps its dtypes."""
    shards = [shard for shard in job.shards.all if shard.param.optimizer is optimizer]
    saved = [table["state"].copy() for path, table, _ in _tables(packed, optimizer) if not path]
    # torch moves the state to its parameter's device, where offloaded state need not fit.
    offload = job.shards.offload
    with job.using_shards():
        weights = {
            s: s.weight.detach().to("cpu", copy=True) if offload else s.weight for s in shards
        }
        with holding(optimizer, weights):
            optimizer.load_state_dict(packed)
        for shard in shards if offload else ():
            shard.weight.detach().copy_(weights[shard])
    # torch gives the state its parameter's dtype, but a rule's may be wider.
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    for index, tensor in enumerate(tensors) if saved and is_ours else ():
        state = optimizer.state.get(tensor, {})
        for key, value in saved[0].get(index, {}).items():
            now = state.get(key)
            are_tensors = isinstance(now, torch.Tensor) and isinstance(value, torch.Tensor)
            if are_tensors and key != "step" and now.dtype != value.dtype:
                state[key] = value.to(now.device)
    job.shards.fit_state([param for param in job.table.params if param.optimizer is optimizer])


def _tables(
    packed: Mapping[Any, Any], optimizer: Optimizer, path: str = ""
) -> Iterator[tuple[str, Any, dict[int, torch.Tensor]]]:
    """The tables that cover all the optimizer's parameters, each with those by their index."""
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    if isinstance(packed.get("state"), dict) and isinstance(packed.get("param_groups"), list):
        indices = [index for group in packed["param_groups"] for index in group.get("params", ())]
        if all(type(index) is int for index in indices) and indices == list(range(len(tensors))):
            yield path, packed, dict(enumerate(tensors))
    for key, value in packed.items():
        if isinstance(value, dict) and key != "state":
            yield from _tables(value, optimizer, f"{path}{key}/")


def _copy_dicts(value: Any) -> Any:
    if type(value) is not dict:
        return value
    return {key: _copy_dicts(item) for key, item in value.items()}
