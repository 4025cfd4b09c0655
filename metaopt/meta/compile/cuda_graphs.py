"""Tells torch when the memory of CUDA graphs may be used again.

Left to itself, torch takes any compiled call for the start of a new step unless the last one awaits
its backward pass, and then overwrites what earlier graphs have returned. With a graph for each
block, that guess is wrong in evaluation, after a frozen block, under `recompute` and in a pipeline.
Once a step has been marked, torch stops guessing, in the whole process.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from metaopt import torch_private
from metaopt.plugin import map_tensors

MODES = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
"""Inductor's modes that record CUDA graphs, each with the same mode without them."""

_users = weakref.WeakSet[object]()
"""What still needs the graphs' memory: passes that await their backward, and open windows."""


def note_window(owner: object, is_open: bool) -> None:
    """Between micro-batches. The sum of an open window may be a gradient that a graph returned."""
    (_users.add if is_open else _users.discard)(owner)
    if not _users:
        torch.compiler.cudagraph_mark_step_begin()


def copied_out(output: Any) -> Any:
    """A graph's output in memory of its own, which the caller may keep beyond this step."""
    forward = _AwaitsBackward()

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if (tensor := tensor.clone()).requires_grad:
            tensor.register_hook(forward)
            _users.add(forward)
        return tensor

    return map_tensors(copy, output)


class _AwaitsBackward:
    """A hook that autograd's graph alone keeps alive, so it also ends if no backward comes."""

    @torch_private.never_compiled
    def __call__(self, _: torch.Tensor) -> None:
        _users.discard(self)
