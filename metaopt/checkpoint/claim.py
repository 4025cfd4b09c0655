"""Keeps a second job from saving to a root that a running job saves to.

A claim ends with its process, however that ends, so a dead job never blocks its restart.
"""

from __future__ import annotations

import abc
import contextlib
import fcntl
import itertools
import os
import re
import secrets
import threading
import time
import weakref
from pathlib import Path

from metaopt.checkpoint.location import Local, Location
from metaopt.checkpoint.ownership import LOCK
from metaopt.checkpoint.remote import Remote, Unreachable
from metaopt.torch_private import never_compiled

GRACE_SECONDS = 2.0
"""A process that was just killed holds its lock until the system has torn it down."""

RENEWAL_SECONDS = 5.0
MISSED_RENEWALS = 3

_LEASE = re.compile(r"\.metaopt\.lease-(\d+)-[0-9a-f]{16}")


class Claim(abc.ABC):
    """This process's claim on one root. It lasts as long as the object does."""

    root: Location

    def __init__(self) -> None:
        self.newest_seen: int | None = None
        """The highest number in the root when this job last resumed or began a save."""
        self.damaged: set[str] = set()
        """The checkpoints that this job tried to resume from, and could not."""
        self._end: weakref.finalize[..., Claim] | None = None

    @abc.abstractmethod
    def is_held_by_another(self) -> bool: ...

    @abc.abstractmethod
    def take(self, name: str) -> bool:
        """Claim the root for a save to its new folder `name`, unless another job has it."""

    def release(self) -> None:
        if self._end is not None:
            self._end()


class Lock(Claim):
    """In a file system, a job locks a file in the folder of its latest save."""

    root: Local

    def __init__(self, root: Local) -> None:
        super().__init__()
        self.root = root
        self.locked: os.stat_result | None = None

    def is_held_by_another(self) -> bool:
        deadline = time.monotonic() + GRACE_SECONDS
        while any(
            not path.parent.is_symlink() and _is_locked_by_another(path)
            for path in self.root.path.glob(f"checkpoint-*/{LOCK}")
        ):
            if time.monotonic() > deadline:
                return True
            time.sleep(0.05)
        return False

    def take(self, name: str) -> bool:
        if self.is_held_by_another():
            return False
        try:
            (folder := self.root.path / name).mkdir()
        except FileExistsError:  # Another job was a moment quicker.
            return False
        descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        self.release()
        self.locked = os.fstat(descriptor)
        self._end = weakref.finalize(self, os.close, descriptor)
        return True

    def release(self) -> None:
        super().release()
        self.locked = None


class Lease(Claim):
    """A store has no locks, so a job keeps rewriting an object of its own in the root.

    Another job watches whether that changes, which needs no common clock. Leases are numbered, so
    that a job which only paused gives way to the one that took it for dead.
    """

    root: Remote

    def __init__(self, root: Remote) -> None:
        super().__init__()
        self.root = root
        self._period = min(RENEWAL_SECONDS, root.store.timeout / (MISSED_RENEWALS + 1))
        self._number = 0
        """Of the lease that this job holds, or 0."""
        self._token = secrets.token_hex(8)
        self._expired: dict[str, bytes] = {}

    def is_held_by_another(self) -> bool:
        watched = self._read([name for name, n in self._others().items() if n > self._number])
        deadline = time.monotonic() + MISSED_RENEWALS * self._period
        while watched.items() - self._expired.items() and time.monotonic() < deadline:
            time.sleep(self._period / 5)
            now = self._read(list(watched))
            if now.items() - watched.items():
                return True
            watched = now
        self._expired = watched
        return False

    def take(self, name: str) -> bool:
        if self.is_held_by_another():
            return False
        if self._number:
            return True
        number = 1 + max((_number_of(name) for name in self._expired), default=0)
        lease = self.root / f".metaopt.lease-{number}-{self._token}"
        lease.write([b"0"])
        # Of two jobs that get here together, at least one sees the other's lease.
        if self._others().keys() - self._expired.keys():
            lease.remove()
            return False
        stop = threading.Event()
        renewal = threading.Thread(
            target=_renew, args=(lease, self._period, stop), name="metaopt-lease", daemon=True
        )
        renewal.start()
        self._number, self._end = number, weakref.finalize(self, _end, renewal, stop)
        for expired in self._expired:
            with contextlib.suppress(OSError):
                (self.root / expired).remove()
        return True

    def release(self) -> None:
        super().release()
        self._number = 0

    def _others(self) -> dict[str, int]:
        names = filter(_LEASE.fullmatch, self.root.entries())
        return {name: _number_of(name) for name in names if not name.endswith(self._token)}

    def _read(self, names: list[str]) -> dict[str, bytes]:
        contents = {}
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                contents[name] = (self.root / name).read(0, 32)
        return contents


_claims: weakref.WeakValueDictionary[Location, Claim] = weakref.WeakValueDictionary()


def claim_on(root: Local | Remote) -> Claim:
    new = Lease(root) if isinstance(root, Remote) else Lock(Local(root.path.resolve()))
    claim = _claims.setdefault(new.root, new)
    claim.root = new.root  # The same place, through the latest client and with its time limit.
    return claim


def _is_locked_by_another(path: Path) -> bool:
    own = [claim.locked for claim in _claims.values() if isinstance(claim, Lock) and claim.locked]
    try:
        if any(os.path.samestat(path.stat(), each) for each in own):
            return False
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _number_of(lease: str) -> int:
    return int(lease.split("-")[1])


def _renew(lease: Remote, period: float, stop: threading.Event) -> None:
    for count in itertools.count(1):
        has_ended = stop.wait(period)
        with contextlib.suppress(OSError, Unreachable):  # The next save reports a lasting fault.
            lease.remove() if has_ended else lease.write([b"%d" % count])
        if has_ended:
            return


@never_compiled
def _end(renewal: threading.Thread, stop: threading.Event) -> None:
    """A lease that is not removed in time expires. In a forked child, the thread is not alive."""
    if renewal.is_alive():
        stop.set()
        if renewal is not threading.current_thread():
            renewal.join(GRACE_SECONDS)


def _release_in_child() -> None:
    """A forked worker shares a lock, and would hold it after the job has died."""
    for claim in list(_claims.values()):
        claim.release()


os.register_at_fork(after_in_child=_release_in_child)
