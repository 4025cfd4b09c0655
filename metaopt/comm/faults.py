"""Turns a backend's failure into a `ClusterError`."""

import contextlib
import ctypes
import re
import threading
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

from metaopt import torch_private
from metaopt.comm import interrupts, sockets
from metaopt.comm.heartbeat import Heartbeat, name_silent
from metaopt.comm.roll_call import RollCall
from metaopt.errors import ClusterError

heartbeat: Heartbeat | None = None
"""That of the job which this process has joined."""
roll_call: RollCall | None = None
"""The one that the heartbeat runs."""
lost: str | None = None
"""Why this rank has lost contact with the others, once it has."""

_aborting = threading.Lock()


class LostContact(ClusterError):
    """Unlike an error that the ranks agreed on, this leaves them unable to go on together."""


class JobEnded(LostContact):
    """One thread can raise only a class in another, so this finds its own message."""

    def __init__(self, message: str | None = None) -> None:
        super().__init__(message or lost)


@contextlib.contextmanager
def communicating(purpose: str) -> Iterator[None]:
    """Wraps calls into torch.distributed. `purpose` completes "while ..."."""
    global lost
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # gloo raises nothing more specific
        if interrupts.disconnected:  # Clean-up code can get here after the first interrupt.
            raise KeyboardInterrupt from None
        detail = re.sub(r"^\[\S+:\d+\] ", "", str(error).partition("\n")[0])
        lost = lost or _diagnosis()
        gap = "\n" if "\n" in lost else " "
        raise LostContact(
            f"Lost contact with another rank while {purpose}. {lost}{gap}The backend says: {detail}"
        ) from error


@contextlib.contextmanager
def ending_job_on_error() -> Iterator[None]:
    """Around code in which other ranks wait for this one. Its error becomes their `ClusterError`.

    A `ClusterError` is one that they know of already.
    """
    global lost
    try:
        yield
    except Exception as error:
        if heartbeat is not None and not (lost or isinstance(error, ClusterError)):
            lost = f"Rank {dist.get_rank()} raised {type(error).__name__}: {error!s:.1000}"
            heartbeat.end_others(lost)
        raise


def end_job(reason: str, grace_seconds: float) -> None:
    """From another thread: have the main one raise, even in a collective of the user's own."""
    global lost
    lost = reason
    # The exception waits for the main thread's next line of Python.
    main = ctypes.c_ulong(threading.main_thread().ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(JobEnded))
    time.sleep(grace_seconds)  # A rank that saw its connections break first would not know why.
    sockets.disconnect()
    abort_nccl()


def abort_nccl() -> None:
    """End the kernels that wait for other ranks. The host may be waiting for those."""
    with _aborting:
        if dist.is_initialized() and "nccl" in dist.get_backend_config():
            torch_private.abort_process_groups()


def _diagnosis() -> str:
    if heartbeat is None:
        return "It has ended, is stuck, or did not make the same call."
    silent = heartbeat.find_silent()
    # The finding is from before the timeout. Ranks that are silent now have ended because of that.
    if roll_call is not None and (finding := roll_call.finding()):
        return f"The wait timed out.\n{finding}"
    if silent is None:
        return (
            "Dead or frozen: rank 0 or its launcher, since the job's store does not answer. "
            "Or the network between here and there is down."
        )
    if silent:
        return name_silent(silent)
    return "All ranks are alive, so one is stuck, is too slow, or did not make the same call."
