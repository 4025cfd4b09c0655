"""What a strategy would do with a model on a cluster that need not exist."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt.planning.peak import BatchShape, Peak, Stage
from metaopt.planning.plan import Plan, make_plan
from metaopt.planning.timing import NO_TIMING, Timing
from metaopt.plugin.context import Context
from metaopt.plugin.footprint import Footprint
from metaopt.strategy import DistributedStrategy, fields_in_use
from metaopt.topology import AXES

_PARTS = ("weights", "gradients", "state", "buffers")


class Remedy(NamedTuple):
    """Changes to a job that does not fit, and the bytes that a rank needs with them."""

    settings: Sequence[str]
    """As `metaopt launch --set` takes them."""
    batch: BatchShape | None
    needed: float


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    footprint: Footprint
    peak: Peak | None = None
    remedy: Remedy | None = None
    """If even this does not fit, it is all that there was to try."""
    timing: Timing | None = None

    @property
    def needed(self) -> float:
        """Bytes. Without a `peak`, activations are left out."""
        if self.peak is not None:
            return self.peak.total
        return float(sum(getattr(self.footprint, part) for part in _PARTS))

    def to_dict(self) -> dict[str, Any]:
        plan, footprint, context = self.plan, self.footprint, self.plan.innermost()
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
            "strategy": fields_in_use(plan.strategy),
            "memory_per_rank": {part: round(getattr(footprint, part)) for part in _PARTS},
            "activations_per_rank": self.peak and round(self.peak.activations),
            "peak_memory_per_rank": self.peak and round(self.peak.total),
            "stages": self.peak and [stage._asdict() for stage in self.peak.stages],
            "layout": {axis: context.axis_size(axis) for axis in (*AXES, "expert")},
            "fits": self.needed <= context.memory if context.memory else None,
            "remedy": self.remedy
            and {
                "set": list(self.remedy.settings),
                "batch_size": self.remedy.batch and self.remedy.batch.size,
                "memory_per_rank": round(self.remedy.needed),
                "fits": self.remedy.needed <= context.memory,
            },
            "sent_per_rank_and_update": {
                kind: {"inside_nodes": round(inside), "between_nodes": round(between)}
                for kind, (inside, between) in footprint.traffic.items()
            },
            **(self.timing.to_dict() if self.timing else NO_TIMING),
        }

    def __str__(self) -> str:
        facts, traffic = self.to_dict(), dict(self.footprint.traffic)
        memory = facts["memory_per_rank"] | {"total": sum(facts["memory_per_rank"].values())}
        traffic["total"] = [sum(sizes[side] for sizes in traffic.values()) for side in (0, 1)]
        lines = [str(self.plan), "", f"{facts['trainable_parameters']:,} trainable parameters", ""]
        lines.append("Memory on each rank, without activations:")
        lines += [f"  {part:<11}  {_size(size):>12}" for part, size in memory.items()]
        if (peak := self.peak) is not None:
            lines += ["", f"Memory on each rank, training on {peak.batch}:"]
            lines.append(f"  {'activations':<11}  {_size(peak.activations):>12}")
            lines.append(f"  {'peak of all':<11}  {_size(peak.total):>12}")
        lines += [f"  {line}" for line in self._verdict()]
        if peak and peak.stages:
            lines += [
                "",
                f"{'Along the pipeline:':<20}{''.join(f'{f:>13}' for f in Stage._fields)}",
            ]
            for rank, stage in enumerate(peak.stages):
                lines.append(f"  rank {rank:<13}{''.join(f'{_size(n):>13}' for n in stage)}")
        lines += ["", "Sent by each rank for an update:", f"{'':15}inside nodes  between nodes"]
        lines += [f"  {k:<11}  {_size(a):>12}  {_size(b):>13}" for k, (a, b) in traffic.items()]
        return "\n".join([*lines, *(["", str(self.timing)] if self.timing else [])])

    def _verdict(self) -> list[str]:
        limit, remedy = self.plan.innermost().memory, self.remedy
        if not 0 < limit < self.needed:
            return [f"That fits in {_size(limit)}."] if limit and self.peak else []
        lines = [f"That does not fit in {_size(limit)}."]
        if remedy is None:
            return lines
        changes = [" ".join(f"--set {setting}" for setting in remedy.settings)]
        if self.peak and remedy.batch != self.peak.batch:
            changes.append(str(remedy.batch))
        change = " and ".join(filter(None, changes))
        if remedy.needed <= limit:
            return [*lines, f"It would, at {_size(remedy.needed)}, with {change}"]
        more = "Add ranks, or split the model with tensor_parallel or pipeline."
        least = [f"It still takes {_size(remedy.needed)} with {change}"] if change else []
        return [*lines, *least, more]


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
    return Forecast(plan, footprint_of(plan, optimizers))


def footprint_of(plan: Plan, optimizers: Sequence[Optimizer], probes: bool = True) -> Footprint:
    """Unless it `probes`, it runs no optimizer, and takes each to have Adam's two moments."""
    inside = plan.innermost()
    sizes: dict[torch.Tensor, int] = {}
    experts: set[torch.Tensor] = set()
    for member, context in plan.stack:
        own, claim = member.local_sizes(context), member.claim_axis(context)
        sizes |= {p: min(size, sizes.get(p, size)) for p, size in own.items()}
        experts.update(own if claim and claim[0] == "expert" else ())
    footprint = Footprint(
        inside.model,
        optimizers,
        plan.reducer_settings(),
        hosts=inside.hosts,
        grid=inside.grid,
        local_sizes=sizes,
        experts=experts,
        device_type=inside.device_type,
        micro_batches=inside.micro_batches,
        passes=inside.passes,
        autocasts="amp" in plan.applied and "compile" not in plan.applied,
        probes=probes,
    )
    for member, context in reversed(plan.stack):
        member.estimate(footprint, context)
    return footprint


def _size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
