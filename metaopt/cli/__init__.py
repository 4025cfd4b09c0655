"""The `metaopt` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from metaopt.cli import checkpoints
from metaopt.errors import MetaoptError

_FOLDER = "a checkpoint, or a folder of numbered ones, of which the newest is taken"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="metaopt")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    inspect = commands.add_parser("inspect", help="check a checkpoint and say what it holds")
    inspect.add_argument("folder", type=Path, help=_FOLDER)
    inspect.set_defaults(run=lambda args: checkpoints.inspect(args.folder))

    export = commands.add_parser("export", help="write a checkpoint's model as safetensors")
    export.add_argument("folder", type=Path, help=_FOLDER)
    export.add_argument("output", type=Path, help="such as model.safetensors")
    export.set_defaults(run=lambda args: checkpoints.export(args.folder, args.output))

    args = parser.parse_args(arguments)
    try:
        args.run(args)
    except MetaoptError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
