"""One call of a head, kept so that its product can be taken later, for chosen positions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from metaopt.model.split.tensor import Followed, SplitTensor, whole_of


class Projection:
    """Collective where the input is split. It is `F.linear(hidden, weight, bias)`, put off.

    It has copies of its operands, since logits may be read after the update.
    """

    def __init__(
        self, hidden: Any, weight: torch.Tensor, bias: torch.Tensor | None, chunk_size: int
    ) -> None:
        device = hidden.device.type
        is_cast = torch.is_autocast_enabled(device) and hidden.dtype != torch.float64
        self.dtype = torch.get_autocast_dtype(device) if is_cast else hidden.dtype
        self.shape = (*hidden.shape[:-1], weight.shape[0])
        self.most_labels: Callable[[], int] | None = None
        """Gives a bound on the number of labels, for which the host need not wait."""
        is_cut = isinstance(hidden, SplitTensor) and hidden.axis.name == "context"
        self._context_axis = hidden.axis if is_cut else None
        self.hidden = whole_of(hidden).flatten(0, -2).to(self.dtype, copy=True)
        self._operands = [_Snapshot(t, self.dtype) for t in (weight, bias) if t is not None]
        self.has_graph = self.hidden.requires_grad or any(o.has_graph for o in self._operands)
        self._chunk_size = chunk_size

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return F.linear(hidden, *(operand.read() for operand in self._operands))

    def reduce(
        self, positions: torch.Tensor, function: Callable[..., torch.Tensor], *others: torch.Tensor
    ) -> torch.Tensor:
        """`function(logits, *others)` at these positions, each of which it must treat by itself.

        Backward computes all chunks but the last one again, so it holds one chunk at a time.
        """
        axis = self._context_axis

        def run(hidden: torch.Tensor, *own: torch.Tensor) -> Any:
            if is_shared_out and len(hidden) >= axis.size:  # type: ignore[union-attr]
                hidden = SplitTensor.cut(hidden, 0, axis)  # type: ignore[arg-type]
            return whole_of(function(self.logits(hidden), *own))

        is_shared_out = axis is not None and bool(axis.running)
        count = max(-(-len(positions) // self._chunk_size), 1)
        tensors = self.hidden.index_select(0, positions), *others
        *chunks, last = zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True)
        if not (self.has_graph and torch.is_grad_enabled()):
            return torch.cat([run(*chunk) for chunk in (*chunks, last)])
        options: Any = {"use_reentrant": False, "preserve_rng_state": False}
        return torch.cat([*(checkpoint(run, *chunk, **options) for chunk in chunks), run(*last)])


class _Snapshot:
    """A parameter's present values. The gradients of its reads add up in at least float32."""

    def __init__(self, parameter: Any, dtype: torch.dtype) -> None:
        tensor = parameter.resolved() if isinstance(parameter, Followed) else parameter
        self._split = (tensor.parts, tensor.axis) if isinstance(tensor, SplitTensor) else None
        local = tensor.local if self._split else tensor
        self.has_graph = local.requires_grad and torch.is_grad_enabled()
        # A frozen one stays as it is, unless it only stands for values that are gathered now.
        is_steady = type(local) in (torch.Tensor, torch.nn.Parameter) and not local.requires_grad
        self._values = local.detach().to(dtype, copy=not is_steady)
        if self.has_graph:
            zero = self._values.new_zeros((), dtype=torch.promote_types(dtype, torch.float32))
            self._sum = _StandIn.apply(local, zero.expand(local.shape))  # type: ignore[no-untyped-call]

    def read(self) -> torch.Tensor:
        values = _StandIn.apply(self._sum, self._values) if self.has_graph else self._values  # type: ignore[no-untyped-call]
        return SplitTensor(values, *self._split, True) if self._split else values


class _StandIn(torch.autograd.Function):
    """Gives `values`, whose gradient goes to `tensor`."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None
