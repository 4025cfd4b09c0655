"""Turns a backend's failure into a `ClusterError`."""

import contextlib
import re
from collections.abc import Iterator

import torch

from metaopt.comm import interrupts
from metaopt.comm.heartbeat import Heartbeat
from metaopt.errors import ClusterError

heartbeat: Heartbeat | None = None
"""That of the job which this process has joined."""


class LostContact(ClusterError):
    """Unlike an error that the ranks agreed on, this leaves them unable to go on together."""


@contextlib.contextmanager
def communicating(purpose: str) -> Iterator[None]:
    """Wraps calls into torch.distributed. `purpose` completes "while ..."."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # gloo raises nothing more specific
        if interrupts.disconnected:  # Clean-up code can get here after the first interrupt.
            raise KeyboardInterrupt from None
        detail = re.sub(r"^\[\S+:\d+\] ", "", str(error).partition("\n")[0])
        raise LostContact(
            f"Lost contact with another rank while {purpose}. {_diagnosis()} "
            f"The backend says: {detail}"
        ) from error


def _diagnosis() -> str:
    if heartbeat is None:
        return "It has ended, is stuck, or did not make the same call."
    if (silent := heartbeat.find_silent()) is None:
        return (
            "Dead or frozen: rank 0 or its launcher, since the job's store does not answer. "
            "Or the network between here and there is down."
        )
    if silent:
        return f"Dead or frozen: {', '.join(f'rank {rank}' for rank in silent[:16])}."
    return "All ranks are alive, so one is stuck, is too slow, or did not make the same call."
