"""Counts the matrix products, convolutions and attention of one forward and backward pass."""

from __future__ import annotations

import collections
import functools
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from metaopt import torch_private
from metaopt.model.operations import operations_of

_SECONDS_FOR_A_CALL = 30e-6
_MOST_OF_OTHERS = 20_000
"""After so many calls that are not the pass's, its backward may never come, and counting ends."""
_BATCHED = ("bmm", "baddbmm")
"""In attention, one of their backward products has the very form of a forward one."""


Place = Literal["outside", "start", "blocks", "head", "evaluation"]
"""Only under a pipeline does a call of the model go on from `start` to `blocks` and `head`."""


class Kind(NamedTuple):
    place: Place
    operator: str
    weight: tuple[int, ...]
    """The shape of the last operand."""


class Count:
    """It listens from when it is made until `stop`. Kernels get the arguments that they would."""

    _listening: ClassVar[list[Count]] = []
    _undo: ClassVar[Callable[[], None]]
    _thread = threading.local()

    def __init__(self) -> None:
        self.by_dtype = collections.defaultdict[torch.dtype, float](float)
        """The model's own operations."""
        self.recomputed = self.kernel_seconds = 0.0
        self.forward_calls = 0
        self.in_forward = collections.defaultdict[Kind, float](float)
        self.place: Place = "outside"
        """Where forward stands. Outside, a product under `no_grad` is not this model's."""
        self._owner, self._forms = threading.get_ident(), set[Hashable]()
        self._of_others, start = 0, time.perf_counter()
        if not Count._listening:
            Count._undo = torch_private.surround_kernels(_operators(), Count._run)
        Count._listening = [*Count._listening, self]
        self.cost = 2 * (time.perf_counter() - start)
        """Roughly the seconds that counting has added."""

    @property
    def is_listening(self) -> bool:
        return self in Count._listening

    @torch_private.never_compiled
    def stop(self) -> None:
        if self.is_listening:
            Count._listening = [each for each in Count._listening if each is not self]
            if not Count._listening:
                Count._undo()

    @staticmethod
    def _run(operator: Any, kernel: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if getattr(Count._thread, "is_in_kernel", False):  # One convolution calls another.
            return kernel(*args, **kwargs)
        Count._thread.is_in_kernel, start = True, time.thread_time()
        try:
            result = kernel(*args, **kwargs)
        finally:
            Count._thread.is_in_kernel = False
        seconds = time.thread_time() - start
        for count in Count._listening:
            count._note(operator, args, kwargs, result, seconds)
        return result

    def _note(self, operator: Any, args: Any, kwargs: Any, result: Any, seconds: float) -> None:
        self.cost += _SECONDS_FOR_A_CALL
        operands = [arg for arg in args if isinstance(arg, torch.Tensor)]
        is_dense = all(each.layout is torch.strided and not each.is_nested for each in operands)
        if not (operands and is_dense) or operands[0].is_meta or torch.compiler.is_compiling():
            return
        name = operator.overloadpacket.__name__
        form = name, *((each.shape, each.stride()) for each in operands)
        kwargs = {key: value for key, value in kwargs.items() if key != "out"}
        operations = operations_of(operator, args, kwargs, result)
        if torch_private.position_in_backward() is None:
            trains = torch.is_grad_enabled() or torch_private.is_in_custom_forward()
            is_own = trains if self.place == "outside" else self.place != "evaluation"
            if not is_own or threading.get_ident() != self._owner:
                self._of_others += 1
                if self._of_others == _MOST_OF_OTHERS:
                    self.stop()
                return
            self._forms.add(form)
            self.forward_calls += 1
            self.in_forward[Kind(self.place, name, tuple(operands[-1].shape))] += operations
        elif torch_private.is_recomputing() or (
            # In a compiled graph or a fused loss, it shows only in that backward repeats a call.
            torch_private.is_in_custom_backward() and form in self._forms and name not in _BATCHED
        ):
            self.recomputed += operations
            return
        self.kernel_seconds += seconds
        self.by_dtype[operands[0].dtype] += operations


@functools.cache
def _operators() -> list[Any]:
    """Those to which `operations_of` gives a count."""
    names = {str(packet).replace(".", "::") for packet in flop_registry} | {"aten::_grouped_mm"}

    def is_wanted(name: str) -> bool:
        return name in names or name.startswith("aten::_scaled_dot_product_")

    return [
        operator
        for operator in torch_private.operators_named(is_wanted)
        if not str(operator).endswith(("dtype", "dtype_out"))  # torch's formulas can't take these.
    ]
