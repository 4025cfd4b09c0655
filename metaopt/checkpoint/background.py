"""Runs a save in a thread, and fails the process at exit if nobody has seen the save fail."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import Future

from metaopt.errors import StrategyWarning


class BackgroundSave(Future[None]):
    """A failure counts as handled once `result` has raised it or `exception` has returned it."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # One rank alone must not cancel a collective.

    def run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            atexit.register(self._fail_process)
            try:
                warnings.warn(f"A background save failed: {error}", StrategyWarning, stacklevel=1)
            finally:
                self.set_exception(error)
        else:
            self.set_result(None)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        atexit.unregister(self._fail_process)
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def _fail_process(self) -> None:
        """Only `os._exit` can set the status this late, so first do the cleanup that it skips."""
        try:
            print(f"error: The last save failed: {self.exception()}", file=sys.stderr)
            atexit._run_exitfuncs()
            for each in gc.get_objects():
                if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                    with contextlib.suppress(OSError, ValueError):
                        each.flush()
        finally:
            os._exit(1)
