"""`metaopt plan` and `metaopt list`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from metaopt.cli import Commands
from metaopt.errors import MetaoptError

if TYPE_CHECKING:
    from metaopt.planning.forecast import Forecast
    from metaopt.planning.hardware import Hardware
    from metaopt.planning.ranking import Ranking

MAX_RANKS = 2**17
MAX_TOKENS = 2**24
MAX_ROWS = 2**20

Number = TypeVar("Number", int, float)


def add_commands(commands: Commands) -> None:
    plan = commands.add_parser("plan", help="forecast memory and speed, with no cluster")
    plan.add_argument("strategy", metavar="FILE_OR_PRESET")
    plan.add_argument(
        "--model",
        required=True,
        metavar="MODEL",
        help="a Hugging Face name, folder or config.json; or MODULE:FACTORY, a function that "
        "returns the model or (model, optimizer)",
    )
    plan.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="change the strategy: sharding=true, sharding.stage=2",
    )
    plan.add_argument(
        "--lora", type=_positive(int), metavar="RANK", help="train adapters on all linear layers"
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
    plan.add_argument(
        "--hardware",
        metavar="NAME_OR_FILE",
        help="forecast the speed on a100-40gb, a100-80gb, h100, h200, or what metaopt doctor "
        "--save has measured",
    )
    plan.add_argument(
        "--node-gbps", type=_positive(float), metavar="GBPS", help="a node's link, in Gbit/s"
    )
    plan.add_argument("--search", action="store_true", help="find the fastest layouts that fit")
    plan.add_argument(
        "--global-batch-size", type=_positive(int), metavar="N", help="rows in an update"
    )
    plan.add_argument("--plot", type=Path, metavar="FILE", help="draw time and memory")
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
    _check(args)
    import torch

    from metaopt.launch.handover import apply_settings
    from metaopt.planning import plot
    from metaopt.planning.peak import BatchShape
    from metaopt.runtime.planner import Planner
    from metaopt.runtime.search import Search
    from metaopt.strategy import DistributedStrategy

    if args.plot:
        plot.check_target(args.plot)
    strategy, hardware = DistributedStrategy.load(args.strategy), _hardware(args)
    fixed, ranks = apply_settings(strategy, args.set), args.nodes * args.procs_per_node
    usual = hardware.device if hardware else "cuda" if torch.cuda.is_available() else "cpu"
    planner = Planner(
        args.model,
        args.optimizer,
        hosts=[str(rank // args.procs_per_node) for rank in range(ranks)],
        device_type=args.device or usual,
        memory=int(1e9 * (args.memory_gb or (hardware.memory_gb if hardware else 0))),
        hardware=hardware,
        lora=args.lora,
    )
    result: Forecast | Ranking
    if hardware and args.search:
        search = Search(
            planner, strategy, hardware, args.sequence_length, fixed=fixed, fill=args.memory_gb > 0
        )
        result = search.run(args.global_batch_size).after(args.set)
    else:
        has_batch = args.batch_size or args.sequence_length
        batch = BatchShape(args.batch_size or 1, args.sequence_length) if has_batch else None
        result = planner.answer(strategy, batch)
    print(json.dumps(result.to_dict(), indent=2, default=repr) if args.json else result)
    if args.plot:
        plot.plot(result, args.plot)


def _check(args: argparse.Namespace) -> None:
    if (ranks := args.nodes * args.procs_per_node) > MAX_RANKS:
        raise MetaoptError(f"A plan can have {MAX_RANKS:,} ranks, but this one has {ranks:,}.")
    if (tokens := (args.batch_size or 1) * (args.sequence_length or 1)) > MAX_TOKENS:
        raise MetaoptError(f"A batch can have {MAX_TOKENS:,} tokens, but this one has {tokens:,}.")
    if (args.global_batch_size or 1) > MAX_ROWS:
        raise MetaoptError(f"--global-batch-size can be at most {MAX_ROWS:,}.")
    has_batch = args.search or args.batch_size or args.sequence_length
    for is_wrong, message in (
        (args.search and not args.global_batch_size, "--search needs --global-batch-size."),
        (args.search and not args.hardware, "--search needs --hardware, to know what is fast."),
        (args.search and args.batch_size, "--search chooses --batch-size, so leave that out."),
        (args.global_batch_size and not args.search, "--global-batch-size is for --search."),
        (args.node_gbps and not args.hardware, "--node-gbps needs --hardware."),
        (args.hardware and not has_batch, "--hardware needs --batch-size or --sequence-length."),
    ):
        if is_wrong:
            raise MetaoptError(message)


def _hardware(args: argparse.Namespace) -> Hardware | None:
    from metaopt.planning.devices import FITTED
    from metaopt.planning.hardware_file import read_hardware

    if args.hardware is None:
        return None
    hardware = read_hardware(args.hardware)
    if args.device not in (None, hardware.device):
        raise MetaoptError(
            f"--device is {args.device}, but {args.hardware} describes {hardware.device} devices."
        )
    if args.node_gbps:  # That is the link's nominal rate, of which collectives reach a share.
        return dataclasses.replace(hardware, node_gbps=FITTED.node * args.node_gbps)
    return hardware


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
