"""Writes the pages that are made from the code. `make docs` runs it."""

import itertools
from pathlib import Path

import torch

from metaopt import Context, DistributedStrategy
from metaopt.planning.catalogue import catalogue
from metaopt.planning.plan import make_plan
from metaopt.plugin import registry


def options_page() -> str:
    lines = [
        "# Options",
        "",
        "<!-- Made by `make docs` from each meta-optimizer's `Config`. Edit that instead. -->",
        "",
        "`strategy.NAME` turns a meta-optimizer on, and `strategy.NAME_configs` holds its options.",
        "They are listed from the outside of a stack to the inside. The formulas are in",
        "[Mathematics](mathematics.md). `metaopt list` prints the same, plugins included.",
    ]
    entries = catalogue()
    lines += ["", "| Name | Tier | Never stacks with |", "|---|---|---|"]
    for entry in entries:
        clashes = ", ".join(f"`{name}`" for name in entry["clashes_with"])
        lines.append(f"| `{entry['name']}` | `{entry['tier']}` | {clashes} |")
    lines += ["", "[Engines](engines.md) has the limits that depend on the stage or the optimizer."]
    for entry in entries:
        facts = [entry["summary"], *["On by default."] * entry["on_by_default"]]
        facts += [f"Also answers to `{alias}`." for alias in entry["aliases"]]
        lines += ["", f"## `{entry['name']}`", "", *facts, ""]
        lines += ["| Option | Default | Values | Meaning |", "|---|---|---|---|"]
        for key, option in entry["options"].items():
            default, values, meaning = option.values()
            lines.append(f"| `{key}` | `{default!r}` | {values} | {meaning} |")
    return "\n".join(lines) + "\n"


SGD = torch.optim.SGD
FEATURES = {
    **{
        f"`{member.name}`": ({member.name: True}, SGD)
        for member in registry.members()
        if member.tier not in ("parallel", "replica")
    },
    "`lamb`": ({"lamb": True}, torch.optim.AdamW),
    "`amp` with halved weights": ({"amp": True, "amp_configs": {"mode": "master"}}, SGD),
    "The `replica` tier": ({"bmuf": True, "bmuf_configs": {"replica_size": 2}}, SGD),
    "`sharding_degree`": ({"sharding_configs": {"sharding_degree": 2}}, SGD),
    "`offload`": ({"sharding_configs": {"offload": True}}, SGD),
    "An elementwise optimizer, such as AdamW": ({}, torch.optim.AdamW),
    "A per-tensor optimizer, such as Muon": ({}, torch.optim.Muon),
    "An undeclared optimizer": ({}, type("MyOptimizer", (SGD,), {})),
}


def refusals(engine: str, stage: int, fields: dict, optimizer_class: type) -> list[str]:
    strategy = DistributedStrategy(engine=engine, sharding=stage > 0, **fields)
    strategy.sharding_configs = {"stage": max(stage, 1)}
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, False, "meta") for _ in range(2)))
    optimizers = [optimizer_class(model.parameters())]
    context = Context.of(model, optimizers, strategy, hosts="aaaa", device=torch.device("cpu"))
    return [f"`{name}` is left out: {why}" for name, why in make_plan(context).disabled.items()]


def engines_page() -> str:
    columns = list(itertools.product(["native", "deepspeed"], range(4)))
    lines = [
        "# What each engine and stage accepts",
        "",
        "<!-- Made by `make docs`, which asks the planner about every cell. -->",
        "",
        "Stage 0 is `sharding` turned off. [Sharding](sharding.md) has the limits that depend on",
        "the model or the loop.",
        "",
        "| | " + " | ".join(f"{engine} {stage}" for engine, stage in columns) + " |",
        "|---|" + ":-:|" * len(columns),
    ]
    notes: dict[str, int] = {}
    for label, (fields, optimizer_class) in FEATURES.items():
        cells = []
        for engine, stage in columns:
            reasons = refusals(engine, stage, fields, optimizer_class)
            numbers = [str(notes.setdefault(reason, len(notes) + 1)) for reason in reasons]
            cell = f"no ({', '.join(numbers)})" if numbers else "yes"
            cells.append("–" if stage == 0 and "sharding_configs" in fields else cell)
        lines.append(f"| {label} | {' | '.join(cells)} |")
    return "\n".join([*lines, "", *(f"{n}. {reason}" for reason, n in notes.items())]) + "\n"


PAGES = {"options.md": options_page, "engines.md": engines_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page(), encoding="utf-8")
