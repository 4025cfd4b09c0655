"""`metaopt doctor`."""

import argparse
from pathlib import Path

from metaopt.cli import Commands


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check this machine or, under a launcher, the whole job",
        description="Report versions, devices and problems. To compare hosts and measure their "
        "network, launch it as you would a script: metaopt launch [OPTION...] -m metaopt doctor",
    )
    parser.add_argument(
        "--timeout", type=float, default=60, metavar="SECONDS", help="to wait for the other ranks"
    )
    parser.add_argument(
        "--shared", type=Path, metavar="FOLDER", help="check that all ranks can write to one folder"
    )
    parser.add_argument(
        "--save",
        type=Path,
        metavar="FILE",
        help="measure the devices and links, and write them there for `metaopt plan --hardware`",
    )
    parser.set_defaults(run=_doctor)


def _doctor(args: argparse.Namespace) -> int:
    from metaopt.launch import doctor

    return doctor.examine(args.timeout, args.shared, args.save)
