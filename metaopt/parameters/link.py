"""Leads from a composed model to what `full_state_dict` needs, with no optimizer at hand."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from metaopt.errors import CheckpointError
from metaopt.parameters.master_weights import recast
from metaopt.parameters.shard_set import PreciseWeight
from metaopt.topology import Topology

_ATTRIBUTE = "_metaopt_link"


@dataclass(eq=False)
class Link:
    """It is a strong reference: if the collector could end it, ranks would disagree on when."""

    topology: Topology
    precise_weights: Callable[[], dict[torch.Tensor, PreciseWeight]]
    is_transformed: bool
    """Whether a member has added, replaced or removed parameters, which can't be undone."""
    elastic_job: Any = None
    """Under `elastic`, the running `Job`, through which an export reaches the other replicas."""
    composition: Any = None
    """The `Composition` that a further optimizer of the model joins."""
    is_partly_loaded: bool = False
    """Whether a load has failed after it had begun to write the weights."""
    spare_bytes: Callable[[], float] = float
    """What training leaves of a rank's memory between steps, if weights are sharded."""
    publications: int = 0
    """How often the stack has given the model new weights, so that a copy knows its age."""

    def require_whole(self) -> None:
        if self.is_partly_loaded:
            raise CheckpointError(
                "The last load failed half-way and left the run partly loaded, so it can't be "
                "trained, saved or exported. Load a checkpoint again."
            )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A copy of the model is not composed.

    def attach(self, model: nn.Module) -> None:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:  # Others may be shared.
                vars(module)[_ATTRIBUTE] = self


def links_of(model: nn.Module) -> dict[Link, list[nn.Module]]:
    """Each with its modules. The parts of a model may have been composed one by one."""
    links: dict[Link, list[nn.Module]] = {}
    for module in model.modules():
        if link := vars(module).get(_ATTRIBUTE):
            links.setdefault(link, []).append(module)
    return links


def precise_weights(model: nn.Module) -> dict[torch.Tensor, PreciseWeight]:
    """The way to full precision, for each parameter that is stored in half precision."""
    return {p: weight for link in links_of(model) for p, weight in link.precise_weights().items()}


def unlink(model: nn.Module) -> None:
    """Collective. Give a model that was composed before its full precision back."""
    precise = precise_weights(model)
    for parameter in model.parameters():
        if parameter in precise:
            recast(parameter, precise[parameter].gather())
    for module in model.modules():
        vars(module).pop(_ATTRIBUTE, None)
