"""A progress bar for work that is usually quick, and sometimes takes minutes."""

from __future__ import annotations

import io
import sys
import threading
from typing import Any

from tqdm import tqdm

QUIET_SECONDS = 3.0
"""Work that ends sooner shows nothing."""
LOG_SECONDS = 30.0
"""The time between two lines, where stderr is not a terminal."""


def progress_bar(description: str, total: float | None, unit: str, shown: bool = True) -> tqdm[Any]:
    """A bar on stderr, to use as a context manager. Give `set_postfix` `refresh=False`.

    Args:
        unit: What `update` counts. `"B"` is shown as kB, MB or GB.
        shown: False on all ranks but one.
    """
    stream = sys.stderr
    is_terminal = stream is not None and stream.isatty()
    return _Bar(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        disable=not shown or stream is None,
        file=stream if is_terminal else _LogLines(),
        ascii=None if is_terminal else True,
        position=None if is_terminal else 0,
        delay=QUIET_SECONDS,
        mininterval=0.1 if is_terminal else LOG_SECONDS,
        miniters=0,
    )


class _Bar(tqdm):  # type: ignore[type-arg]  # Only its stubs are generic.
    monitor_interval = 0  # Start no thread.
    # tqdm's own lock is one of multiprocessing's, after which `set_start_method` raises.
    _lock = threading.RLock()


class _LogLines(io.StringIO):
    """tqdm draws over one line. A log file gets a whole line each time."""

    def write(self, text: str) -> int:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)
        return len(text)
