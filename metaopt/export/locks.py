"""Locks that end with their process, however it ends, and leave no file behind otherwise."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def holding(path: Path, patience: float) -> Iterator[None]:
    deadline = time.monotonic() + patience
    while True:
        with path.open("ab") as file:
            if _take(file, fcntl.LOCK_EX) and _is_at(path, file):
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
        if time.monotonic() > deadline:
            raise TimeoutError(f"another process has held {path} for {patience:g} seconds.")
        time.sleep(0.02)


def is_held(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return not _take(file, fcntl.LOCK_SH)
    return False


def _take(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except OSError as error:  # Some network file systems have no locks.
        return not isinstance(error, BlockingIOError)
    return True


def _is_at(path: Path, file: IO[bytes]) -> bool:
    """The last holder may have removed the file since it was opened."""
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    return False
