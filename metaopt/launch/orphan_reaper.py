"""Ends what a job leaves running on this host, even if the launcher itself is killed.

A job's processes inherit a mark in their environment. The reaper is a separate process, which waits
for the launcher's end of a pipe to close, and then looks for the mark.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator

import psutil

_MARK = "METAOPT_LAUNCH_ID"
_GRACE_SECONDS = 5.0


@contextlib.contextmanager
def reaping_orphans() -> Iterator[None]:
    """No process that is started inside the block outlives it."""
    mark = uuid.uuid4().hex
    # An outer launch's reaper must leave this one to do its work.
    os.environ.pop(_MARK, None)
    command = [sys.executable, "-P", __file__, mark]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        os.environ[_MARK] = mark
        try:
            yield
        finally:
            del os.environ[_MARK]


def _reap(mark: str) -> None:
    asked: set[psutil.Process] = set()
    deadline = time.monotonic() + _GRACE_SECONDS
    while (left := _marked(mark)) and time.monotonic() < deadline + _GRACE_SECONDS:
        late = time.monotonic() > deadline
        for process in left if late else left - asked:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL if late else signal.SIGTERM)
        asked |= left
        time.sleep(0.1)


def _marked(mark: str) -> set[psutil.Process]:
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.uids().real == os.getuid() and process.environ().get(_MARK) == mark:
                found.add(process)
    return found


if __name__ == "__main__":
    sys.stdin.read()
    _reap(sys.argv[1])
