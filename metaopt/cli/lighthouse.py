"""`metaopt lighthouse`."""

import argparse
import sys

from metaopt.cli import Commands


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser(
        "lighthouse",
        help="serve the lighthouse of an elastic job between hosts",
        description="Serve torchft's lighthouse until a signal comes. Whoever can reach the "
        "address can join the job.",
    )
    parser.set_defaults(run=_serve)
    parser.add_argument(
        "address", metavar="IP:PORT", help="where to listen, such as 10.0.0.1:29510"
    )


def _serve(args: argparse.Namespace) -> None:
    from metaopt.cluster.seat import checked_address
    from metaopt.elastic import lighthouse
    from metaopt.launch.supervision import follow, noting_signals

    with noting_signals() as signals:
        _server, port = lighthouse.serve(checked_address("The address", args.address))
        print(f"The lighthouse listens on port {port}.", file=sys.stderr, flush=True)
        follow(lambda: 0 if signals else None, lambda _: None, signals)
