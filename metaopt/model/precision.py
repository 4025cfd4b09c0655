"""Turns off the shortcuts that torch may take with float32, for a check that compares numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Inside, products and convolutions of float32 round to neither TF32 nor bfloat16."""
    cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    operations: list[Any] = [cuda.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    operations += [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]  # type: ignore[attr-defined]
    with contextlib.ExitStack() as undo:
        for operation in operations:
            undo.callback(_restore, operation, operation.fp32_precision)
        # torch has two sets of switches, and refuses to read the older ones once they disagree
        # with the newer. So where they can still be read, they are changed too.
        with contextlib.suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for operation in operations:
            if operation.fp32_precision != "none":
                operation.fp32_precision = "ieee"
        yield


def _restore(operation: Any, precision: str) -> None:
    """With `"none"`, an operation follows its backend's switch, and reads as that does."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision
