"""What a strategy would do with a model on a cluster that need not exist."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from metaopt.planning.cost import PARTS, Cost
from metaopt.planning.peak import BatchShape, Peak, Stage
from metaopt.planning.plan import Plan
from metaopt.planning.timing import NO_TIMING, Timing
from metaopt.strategy import fields_in_use
from metaopt.topology import AXES


class Remedy(NamedTuple):
    """Changes to a job that does not fit, and the bytes that a rank needs with them."""

    settings: Sequence[str]
    """As `metaopt launch --set` takes them."""
    batch: BatchShape | None
    needed: float = 0.0
    nodes: int | None = None
    """If the job needs more."""
    eight_bit_state: bool = False
    lora: int | None = None
    """The rank of adapters that are trained in the place of the model."""

    def to_dict(self, memory: float) -> dict[str, Any]:
        return {
            "set": list(self.settings),
            "batch_size": self.batch and self.batch.size,
            "nodes": self.nodes,
            "eight_bit_state": self.eight_bit_state,
            "lora": self.lora,
            "memory_per_rank": round(self.needed),
            "fits": self.needed <= memory,
        }


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    cost: Callable[[], Cost]
    """It rehearses at its first call."""
    peak: Peak | None = None
    remedy: Remedy | None = None
    """If even this does not fit, it is all that there was to try."""
    alternatives: Sequence[Remedy] = ()
    """Other ways to fit, if no mild settings will do. Those that keep the result come first."""
    timing: Timing | None = None

    @property
    def needed(self) -> float:
        """Bytes. Without a `peak`, activations are left out."""
        if self.peak is not None:
            return self.peak.total
        return self.cost().total

    @property
    def traffic(self) -> dict[str, list[float]]:
        context = self.plan.innermost()
        return self.cost().traffic(context.hosts, context.device_type)

    def to_dict(self) -> dict[str, Any]:
        plan, context = self.plan, self.plan.innermost()
        return {
            "version": 1,
            "ranks": context.world_size,
            "nodes": len(set(context.hosts)),
            "device": context.device_type,
            "trainable_parameters": sum(each.numel() for each in context.parameter_shapes.values()),
            "optimizer": [each.__name__ for each in context.optimizer_classes],
            "applied": plan.applied,
            "disabled": dict(plan.disabled),
            "chosen": dict(plan.chosen),
            "suggested": dict(plan.suggested),
            "strategy": fields_in_use(plan.strategy),
            "memory_per_rank": {part: round(self.cost().held[part]) for part in PARTS},
            "activations_per_rank": self.peak and round(self.peak.activations),
            "peak_memory_per_rank": self.peak and round(self.peak.total),
            "stages": self.peak and [stage._asdict() for stage in self.peak.stages],
            "layout": {axis: context.axis_size(axis) for axis in (*AXES, "expert")},
            "fits": self.needed <= context.memory if context.memory else None,
            "remedy": self.remedy and self.remedy.to_dict(context.memory),
            "alternatives": [each.to_dict(context.memory) for each in self.alternatives],
            "sent_per_rank_and_update": {
                kind: {"inside_nodes": round(inside), "between_nodes": round(between)}
                for kind, (inside, between) in self.traffic.items()
            },
            **(self.timing.to_dict() if self.timing else NO_TIMING),
        }

    def __str__(self) -> str:
        facts, traffic = self.to_dict(), self.traffic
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
        if remedy.needed <= limit:
            lines.append(f"It would, at {_size(remedy.needed)}, with {self._in_words(remedy)}")
        elif change := self._in_words(remedy):
            lines.append(f"It still takes {_size(remedy.needed)} with {change}")
        if self.alternatives:
            lines.append("It would also fit:" if remedy.needed <= limit else "It would fit:")
        elif remedy.needed > limit:
            lines.append("Nothing that was tried makes it fit, not even more nodes.")
        return lines + [
            f"  at {_size(each.needed)}, with {self._in_words(each)}" for each in self.alternatives
        ]

    def _in_words(self, remedy: Remedy) -> str:
        per_node = (hosts := self.plan.innermost().hosts).count(hosts[0])
        changes = [
            remedy.nodes and f"{remedy.nodes} nodes ({remedy.nodes * per_node} ranks)",
            remedy.eight_bit_state and "metaopt.optim.AdamW(state_dtype=torch.int8)",
            remedy.lora and f"LoRA (--lora {remedy.lora})",
            " ".join(f"--set {setting}" for setting in remedy.settings),
            self.peak and remedy.batch != self.peak.batch and remedy.batch,
        ]
        return " and ".join(str(change) for change in changes if change)


def _size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
