"""The user's optimizer's state with whole tensors, as one process would have it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from metaopt.parameters.table import Param
from metaopt.plugin.job import Job
from metaopt.runtime.optimizer_state import States, put_together, take_apart


class _Spread(NamedTuple):
    """Stands for a value of which each rank has the elements of its shard."""

    dtype: torch.dtype


def whole_state(optimizer: Optimizer, job: Job, keeps: bool) -> dict[str, Any]:
    """Collective. A state dict with its tensors on the CPU. Without `keeps`, it has no state."""
    rest, own = take_apart(optimizer)
    states = States()
    for param in job.table.params:
        if param.optimizer is optimizer:
            state = _joined(param, own.get(param.tensor, {}), job)
            states[param.tensor] = state if keeps else {}
    return put_together(optimizer, copy.deepcopy(rest), states)


def _joined(param: Param, own: Mapping[Any, Any], job: Job) -> dict[Any, Any]:
    shard = job.shards.of(param)
    is_part = shard is not None and len(job.shards.state_placement(shard)[1]) < param.shape.numel()

    def offered(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return copy.deepcopy(value)
        is_spread = is_part and shard is not None and value.shape == shard.stored.shape
        return _Spread(value.dtype) if is_spread else value.to("cpu", copy=True)

    counts = shard in job.shards.owned and (not is_part or len(shard.elements))
    offer = {key: offered(value) for key, value in own.items()} if counts else {}
    state: dict[Any, Any] = next(filter(None, job.window.group.gather_objects(offer)), {})
    for key, value in state.items():
        if isinstance(value, _Spread):
            parts = {shard: own[key]} if shard is not None and key in own else {}
            state[key] = job.shards.join(parts, [param])[0].to("cpu", value.dtype)
    return state
