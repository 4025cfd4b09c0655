"""Turns the path or the URL that a user gave into the place that was meant."""

from __future__ import annotations

import os
import re
import warnings
from pathlib import Path

from metaopt.checkpoint.location import Local
from metaopt.checkpoint.remote import Remote, Store, without_credentials
from metaopt.errors import CheckpointError, StrategyWarning

REQUEST_SECONDS = 60.0

_URL = re.compile(r"([A-Za-z][\w+.:-]*)://(.*)", re.DOTALL)


def locate(given: str | os.PathLike[str], patience: float = float("inf")) -> Local | Remote:
    """It contacts no store. `patience` is the seconds for which other ranks wait for this one."""
    if not isinstance(given, str | os.PathLike):
        raise CheckpointError(f"A folder is a path or a URL, but got a {type(given).__name__}.")
    url = _URL.fullmatch(text := os.fspath(given))
    if url is None or url[1] in ("file", "local"):
        return Local(_local_path(text if url is None else url[2]))
    if "::" in url[1]:
        raise CheckpointError(
            f"{without_credentials(text)} is a chained URL, and a cache or an archive would hide "
            "what other ranks write. Give the store's own URL."
        )
    return Remote(Store(text.rstrip("/"), min(REQUEST_SECONDS, patience / 2)))


def label_of(given: str | os.PathLike[str]) -> str:
    """What the ranks must agree on. The place itself may differ, as hosts mount it elsewhere."""
    text = os.fspath(given)
    return without_credentials(text).rstrip("/") if _URL.match(text) else str(Path(text))


def _local_path(given: str) -> Path:
    """An absolute path with `~` expanded, which a later `chdir` does not affect."""
    path = Path(given)
    if path.parts and path.parts[0].endswith(":"):
        raise CheckpointError(
            f"{without_credentials(given)} is a URL that has lost a slash, as it does in a "
            "pathlib.Path. Pass it as a string."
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
            stacklevel=4,
        )
        return path.absolute()
    return expanded.absolute()
