"""Writes the pages that are made from the code. `make docs` runs it."""

import ast
import functools
import inspect
import itertools
import re
import textwrap
from pathlib import Path

import torch

import metaopt
from docs import pairs
from metaopt import DistributedStrategy, plugin
from metaopt.model.split.tensor import Followed
from metaopt.planning.catalogue import catalogue
from metaopt.planning.plan import Plan
from metaopt.plugin import registry
from metaopt.runtime.verify import Report
from metaopt.runtime.watch.report import TimeReport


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
    lines += ["", "A tick means that both toggles apply, with their default options.", ""]
    lines += pairs.table()
    lines += ["", "[Engines](engines.md) has the limits that depend on the stage or the optimizer."]
    for entry in catalogue():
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
        f"`{member.name}`": (pairs.fields_of(member.name), SGD)
        for member in registry.members()
        if member.tier not in ("parallel", "replica")
    },
    "`lamb`": ({"lamb": True}, torch.optim.AdamW),
    "`amp` with half-precision weights": ({"amp": True, "amp_configs": {"mode": "master"}}, SGD),
    "The `replica` tier": ({"bmuf": True, "bmuf_configs": {"replica_size": 2}}, SGD),
    "`sharding_degree`": ({"sharding_configs": {"sharding_degree": 2}}, SGD),
    "`offload`": ({"sharding_configs": {"offload": True}}, SGD),
    "An elementwise optimizer, such as AdamW": ({}, torch.optim.AdamW),
    "A per-tensor optimizer, such as Muon": ({}, torch.optim.Muon),
    "An undeclared optimizer": ({}, type("MyOptimizer", (SGD,), {})),
}


def verdict(engine: str, stage: int, fields: dict, optimizer_class: type) -> tuple[str, list[str]]:
    """The word for a cell, and the planner's reasons."""
    strategy = DistributedStrategy(engine=engine, sharding=stage > 0, **fields)
    strategy.sharding_configs = {"stage": max(stage, 1)}
    try:
        plan = pairs.plan_for(strategy, optimizer_class, ranks=4)
    except metaopt.StrategyError as error:
        return "error", [str(error)]
    if plan.disabled:
        return "no", [f"`{name}` is left out: {why}" for name, why in plan.disabled.items()]
    if plan.lowered:
        reasons = [f"`{name}` {why}" for name, why in plan.lowered.items()]
        return f"stage {plan.strategy.sharding_configs['stage']}", reasons
    return "yes", []


def engines_page() -> str:
    columns = list(itertools.product(["native", "deepspeed"], range(4)))
    lines = [
        "# What each engine and stage accepts",
        "",
        "<!-- Made by `make docs`, which asks the planner about every cell. -->",
        "",
        "Stage 0 is `sharding` turned off. [Sharding](sharding.md) has the limits that depend on",
        "the model or the loop. With *no*, a toggle is left out. With *stage N*, sharding falls",
        "back to that stage. Both come with a warning, or under `strict` are a `StrategyError`.",
        "",
        "| | " + " | ".join(f"{engine} {stage}" for engine, stage in columns) + " |",
        "|---|" + ":-:|" * len(columns),
    ]
    notes: dict[str, int] = {}
    for label, (fields, optimizer_class) in FEATURES.items():
        cells = []
        for engine, stage in columns:
            word, reasons = verdict(engine, stage, fields, optimizer_class)
            numbers = [str(notes.setdefault(reason, len(notes) + 1)) for reason in reasons]
            cell = f"{word} ({', '.join(numbers)})" if numbers else word
            cells.append("–" if stage == 0 and "sharding_configs" in fields else cell)
        lines.append(f"| {label} | {' | '.join(cells)} |")
    return "\n".join([*lines, "", *(f"{n}. {reason}" for reason, n in notes.items())]) + "\n"


EXPORTED = {*metaopt.__all__, *plugin.__all__}

MEMBERS = {
    "Cluster": "rank world_size local_rank local_world_size device launcher is_main "
    "data_rank data_size replaying print barrier mean gather sampler batch_sampler iterate",
    "ComposedOptimizer": "param_groups state ...",
    "MetaOptimizer": "inner config context job ...",
    "Plan": "applied disabled lowered chosen suggested initialised unused fallbacks strategy",
    "Report": "updates tolerance differing problems unchecked",
    "Refusal": "reason",
    "Context": "strategy model optimizer_class optimizer_classes groups parameter_shapes members "
    "needs needed_by skips_nonfinite scatters_gradients micro_batches has_blocks device_type "
    "has_bfloat16 fast_half_dtypes hosts data_hosts world_size replica_size axis_size reducer "
    "model_bytes trainable_bytes memory "
    "share_of_memory unknown_module why_one_rank more_ranks data_ranks passes elastic_replicas "
    "is_elastic usable_memory",
    "Group": "rank size device all_reduce broadcast gather_objects largest gather_rows start_send "
    "start_receive exchange has_real_peers",
    "HalfWeights": "dtype keep_fp32 masters spared_modules parameters",
    "Param": "name tensor optimizer shape numel group trainable",
    "Piece": "",
    "Rows": "count obstacle select",
    "Shard": "name shape param group weight gradient state piece",
    "SplitAxis": "name group rank size",
    "SplitTensor": "local resolved full_tensor whole_along",
    "WrappedForward": "module slot toggle without remove",
}
"""The public members of a class. `...`, the default, is all its own that have a docstring."""

MADE_BY_USERS = {
    "Checkpoints",
    "DistributedStrategy",
    "HalfWeights",
    "Refusal",
    "SplitAxis",
    "WrappedForward",
}
"""The classes whose constructor is public."""

STRATEGY = "In annotations, a `DistributedStrategy`."
SLOTS = "The places for a `WrappedForward`, from the outside in. A later one wraps an earlier."


