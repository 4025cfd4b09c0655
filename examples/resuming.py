"""Where the examples keep their checkpoints."""

import argparse
import os
from pathlib import Path

import metaopt


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoints",
        metavar="FOLDER",
        help="save there, and resume from there. Under torchrun --max-restarts: checkpoints/RUN_ID",
    )


def checkpoints_in(folder: str | Path | None, frozen: bool = True) -> metaopt.Checkpoints | None:
    if folder is None and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        folder = Path("checkpoints", os.environ["TORCHELASTIC_RUN_ID"])
    return None if folder is None else metaopt.Checkpoints(folder, keep=2, frozen=frozen)
