"""Reads a tensor on the host with no wait for the device's queue to drain."""

import torch


class Readback:
    """A tensor on its way to pinned host memory. What is queued after it is not waited for."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True, copy=True)
        self._done = torch.get_device_module(tensor.device).Event()
        self._done.record()

    def wait(self) -> torch.Tensor:
        self._done.synchronize()
        return self._copy
