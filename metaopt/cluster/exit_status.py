"""Changes the status with which this process exits. Python has no call for that."""

import atexit
import contextlib
import gc
import io
import os
import sys
from collections.abc import Callable


def exit_with(status: int, when: Callable[[], bool]) -> None:
    """Exit with `status` if `when()` is true at the exit, unless an exception ended the script."""
    atexit.register(_LastExitHandler(status, when))


class _LastExitHandler:
    """`atexit` drops its handlers after it has called them all, so `__del__` cuts none short."""

    def __init__(self, status: int, when: Callable[[], bool]) -> None:
        self._status, self._when = status, when
        self._applies = False

    def __call__(self) -> None:
        self._applies = self._when() and not hasattr(sys, "last_value")

    def __del__(self) -> None:
        if self._applies:
            _flush_open_files()
            os._exit(self._status)


def _flush_open_files() -> None:
    buffered = (io.TextIOWrapper, io.BufferedIOBase)
    files = [each for each in gc.get_objects() if issubclass(type(each), buffered)]
    for file in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            file.flush()
