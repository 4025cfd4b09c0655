"""`metaopt inspect` and `metaopt export`."""

import argparse

from metaopt.cli import Commands

_FOLDER = "the path or URL of a checkpoint, or of numbered ones, of which the newest is taken"


def add_commands(commands: Commands) -> None:
    inspect = commands.add_parser("inspect", help="check a checkpoint and say what it holds")
    inspect.add_argument("folder", help=_FOLDER)
    inspect.set_defaults(run=_inspect)

    export = commands.add_parser("export", help="write a checkpoint's model as safetensors")
    export.add_argument("folder", help=_FOLDER)
    export.add_argument("output", help="a path or URL, such as model.safetensors")
    export.set_defaults(run=_export)


def _inspect(args: argparse.Namespace) -> None:
    from metaopt.checkpoint import tools

    tools.inspect(args.folder)


def _export(args: argparse.Namespace) -> None:
    from metaopt.checkpoint import tools

    tools.export(args.folder, args.output)
