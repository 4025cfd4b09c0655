"""Decides between the code that suits a CPU and the code that suits an accelerator."""

import os

import torch

from metaopt.comm.rehearsal import rehearses_accelerator

SWITCH = "METAOPT_ACCELERATOR_PATH"


def is_accelerator(device: torch.device) -> bool:
    """Whether to take an accelerator's branches: its collectives, few launches, and few reads.

    With `METAOPT_ACCELERATOR_PATH=1`, and in most rehearsals, a CPU takes them too. That is slower,
    and serves to test them. So ask `device.type` before a call that only CUDA has.
    """
    return device.type != "cpu" or os.environ.get(SWITCH) == "1" or rehearses_accelerator()
