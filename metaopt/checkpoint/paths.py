"""Turns the path that a user gave into the place that was meant."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

from metaopt.errors import CheckpointError, StrategyWarning


def local_path(given: str | os.PathLike[str]) -> Path:
    """An absolute path with `~` expanded, which a later `chdir` does not affect."""
    path = Path(given)
    # Not a test for "://", because a URL that has been through `Path` has lost a slash.
    if path.parts and path.parts[0].endswith(":"):
        raise CheckpointError(
            f"{given} is a URL, but checkpoints need a path. Mount the store on every host, or "
            "use a folder that all ranks share and copy checkpoints to and from it."
        )
    try:
        expanded = path.expanduser()
    except RuntimeError:
        raise CheckpointError(f"{given} starts with a home folder that does not exist.") from None
    if os.path.exists(path) and not os.path.exists(expanded):
        warnings.warn(
            f"Using {path.absolute()}, which exists, and not {expanded}, which does not. Move it "
            "there: metaopt 0.1 did not expand ~.",
            StrategyWarning,
            stacklevel=3,
        )
        return path.absolute()
    return expanded.absolute()
