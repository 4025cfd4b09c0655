"""Runs a save in a thread, and fails the process at exit if nobody has seen the save fail."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from concurrent.futures import Future

from metaopt.cluster.exit_status import exit_with
from metaopt.errors import StrategyWarning


class BackgroundSave(Future[None]):
    """A failure counts as handled once `result` has raised it or `exception` has returned it."""

    def __init__(self) -> None:
        super().__init__()
        self.is_handled = False
        self.set_running_or_notify_cancel()  # One rank alone must not cancel a collective.

    def run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            exit_with(1, when=self._report_if_unhandled)
            try:
                warnings.warn(f"A background save failed: {error}", StrategyWarning, stacklevel=1)
            finally:
                self.set_exception(error)
        else:
            self.set_result(None)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_handled = True
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def _report_if_unhandled(self) -> bool:
        if is_unhandled := not self.is_handled:
            print(f"error: The last save failed: {self.exception()}", file=sys.stderr)
        return is_unhandled
