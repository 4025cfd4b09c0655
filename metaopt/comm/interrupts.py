"""Lets Ctrl-C end a wait for another rank.

Python runs a signal's handler only after a collective has returned, and gloo's sends and receives
can't be polled. So a thread watches for a SIGINT that goes unhandled, and then breaks the
connections. The wait itself pays nothing for this.
"""

import math
import os
import signal
import sys
import threading
import time
from types import FrameType

from metaopt.comm import sockets
from metaopt.torch_private import never_compiled

PATIENCE_SECONDS = 3.0
"""A collective that ends within this time of a Ctrl-C leaves the ranks able to go on together."""

disconnected = False
"""Whether a Ctrl-C has broken the job's connections."""

_last_handled = -math.inf


def watch() -> None:
    """It does nothing where the program handles SIGINT itself, or has a wakeup descriptor."""
    global disconnected
    disconnected = False
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return
    if (taken := signal.set_wakeup_fd(-1)) != -1:
        signal.set_wakeup_fd(taken)
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGINT, _interrupt)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=_watch, args=[reader], name="metaopt-interrupts", daemon=True).start()


@never_compiled
def _interrupt(number: int, frame: FrameType | None) -> None:
    global _last_handled
    _last_handled = time.monotonic()
    raise KeyboardInterrupt


def _watch(reader: int) -> None:
    global disconnected
    while numbers := os.read(reader, 256):
        if signal.SIGINT not in numbers or signal.getsignal(signal.SIGINT) is not _interrupt:
            continue
        # The handler may have run before this thread woke.
        since = time.monotonic() - 1.0
        time.sleep(PATIENCE_SECONDS)
        if _last_handled < since and _is_communicating():
            disconnected = True
            sockets.disconnect()


def _is_communicating() -> bool:
    """Whether the main thread is, and not in a long computation, after which it could save."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return str(frame.f_globals.get("__name__")).startswith(("metaopt.comm", "torch.distributed"))
