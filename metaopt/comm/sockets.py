"""The sockets that torch.distributed opens for the job, and gives no handle to."""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator

_tracked: set[tuple[int, int]] = set()
"""Descriptors, each with its inode, since a descriptor's number is reused once it is closed."""


@contextlib.contextmanager
def tracking() -> Iterator[None]:
    """The sockets that are opened inside the block are the job's."""
    before = _open_sockets()
    try:
        yield
    finally:
        after = _open_sockets()
        _tracked.intersection_update(after)
        _tracked.update(after - before)


def disconnect() -> None:
    """Make every collective fail at once, also one that another thread is waiting for."""
    for descriptor, _ in _tracked & _open_sockets():
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.getpeername()  # Raises for a listening socket, which must stay as it is.
            connection.shutdown(socket.SHUT_RDWR)


def _close_in_child() -> None:
    """Peers learn that a rank has died when its sockets close, which a child's copies prevent."""
    if _tracked:
        with open(os.devnull) as null:  # The numbers stay taken, as torch's objects hold them.
            for descriptor, _ in _tracked & _open_sockets():
                os.dup2(null.fileno(), descriptor, inheritable=False)
        _tracked.clear()


def _open_sockets() -> set[tuple[int, int]]:
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found


os.register_at_fork(after_in_child=_close_in_child)
