"""Whole copies of the weights that DeepSpeed's stage 3 has sharded, for `generate` to run on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.model.blocks import find_blocks
from metaopt.model.forward import WrappedForward, substituted
from metaopt.parameters.link import Link
from metaopt.parameters.placement import gathered, placement_of


class DeepSpeedCopies:
    """Of the whole model if it fits in `room` bytes, or else of the first blocks that do."""

    def __init__(self, model: nn.Module, links: Sequence[Link], room: float) -> None:
        self.are_all = _bytes_of(model) <= room
        """If not, DeepSpeed gathers the others, for which all ranks must run each forward pass."""
        self._parts = parts = [model] if self.are_all else []
        for block in () if self.are_all else find_blocks(model):
            if (room := room - _bytes_of(block)) >= 0:
                parts.append(block)
        self._sharded = list(dict.fromkeys(p for part in parts for p in sharded_by_deepspeed(part)))
        self._links = links
        self._copies: dict[torch.Tensor, torch.Tensor] = {}
        self._stamp: list[int] | None = None

    def _stamp_now(self) -> list[int]:
        shares = (parameter.ds_tensor for parameter in self._sharded)
        return [*(link.publications for link in self._links), *torch_private.versions(shares)]

    @property
    def are_current(self) -> bool:
        return self._stamp == self._stamp_now()

    def renew(self) -> None:
        """Collective."""
        self._copies.clear()
        with torch.inference_mode(False):
            for parameter in self._sharded:
                self._copies[parameter] = nn.Parameter(gathered(parameter), parameter.requires_grad)
        self._stamp = self._stamp_now()

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Inside, the modules run on the copies, and have none of the hooks that would gather."""
        with contextlib.ExitStack() as undo:
            for module in (module for part in self._parts for module in part.modules()):
                undo.enter_context(torch_private.without_forward_hooks(module, _is_of_the_engine))
            for part in self._parts:
                if self.are_all:
                    undo.enter_context(self._substituted(part))
                else:  # Between blocks, the hooks that are left look at all parameters.
                    undo.callback(_OnCopies(part, self._substituted).remove)
            yield

    @contextlib.contextmanager
    def _substituted(self, part: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for module in part.modules():
                own = module.named_parameters(recurse=False, remove_duplicate=False)
                copies = {key: self._copies[p] for key, p in own if p in self._copies}
                undo.enter_context(substituted(module, copies))
            yield


class _OnCopies(WrappedForward):
    slot, toggle = "gather", "sharding"

    def __init__(self, block: nn.Module, substituted: Callable[[nn.Module], Any]) -> None:
        super().__init__(block)
        self.substituted = substituted

    @torch_private.pausing_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.substituted(self.module):
            return torch_private.resuming_compiler(self.__wrapped__, args, kwargs)


def sharded_by_deepspeed(module: nn.Module) -> list[Any]:
    return [parameter for parameter in module.parameters() if hasattr(parameter, "ds_tensor")]


def _bytes_of(module: nn.Module) -> int:
    return sum(placement_of(p).shape.numel() * p.itemsize for p in sharded_by_deepspeed(module))


def _is_of_the_engine(hook: Any) -> bool:
    """DeepSpeed's own, or the reducer's, which checks that all ranks enter the same modules."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    home = getattr(function, "__module__", None) or ""
    return home.startswith(("deepspeed.", "metaopt.reduce.deepspeed"))
