"""The table of how each pair of toggles combines. The planner answers for every cell."""

import dataclasses
import itertools
import re
import string

import torch
from torch import nn

import metaopt
from metaopt.planning.plan import make_plan
from metaopt.plugin import registry

RANKS = 16
CONFIGS = {
    "tensor_parallel": {"plan": {"*.up": "colwise", "*.down": "rowwise"}},
    "expert_parallel": {"experts": ["Experts"]},
    "compile": {"backend": "eager"},  # It needs no compiler on the machine that makes the page.
}


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.empty(4, 16, 16))

    def forward(self, tokens, indices, weights):
        raise NotImplementedError


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down, self.experts = nn.Linear(16, 16), nn.Linear(16, 16), Experts()

    def forward(self, x):
        raise NotImplementedError


def probe() -> nn.Module:
    """A model to which every toggle applies. It is only planned for, and never runs."""
    with torch.device("meta"):
        return nn.Sequential(nn.BatchNorm1d(16), Block(), Block())


def fields_of(*names: str) -> dict:
    fields = dict.fromkeys(names, True)
    return fields | {f"{name}_configs": CONFIGS[name] for name in names if name in CONFIGS}


def plan_for(strategy: metaopt.DistributedStrategy, optimizer_class: type, ranks: int):
    model = probe()
    matrices = [
        p for p in model.parameters() if p.ndim == 2 or optimizer_class is not torch.optim.Muon
    ]
    context = metaopt.Context.of(
        model, [optimizer_class(matrices)], strategy, hosts="a" * ranks, device=torch.device("cpu")
    )
    return make_plan(dataclasses.replace(context, elastic_replicas=2))


def obstacle(*names: str) -> str | None:
    """Why these toggles don't all apply."""
    strategy = metaopt.DistributedStrategy(**fields_of(*names))
    for name in names:
        if registry.names()[name].tier == "replica":
            setattr(strategy, f"{name}_configs", {"replica_size": RANKS // 2})
    plan = plan_for(strategy, torch.optim.AdamW if "lamb" in names else torch.optim.SGD, RANKS)
    return next((f"`{name}` is left out: {why}" for name, why in plan.disabled.items()), None)


def table() -> list[str]:
    members, notes = registry.members(), {"One tier holds only one of them.": "T"}
    cells = {}
    for one, other in itertools.combinations(members, 2):
        if one.tier == other.tier and one.tier in registry.EXCLUSIVE_TIERS:
            cell = "T"
        elif reason := obstacle(one.name, other.name):
            reason = re.sub(
                r"^`\w+` is left out: with it, (\w+) can't be applied", r"`\1` is left out", reason
            )
            cell = notes.setdefault(reason, string.ascii_lowercase[len(notes) - 1])
        else:
            cell = "✓"
        cells[one, other] = cells[other, one] = cell
    numbers = range(1, len(members) + 1)
    lines = [
        f"| Toggle | Tier | {' | '.join(map(str, numbers))} |",
        "|---|---|" + ":-:|" * len(members),
    ]
    for number, one in zip(numbers, members, strict=True):
        row = " | ".join(cells.get((one, other), "") for other in members)
        lines.append(f"| {number} [`{one.name}`](#{one.name}) | `{one.tier}` | {row} |")
    return [*lines, "", *(f"- **{mark}**: {reason}" for reason, mark in notes.items())]
