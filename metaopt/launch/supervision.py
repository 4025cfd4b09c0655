"""Waits for a job, passes signals on to it, and says how it ended."""

from __future__ import annotations

import contextlib
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence

from metaopt.errors import ClusterError

GRACE_SECONDS = 30.0
"""For the ranks to save and end after a signal. It is torchrun's default."""


def stop_signals() -> list[signal.Signals]:
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1]
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return numbers if under_nohup else [*numbers, signal.SIGHUP]


@contextlib.contextmanager
def noting_signals() -> Iterator[list[signal.Signals]]:
    """Signals only add to the list. Enter it before starting a job, so that none is lost."""
    noted: list[signal.Signals] = []
    before = {
        number: signal.signal(number, lambda number, _: noted.append(signal.Signals(number)))
        for number in stop_signals()
    }
    try:
        yield noted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)  # `None` if it was not Python's.


def follow(
    poll: Callable[[], int | None],
    relay: Callable[[signal.Signals], object],
    signals: Sequence[signal.Signals],
    longest_pause: float = 0.0,
) -> int:
    """Relay `signals` as they come until `poll` gives a return code. Returns the exit status."""
    relayed, pause, due = 0, 0.25, 0.0
    while True:
        for number in signals[relayed:]:
            relay(number)
            relayed, pause, due = relayed + 1, 0.25, 0.0
        if time.monotonic() >= due:
            if (code := poll()) is not None:
                return exit_status(code)
            pause = min(1.2 * pause, longest_pause)
            due = time.monotonic() + pause
        time.sleep(0.05)


def exit_status(return_code: int) -> int:
    """As a shell gives it: 128 + N for an end by signal N."""
    return 128 - return_code if return_code < 0 else return_code


def find_program(name: str, remedy: str, path: str | None = None) -> str:
    if found := shutil.which(name, path=path):
        return found
    raise ClusterError(f"{name} is not on the PATH. {remedy}")


def ask(command: Sequence[str], text: str = "") -> str:
    """What a scheduler's client answers, with `text` as its input."""
    # In a session of its own, it does not get the Ctrl-C that is meant for the job.
    result = subprocess.run(
        command,
        input=text,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    if result.returncode:
        raise ClusterError(f"{command[0]} failed: {(result.stderr or result.stdout).strip()}")
    return result.stdout
