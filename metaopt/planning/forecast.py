"""What a strategy would do with a model on a cluster that need not exist."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt.errors import MetaoptError
from metaopt.options.typed import suggest
from metaopt.planning.plan import Plan, make_plan
from metaopt.plugin.context import Context
from metaopt.plugin.footprint import Footprint
from metaopt.runtime import preflight
from metaopt.strategy import DistributedStrategy

_OPTIMIZERS = {
    name.lower(): found
    for name, found in vars(torch.optim).items()
    if isinstance(found, type) and issubclass(found, Optimizer) and found is not Optimizer
}


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    footprint: Footprint

    def to_dict(self) -> dict[str, Any]:
        plan, footprint, context = self.plan, self.footprint, self.plan._innermost()
        return {
            "version": 1,
            "ranks": context.world_size,
            "nodes": len(set(context.hosts)),
            "device": context.device_type,
            "trainable_parameters": footprint.elements,
            "optimizer": [each.__name__ for each in context.optimizer_classes],
            "applied": plan.applied,
            "disabled": dict(plan.disabled),
            "chosen": dict(plan.chosen),
            "suggested": dict(plan.suggested),
            "strategy": plan.strategy._in_use(),
            "memory_per_rank": {
                part: round(getattr(footprint, part))
                for part in ("weights", "gradients", "state", "buffers")
            },
            "sent_per_rank_and_update": {
                kind: {"inside_nodes": round(inside), "between_nodes": round(between)}
                for kind, (inside, between) in footprint.traffic.items()
            },
        }

    def __str__(self) -> str:
        facts, traffic = self.to_dict(), dict(self.footprint.traffic)
        memory = facts["memory_per_rank"] | {"total": sum(facts["memory_per_rank"].values())}
        traffic["total"] = [sum(sizes[side] for sizes in traffic.values()) for side in (0, 1)]
        lines = [str(self.plan), "", f"{facts['trainable_parameters']:,} trainable parameters", ""]
        lines.append("Memory on each rank, without activations:")
        lines += [f"  {part:<11}  {_size(size):>12}" for part, size in memory.items()]
        if 0 < (limit := self.plan._innermost().memory) < memory["total"]:
            lines.append(f"  That does not fit in {_size(limit)}.")
        lines += ["", "Sent by each rank for an update:", f"{'':15}inside nodes  between nodes"]
        lines += [f"  {k:<11}  {_size(a):>12}  {_size(b):>13}" for k, (a, b) in traffic.items()]
        return "\n".join(lines)


def forecast(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    strategy: DistributedStrategy,
    *,
    hosts: Sequence[str],
    device_type: str,
    memory: int = 0,
) -> Forecast:
    device = torch.device(device_type)
    plan = make_plan(
        Context.of(model, optimizers, strategy, hosts=hosts, device=device, memory=memory)
    )
    inside = plan._innermost()
    footprint = Footprint(
        model,
        optimizers,
        plan._parallelism(),
        hosts=hosts,
        replicas=inside.replicas,
        device_type=device_type,
        micro_batches=inside.micro_batches,
    )
    for member, context in reversed(plan._stack):
        member.estimate(footprint, context)
    return Forecast(plan, footprint)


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


def _size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
