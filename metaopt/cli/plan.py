"""`metaopt plan` and `metaopt list`."""

import argparse
import json
import math
import textwrap
from collections.abc import Callable
from typing import TypeVar

from metaopt.cli import Commands
from metaopt.errors import MetaoptError, StrategyError

MAX_RANKS = 2**17

Number = TypeVar("Number", int, float)


def add_commands(commands: Commands) -> None:
    plan = commands.add_parser("plan", help="show the stack, memory and traffic, with no cluster")
    plan.add_argument("strategy", metavar="FILE_OR_PRESET")
    plan.add_argument(
        "--model",
        required=True,
        metavar="MODULE:FACTORY",
        help="a function that returns the model, or (model, optimizer); it runs on the meta device",
    )
    plan.add_argument("--nodes", type=_positive(int), default=1, metavar="N")
    plan.add_argument("--procs-per-node", type=_positive(int), default=1, metavar="N")
    plan.add_argument(
        "--optimizer", metavar="NAME", help="one of torch's (default: AdamW, or SGD if it needs it)"
    )
    plan.add_argument(
        "--device", type=str.lower, choices=["cpu", "cuda"], help="default: what this machine has"
    )
    plan.add_argument(
        "--memory-gb", type=_positive(float), default=0, metavar="GB", help="of one rank, for auto"
    )
    plan.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    plan.set_defaults(run=_plan)

    listing = commands.add_parser("list", help="show the meta-optimizers and their options")
    listing.add_argument("names", nargs="*", metavar="NAME", help="default: all of them")
    listing.add_argument("--json", action="store_true", help="print JSON")
    listing.set_defaults(run=_list)


def _positive(kind: Callable[[str], Number]) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, but is {text}")
        return kind(text)

    return number


def _plan(args: argparse.Namespace) -> None:
    if (ranks := args.nodes * args.procs_per_node) > MAX_RANKS:
        raise MetaoptError(f"A plan can have {MAX_RANKS:,} ranks, but this one has {ranks:,}.")
    import torch

    from metaopt.planning.forecast import forecast
    from metaopt.runtime import factory
    from metaopt.strategy import DistributedStrategy

    strategy = DistributedStrategy.load(args.strategy)
    model, own = factory.build_on_meta(args.model)
    if own and args.optimizer:
        raise MetaoptError(f"{args.model} returns an optimizer. Leave out --optimizer.")
    names = [args.optimizer] if args.optimizer else ["AdamW", "SGD"]
    forecasts, errors = [], []
    for optimizers in [own] if own else ([factory.optimizer_named(n, model)] for n in names):
        try:
            forecasts.append(
                forecast(
                    model,
                    optimizers,
                    strategy,
                    hosts=[str(rank // args.procs_per_node) for rank in range(ranks)],
                    device_type=args.device or ("cuda" if torch.cuda.is_available() else "cpu"),
                    memory=int(args.memory_gb * 1e9),
                )
            )
        except StrategyError as error:
            errors.append(error)
    if not forecasts:
        raise errors[0]
    best = min(forecasts, key=lambda forecast: len(forecast.plan.disabled))
    print(json.dumps(best.to_dict(), indent=2, default=repr) if args.json else best)


def _list(args: argparse.Namespace) -> None:
    from metaopt.options.typed import suggest
    from metaopt.planning.catalogue import catalogue

    entries = catalogue()
    known = {name: entry for entry in entries for name in (entry["name"], *entry["aliases"])}
    for name in args.names:
        if name.lower() not in known:
            raise MetaoptError(f"There is no meta-optimizer {name!r}. {suggest(name, known)}")
    entries = [known[name.lower()] for name in args.names] or entries
    if args.json:
        print(json.dumps(entries, indent=2, default=repr))
        return
    for entry in entries:
        but = f" but {', '.join(entry['clashes_with'])}" if entry["clashes_with"] else ""
        lines = [entry["summary"], f"Stacks with all{but}."]
        lines += [f"{k} = {o['default']!r}: {o['meaning']}" for k, o in entry["options"].items()]
        print(f"{entry['name']} ({entry['tier']} tier)")
        for line in lines:
            print(textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="      "))
        print()
