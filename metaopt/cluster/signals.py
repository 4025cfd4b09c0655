"""Pre-emption: a rank notes SIGTERM and SIGUSR1, so that the job can save before it ends.

Launchers send these to a rank's whole process group, and Slurm to every process of the step. So
the processes that feed the training loop have to survive them too.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import psutil
from torch.utils.data import get_worker_info

from metaopt.errors import ClusterError
from metaopt.torch_private import never_compiled

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

handling = False
received = False
"""Whether this process has had a stop signal."""
agreed = False
"""Whether all ranks know that one of them has."""

_mask_before_fork = threading.local()


def handle() -> None:
    """From now on, a stop signal only sets `received`."""
    global handling
    if handling:
        return
    if threading.current_thread() is not threading.main_thread():
        raise ClusterError(
            "Python handles signals on the main thread only, but init(handle_signals=True) was "
            f"called on {threading.current_thread().name}. Call it on the main thread first."
        )
    replaced = {number: signal.signal(number, _note) for number in STOP_SIGNALS}
    _restore_in_forked_children(replaced)
    if hasattr(signal, "sigwaitinfo"):  # macOS lacks it.
        _protect_children()
    handling = True


@never_compiled
def _note(*_: object) -> None:
    global received
    received = True


def _restore_in_forked_children(handlers: dict[signal.Signals, Any]) -> None:
    """A child that kept the rank's handler could not be terminated."""

    def block() -> None:  # Python drops a signal that reaches a child before the hooks have run.
        _mask_before_fork.value = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _mask_before_fork.value)

    def restore() -> None:
        global handling, received, agreed
        handling = received = agreed = False
        for number, handler in handlers.items():
            if signal.getsignal(number) is _note:
                signal.signal(number, handler or signal.SIG_DFL)  # `None` if it was not Python's.
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


@functools.cache
def _protect_children() -> None:
    """Have `multiprocessing`'s processes, such as a DataLoader's, obey only their parent's signals.

    They start with the signals blocked, which lasts through fork and exec, and so under every
    start method.
    """
    start = BaseProcess.start

    @functools.wraps(start)
    def start_protected(process: Any) -> None:
        process.run = functools.partial(_run_protected, process.run)
        try:
            with _masked(signal.SIG_BLOCK):
                start(process)
        finally:
            del process.run

    BaseProcess.start = start_protected  # type: ignore[method-assign, assignment]


def _run_protected(run: Callable[[], None]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    signal.signal(signal.SIGURG, lambda *_: None)
    _protect_children()
    # A program that this process starts would inherit the mask, with no thread to filter signals.
    popen: Any = subprocess.Popen
    popen.__init__ = _masked(signal.SIG_UNBLOCK)(popen.__init__)
    threading.Thread(target=_filter_signals, name="metaopt-signals", daemon=True).start()
    run()


def _filter_signals() -> None:
    """Drop a signal that would kill this process, unless its parent sent it or is gone."""
    parent: Any = multiprocessing.parent_process()
    main: Any = threading.main_thread()
    while True:
        info = signal.sigwaitinfo(STOP_SIGNALS)
        has_handler = callable(signal.getsignal(info.si_signo))
        is_obeyed = info.si_pid in (parent.pid, os.getpid()) or not psutil.pid_exists(parent.pid)
        if is_obeyed and info.si_signo == signal.SIGTERM and get_worker_info() is not None:
            os._exit(0)  # As torch's own handler does, or the DataLoader would report a crash.
        if is_obeyed or (has_handler and get_worker_info() is None):
            with _masked(signal.SIG_UNBLOCK):
                signal.raise_signal(info.si_signo)
            signal.pthread_kill(main.ident, signal.SIGURG)  # Wakes it, to run the handler.


@contextlib.contextmanager
def _masked(how: int) -> Iterator[None]:
    before = signal.pthread_sigmask(how, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
