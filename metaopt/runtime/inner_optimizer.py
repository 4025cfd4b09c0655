"""Keeps calls to the user's own optimizer right, now that it updates only this rank's shards."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from metaopt.errors import MetaoptError
from metaopt.parameters.table import nested_optimizers
from metaopt.parameters.update import holding, on_shards, weights_for
from metaopt.plugin.job import Job


def guard_step(optimizer: Optimizer, job: Job) -> None:
    """A `step` that goes around the stack would update each rank from its own gradient."""

    def refuse(optimizer: Optimizer, *_: Any) -> None:
        tensors = (p for group in optimizer.param_groups for p in group["params"])
        if not on_shards.get() and any(tensor.grad is not None for tensor in tensors):
            raise MetaoptError(
                f"{type(optimizer).__name__}.step() was called on the optimizer that was given to "
                "compose, which skips the other ranks and the strategy. Call step() on the one "
                "that compose returned."
            )

    with contextlib.suppress(AttributeError):  # A wrapper need not have called torch's `__init__`.
        weakref.finalize(job, optimizer.register_step_pre_hook(refuse).remove)


def _own_methods(optimizer: Optimizer) -> list[str]:
    """The public methods that its class adds to torch's, such as a schedule-free `eval`."""
    methods = inspect.getmembers_static(type(optimizer), inspect.isfunction)
    return [name for name, _ in methods if name[0] != "_" and not hasattr(Optimizer, name)]


def run_methods_on_shards(optimizer: Optimizer, job: Job) -> None:
    """Its state has the shape of the shards, so its own methods must see those as parameters."""
    for name in _own_methods(optimizer):
        method = getattr(type(optimizer), name)
        call = functools.partial(_call, method, weakref.ref(optimizer), weakref.ref(job))
        setattr(optimizer, name, functools.update_wrapper(call, method, ("__name__", "__doc__")))


def _call(
    method: Callable[..., Any], optimizer_ref: Any, job_ref: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Collective if the method looks at the parameters, since it may then have changed them."""
    optimizer, job = optimizer_ref(), job_ref()
    if job is None or on_shards.get():
        return method(optimizer, *args, **kwargs)
    with job.using_shards():
        return _on_shards(optimizer, job, functools.partial(method, optimizer, *args, **kwargs))


def _on_shards(optimizer: Optimizer, job: Job, method: Callable[[], Any]) -> Any:
    shards = [shard for shard in job.shards.all if shard.param.optimizer is optimizer]
    elsewhere = {p.tensor for p in job.table.params} - {shard.param.tensor for shard in shards}
    groups = {id(g): g for each in nested_optimizers(optimizer) for g in each.param_groups}.values()
    lists, looks = [group["params"] for group in groups], list[bool]()
    try:
        for group in groups:
            group["params"] = _WatchedList(
                [p for p in group["params"] if p not in elsewhere], looks
            )
        with weights_for(shards, job.shards) as weights, holding(optimizer, weights):
            looks.clear()
            result = method()
            has_looked = bool(looks)
    finally:
        for group, tensors in zip(groups, lists, strict=True):
            group["params"] = tensors
    if has_looked:
        job.publish()
    return result


class _WatchedList(list[torch.Tensor]):
    """Notes whether a method goes through its parameters, which is the same on all ranks."""

    def __init__(self, tensors: list[torch.Tensor], looks: list[bool]) -> None:
        super().__init__(tensors)
        self._looks = looks

    def __iter__(self) -> Iterator[torch.Tensor]:
        self._looks.append(True)
        return super().__iter__()
