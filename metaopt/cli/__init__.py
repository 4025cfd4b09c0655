"""The `metaopt` command.

Each module here has `add_commands`, and imports torch only when one of its commands runs. A
command returns its exit status, or `None` for 0.
"""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from typing import TypeAlias

from metaopt.errors import MetaoptError

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="metaopt", description="Composable meta-optimizers for distributed PyTorch training."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name).add_commands(commands)

    args = parser.parse_args(arguments)
    try:
        status = args.run(args) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        return 128 + signal.SIGPIPE
    except MetaoptError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
