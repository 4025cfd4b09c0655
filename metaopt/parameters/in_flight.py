"""Parameters whose new values are still on their way from other ranks, under `overlap_gather`.

Until they have arrived, such a parameter is of a subclass that waits for them at its first use. A
module that is called waits for its own, which also covers kernels that torch does not dispatch.
Waiting is no collective: every rank has started all of its transfers by then.
"""

from __future__ import annotations

import atexit
import contextlib
import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from metaopt import torch_private
from metaopt.comm.faults import LostContact
from metaopt.comm.group import Transfer
from metaopt.errors import StrategyWarning

_NO_VALUES = {
    *("grad", "requires_grad", "is_leaf", "_version", "dtype", "device", "layout", "is_cuda"),
    *("shape", "size", "ndim", "dim", "numel", "stride", "is_floating_point"),
}
"""The attributes and methods that need not wait."""

_arrivals: dict[int, _Arrival] = {}
"""By the `id` of each parameter in flight."""
_lock = threading.RLock()
_hooks = contextlib.ExitStack()


class ArrivingParameter(nn.Parameter):
    """It turns back into a plain `Parameter` as its values arrive."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", None)) in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", None)
        if name not in _NO_VALUES:
            torch_private.map_leaves(_wait_for, (args, kwargs))
        if not set(types) <= {cls, nn.Parameter, torch.Tensor}:
            return NotImplemented  # It is the other subclass's turn.
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _wait_for(self)  # The copy takes its class.
        return nn.Parameter.__deepcopy__(self, memo)


class Flights:
    """One reducer's parameters in flight."""

    def __init__(self) -> None:
        self._arrivals: list[_Arrival] = []
        self._has_seen_compiler = False
        torch.compiler.reset()  # Code that was compiled earlier would run with no notice to us.
        torch_private.call_before_compiling(self._stop)
        # It runs before the job's groups are destroyed: the others need what this rank sends.
        atexit.register(self.close)

    def may_wait_later(self, parameters: Iterable[torch.Tensor]) -> bool:
        """Whether every use of their values would be seen. One through a view would not."""
        return not self._has_seen_compiler and all(
            type(each) is nn.Parameter and not torch_private.shares_memory(each)
            for each in parameters
        )

    def add(self, transfer: Transfer, parameters: Sequence[torch.Tensor]) -> None:
        """`transfer` must write through `.data`, or its end would look like an edit."""
        torch.autograd.graph.increment_version(parameters)
        torch_private.call_before_compiling(self._stop)
        self._arrivals.append(_Arrival(transfer, parameters))

    def wait(self) -> None:
        while self._arrivals:
            self._arrivals.pop(0).wait()

    @torch_private.never_compiled
    def close(self) -> None:
        atexit.unregister(self.close)
        torch_private.call_before_compiling(self._stop, enabled=False)
        while self._arrivals:
            with contextlib.suppress(LostContact):
                self.wait()

    @torch_private.never_compiled
    def _stop(self, _: object) -> None:
        self.wait()
        if not self._has_seen_compiler:
            self._has_seen_compiler = True
            warnings.warn(
                "overlap_gather is off from here on, since code from torch.compile can't wait for "
                "one parameter at a time. Turn one of them off.",
                StrategyWarning,
                stacklevel=1,
            )


class _Arrival:
    def __init__(self, transfer: Transfer, parameters: Sequence[torch.Tensor]) -> None:
        self._transfer: Transfer | None = transfer
        self._parameters = parameters
        self._device = torch.get_device_module(parameters[0].device)
        self._stream = self._device.current_stream()
        with _lock:
            if not _arrivals:
                _hooks.enter_context(register_module_forward_pre_hook(_before_forward))
            for parameter in parameters:
                _arrivals[id(parameter)], parameter.__class__ = self, ArrivingParameter

    def wait(self) -> None:
        with _lock:
            transfer, self._transfer = self._transfer, None
            if transfer is None:
                return
            try:
                with self._device.stream(self._stream), torch_private.outside_transforms():
                    transfer.wait()
                if (stream := self._device.current_stream()) != self._stream:
                    stream.wait_stream(self._stream)
            finally:
                for parameter in self._parameters:
                    parameter.__class__ = nn.Parameter
                    del _arrivals[id(parameter)]
                if not _arrivals:
                    _hooks.close()


def _wait_for(thing: object) -> None:
    if arrival := _arrivals.get(id(thing)):
        arrival.wait()


def _before_forward(module: nn.Module, _: object) -> None:
    # In evaluation, torch's attention layers would take another kernel for a subclass.
    takes_all = not module.training or isinstance(module, torch.jit.ScriptModule)
    for parameter in module.parameters(recurse=takes_all):
        _wait_for(parameter)
