"""Turns a backend's failure into a `ClusterError`."""

import contextlib
import re
from collections.abc import Iterator

import torch

from metaopt.errors import ClusterError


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
        detail = re.sub(r"^\[\S+:\d+\] ", "", str(error).partition("\n")[0])
        raise LostContact(
            f"Lost contact with another rank while {purpose}. It has ended, is stuck, or did not "
            f"make the same call; look at its output. The backend says: {detail}"
        ) from error
