"""What we know of the head that TRL's trainers put on a model."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def scoring_only_labels() -> Iterator[None]:
    """Inside, TRL's own chunked head skips the positions with no label, on any device.

    By itself it does so only where it has Triton. Its kernel asks that again, under another name.
    """
    utils: Any = sys.modules.get("trl.trainer.utils")
    if (original := getattr(utils, "_use_triton", None)) is None:
        yield
        return
    utils._use_triton = lambda device: True
    try:
        yield
    finally:
        utils._use_triton = original
