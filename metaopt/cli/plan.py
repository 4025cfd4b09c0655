"""`metaopt plan` and `metaopt list`."""

import argparse
import json
import math
import textwrap
from collections.abc import Callable
from typing import TypeVar

from metaopt.cli import Commands
from metaopt.errors import MetaoptError

MAX_RANKS = 2**17
MAX_TOKENS = 2**24

Number = TypeVar("Number", int, float)


def add_commands(commands: Commands) -> None:
    plan = commands.add_parser("plan", help="show the stack, memory and traffic, with no cluster")
    plan.add_argument("strategy", metavar="FILE_OR_PRESET")
    plan.add_argument(
        "--model",
        required=True,
        metavar="MODEL",
        help="a Hugging Face name, folder or config.json; or MODULE:FACTORY, a function that "
        "returns the model or (model, optimizer)",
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
        "--memory-gb", type=_positive(float), default=0, metavar="GB", help="of one rank's device"
    )
    plan.add_argument(
        "--batch-size",
        type=_positive(int),
        metavar="N",
        help="rows of one rank's micro-batch; with it, activations are counted",
    )
    plan.add_argument("--sequence-length", type=_positive(int), metavar="N", help="tokens in a row")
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
    if (tokens := (args.batch_size or 1) * (args.sequence_length or 1)) > MAX_TOKENS:
        raise MetaoptError(f"A batch can have {MAX_TOKENS:,} tokens, but this one has {tokens:,}.")
    import torch

    from metaopt.planning.peak import BatchShape
    from metaopt.runtime.planner import Planner
    from metaopt.strategy import DistributedStrategy

    strategy = DistributedStrategy.load(args.strategy)
    planner = Planner(
        args.model,
        args.optimizer,
        hosts=[str(rank // args.procs_per_node) for rank in range(ranks)],
        device_type=args.device or ("cuda" if torch.cuda.is_available() else "cpu"),
        memory=int(args.memory_gb * 1e9),
    )
    has_batch = args.batch_size or args.sequence_length
    batch = BatchShape(args.batch_size or 1, args.sequence_length) if has_batch else None
    best = planner.answer(strategy, batch)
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
