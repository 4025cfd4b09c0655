"""Keeps a second job from saving to a root that a running job saves to.

A job locks a file in the folder of its latest save. The system releases that lock when the process
ends, however it ends, so a dead job never blocks its restart.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
import weakref
from pathlib import Path

from metaopt.checkpoint.ownership import LOCK

GRACE_SECONDS = 2.0
"""A process that was just killed holds its lock until the system has torn it down."""


class Claim:
    """This process's claim on one root. It lasts as long as the object does."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.newest_seen: int | None = None
        """The highest number in the root when this job last resumed or began a save."""
        self.damaged: set[Path] = set()
        """The checkpoints that this job tried to resume from, and could not."""
        self.locked: os.stat_result | None = None
        self._close: weakref.finalize[[int], Claim] | None = None

    def is_held_by_another(self) -> bool:
        deadline = time.monotonic() + GRACE_SECONDS
        while any(
            not path.parent.is_symlink() and _is_locked_by_another(path)
            for path in self.root.glob(f"checkpoint-*/{LOCK}")
        ):
            if time.monotonic() > deadline:
                return True
            time.sleep(0.05)
        return False

    def move_to(self, folder: Path) -> None:
        descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        self.release()
        self.locked = os.fstat(descriptor)
        self._close = weakref.finalize(self, os.close, descriptor)

    def release(self) -> None:
        if self._close is not None:
            self._close()
        self.locked = None


_claims: weakref.WeakValueDictionary[Path, Claim] = weakref.WeakValueDictionary()


def claim_on(root: Path) -> Claim:
    root = Path(os.path.realpath(root))
    return _claims.setdefault(root, Claim(root))


def _is_locked_by_another(path: Path) -> bool:
    own = [claim.locked for claim in _claims.values() if claim.locked]
    try:
        if any(os.path.samestat(path.stat(), each) for each in own):
            return False
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _release_in_child() -> None:
    """A forked worker shares the lock, and would hold it after the job has died."""
    for claim in list(_claims.values()):
        claim.release()


os.register_at_fork(after_in_child=_release_in_child)
