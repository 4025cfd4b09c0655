"""Finds the terms of a backward method's result that do not depend on the gradient that it got."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from metaopt import torch_private

aten = torch.ops.aten

_SUMS = {aten.add, aten.add_, aten.sub, aten.sub_, aten.rsub}
_BLANK = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten.zeros, aten.zeros_like, aten.new_zeros),
}
"""A kernel that torch does not see may write a gradient into these."""


class InjectionScaler(torch_private.TorchDispatchMode):
    """Multiplies those terms by `factor`, which `gradients` carry already.

    It follows the gradients through torch's operations. Where it loses them, as in `.item()`, in a
    kernel of the method's own or in a nested backward pass, it takes the method for linear.
    """

    def __init__(self, gradients: Sequence[Any], factor: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._gradients, self._factor = gradients, factor
        self._given = _by_memory(gradients)
        self._derived = dict(self._given)
        self._independent: dict[int, torch.Tensor] = {}
        self._is_lost = self._has_injected = False
        self.only_transforms = False
        """Whether it injected nothing, and passed no gradient on as it came."""

    def run(self, backward: Callable[..., Any]) -> Any:
        with self, torch_private.surrounding_recomputation(self._paused):
            results = backward(*self._gradients)
        memory = _by_memory(results).keys()
        injected = memory & self._independent.keys() - self._derived.keys()
        if self._is_lost or (memory - self._derived.keys() - injected):
            injected = set()  # A kernel has worked on a tensor that forward left.
        self.only_transforms = not (injected or self._has_injected or memory & self._given.keys())

        def scaled(leaf: Any) -> Any:
            return leaf * self._factor if _by_memory(leaf).keys() & injected else leaf

        return torch_private.map_leaves(scaled, results)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, op.overloadpacket
        if self._is_lost:
            return op(*args, **kwargs)
        reads = [] if packet in torch_private.READ_NO_VALUES else [args, kwargs]
        is_derived = self._is_derived(reads)
        if is_derived and packet in _SUMS and not self._is_derived(args[0]):
            self._has_injected, is_in_place = True, op.__name__.partition(".")[0].endswith("_")
            args = (
                args[0].mul_(self._factor) if is_in_place else args[0] * self._factor,
                *args[1:],
            )
        elif is_derived and packet in _SUMS and not self._is_derived(args[1]):
            self._has_injected, args = True, (args[0], args[1] * self._factor, *args[2:])
        result = op(*args, **kwargs)
        outputs = _by_memory([result, torch_private.written_by(op, args, kwargs)])
        if is_derived or packet in _BLANK:
            self._derived |= outputs
            self._is_lost = is_derived and isinstance(result, bool | int | float | complex)
        elif not op.is_view:
            self._independent |= outputs
        self._is_lost |= torch.is_grad_enabled()
        return result

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Reading a saved tensor may run a checkpoint's forward again."""
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            self.__enter__()  # type: ignore[no-untyped-call]

    def _is_derived(self, tree: Any) -> bool:
        return not self._derived.keys().isdisjoint(_by_memory(tree))


def _by_memory(tree: Any) -> dict[int, torch.Tensor]:
    """Views of one tensor share an entry. Keeping it keeps its number from being used again."""
    return {torch_private.storage_identity(t): t for t in torch_private.tensor_leaves(tree)}
