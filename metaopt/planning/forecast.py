"""What a strategy would do with a model on a cluster that need not exist."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt.planning.plan import Plan, make_plan
from metaopt.plugin.context import Context
from metaopt.plugin.footprint import Footprint
from metaopt.strategy import DistributedStrategy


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
        plan._settings(),
        hosts=hosts,
        grid=inside.grid,
        local_sizes={p: n for m, at in plan._stack for p, n in m.local_sizes(at).items()},
        device_type=device_type,
        micro_batches=inside.micro_batches,
    )
    for member, context in reversed(plan._stack):
        member.estimate(footprint, context)
    return Forecast(plan, footprint)


def _size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
