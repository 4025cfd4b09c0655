"""`metaopt lighthouse`."""

import argparse
import contextlib
import os
import sys

from metaopt.cli import Commands


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser(
        "lighthouse",
        help="serve the lighthouse of an elastic job between hosts",
        description="Serve the lighthouse of one job until a signal comes. It lets in the "
        "replicas that have the same METAOPT_JOB_KEY in their environment as it has.",
    )
    parser.set_defaults(run=_serve)
    parser.add_argument(
        "address", metavar="IP:PORT", help="where to listen, such as 10.0.0.1:29510"
    )


def _serve(args: argparse.Namespace) -> None:
    from metaopt.cluster.seat import checked_address
    from metaopt.elastic.lighthouse import Lighthouse
    from metaopt.launch.supervision import follow, noting_signals
    from metaopt.options.job_key import JobKey, key_in

    address, key = checked_address("The address", args.address), JobKey(key_in(os.environ))
    with noting_signals() as signals, contextlib.closing(Lighthouse(address, key)) as lighthouse:
        print(f"The lighthouse listens on port {lighthouse.port}.", file=sys.stderr, flush=True)
        follow(lambda: 0 if signals else None, lambda _: None, signals)