@functools.cache
def definition(thing) -> ast.stmt:
    return ast.parse(inspect.getsource(thing)).body[0]


def docstring(node: ast.ClassDef | ast.FunctionDef) -> str:
    return ast.get_docstring(node) or ""


def signature(node: ast.FunctionDef) -> str:
    arguments = re.sub(r"^(self|cls)(, /)?(, |$)", "", ast.unparse(node.args))
    result = ast.unparse(node.returns) if node.returns else "None"
    return f"{node.name}({arguments})" + ("" if result == "None" else f" -> {result}")


def declared_in(body: list[ast.stmt], prefix: str = "") -> dict[str, tuple[str, str]]:
    """The heading and the docstring of each name that these statements define."""
    found = {}
    for node, after in itertools.pairwise([*body, None]):
        if isinstance(node, ast.ClassDef):
            found[node.name] = f"class {node.name}", docstring(node)
        elif isinstance(node, ast.FunctionDef):
            decorators, heading = " ".join(map(ast.unparse, node.decorator_list)), signature(node)
            if "property" in decorators:
                heading = f"{node.name}: {ast.unparse(node.returns)}"
            elif "classmethod" in decorators:
                heading = f"classmethod {heading}"
            if not decorators.endswith(".setter"):
                found[node.name] = heading, docstring(node)
            if node.name == "__init__":
                found = declared_in(node.body, "self.") | found
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            if target.startswith(prefix):
                name = target.removeprefix(prefix)
                heading = name if prefix else re.sub(r" = field\(.*", "", ast.unparse(node))
                is_text = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
                found[name] = heading, inspect.cleandoc(after.value.value) if is_text else ""
    return found


def declared(cls: type) -> dict[str, tuple[str, str]]:
    """What a class defines, with what it has from bases that are not public themselves."""
    found = {}
    for each in reversed(cls.__mro__):
        is_private = each.__module__.startswith("metaopt.") and each.__name__ not in plugin.__all__
        if each is cls or (is_private and (each in cls.__bases__ or each is Followed)):
            for name, (heading, doc) in declared_in(definition(each).body).items():
                found[name] = heading, doc or found.get(name, ("", ""))[1]
    return found


def public_members(cls: type) -> list[str]:
    documented = [name for name, (_, doc) in declared(cls).items() if doc and name[0] != "_"]
    words = MEMBERS.get(cls.__name__, "...").split()
    return list(
        dict.fromkeys(n for word in words for n in (documented if word == "..." else [word]))
    )


def prose(doc: str) -> str:
    """A docstring as Markdown. Its indented blocks are code there too, but `Args` is a list."""
    text, _, arguments = doc.partition("Args:\n")
    return text + re.sub(r"(?m)^(\w+):", r"- `\1`:", textwrap.dedent(arguments))


def item(heading: str, doc: str) -> str:
    return f"- `{heading}`" + (f"<br>\n{textwrap.indent(prose(doc), '  ')}" if doc else "")


def entry(name: str, thing) -> list[str]:
    lines = ["", f"### `{name}`", ""]
    if name == "Strategy":
        return [*lines, STRATEGY]
    if name == "SLOTS":
        return [*lines, SLOTS, "", *(item(*slot) for slot in thing.items())]
    if inspect.ismodule(thing):
        exported = [definition(getattr(thing, each)) for each in getattr(thing, "__all__", ())]
        functions = declared_in(exported or ast.parse(inspect.getsource(thing)).body).items()
        return [*lines, thing.__doc__.strip(), "", *(item(*f) for n, f in functions if n[0] != "_")]
    node = definition(thing)
    doc = prose(docstring(node))
    if not inspect.isclass(thing):
        return [*lines, f"`{signature(node)}`", "", doc]
    members = declared(thing)
    if name in MADE_BY_USERS:
        fields = ", ".join(f"{key}: {kind}" for key, kind in inspect.get_annotations(thing).items())
        made = members.get("__init__", [f"__init__({fields})"])[0]
        lines += [f"`{made.replace('__init__', name)}`", ""]
    if bases := [b.__name__ for b in thing.__bases__ if b.__name__ in EXPORTED]:
        lines += [f"Derives from [`{bases[0]}`](#{bases[0].lower()}).", ""]
    items = [item(*members[member]) for member in public_members(thing)]
    return [*lines, doc, *[""] * bool(items), *items]


def sections() -> dict[str, dict]:
    """Each public name once, under the module from which it is usually imported."""
    extension = {name: getattr(plugin, name) for name in plugin.__all__}
    main = {name: getattr(metaopt, name) for name in metaopt.__all__ if name not in extension}
    results = {"Plan": Plan, "Report": Report, "TimeReport": TimeReport}
    return {"`metaopt`": main, "What `metaopt` returns": results, "`metaopt.plugin`": extension}


def api_page() -> str:
    both = ", ".join(f"`{name}`" for name in metaopt.__all__ if name in plugin.__all__)
    lines = [
        "# API reference",
        "",
        "<!-- Made by `make docs` from the docstrings. Edit those instead. -->",
        "",
        "A class's public members are those listed here and under its bases. Its other members may",
        "change, and so may its constructor unless that is shown. *Collective* means that every",
        "rank must make the call. [Plugins](plugins.md) shows how to use `metaopt.plugin`.",
        f"Both modules export {both}.",
    ]
    for title, things in sections().items():
        names = sorted(things)
        lines += ["", f"## {title}", "", ", ".join(f"[`{n}`](#{n.lower()})" for n in names)]
        lines += [line for name in names for line in entry(name, things[name])]
    return "\n".join(lines) + "\n"


PAGES = {"options.md": options_page, "engines.md": engines_page, "api.md": api_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page(), encoding="utf-8")
