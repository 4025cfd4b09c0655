"""Weights that a stage uses but another rank holds, such as an embedding that is tied to the head.

For each batch, the holder lends the values, and gets their gradient back.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from metaopt.meta.pipeline.channel import bytes_of
from metaopt.plugin import Group, RemoteParameter, unsharded


class Loan(NamedTuple):
    weight: int
    """Its place in a list that all ranks have alike."""
    borrower: int
    """A rank of the pipeline axis."""


class Loans:
    """Collective. All ranks go through the loans in one order, so none waits in a circle."""

    def __init__(
        self,
        loans: Collection[Loan],
        weights: Sequence[Any],
        holders: Mapping[int, int],
        group: Group,
    ) -> None:
        self._loans, self._weights, self._holders = sorted(loans), weights, holders
        self._group, self._transfers = group, []
        self.borrowed: dict[torch.Tensor, torch.Tensor] = {}
        """What takes the place of each remote parameter."""
        self._leaves: dict[int, torch.Tensor] = {}
        self._sums: dict[int, torch.Tensor] = {}
        self.lent: dict[int, torch.Tensor] = {}
        for index, borrower in self._loans:
            if holders[index] == group.rank:
                if index not in self.lent:
                    self.lent[index] = _local_values(weights[index])
                values = bytes_of(self.lent[index].detach().contiguous())
                self._transfers.append((group.start_send(values, borrower), values))
            elif borrower == group.rank:
                self._borrow(index, weights[index])

    def _borrow(self, index: int, weight: RemoteParameter) -> None:
        local = torch.empty(weight.local_shape, dtype=weight.dtype, device=self._group.device)
        self._group.start_receive(bytes_of(local), self._holders[index]).wait()
        self._leaves[index] = local.requires_grad_(weight.requires_grad and torch.is_grad_enabled())
        self.borrowed[weight] = weight.from_local(local)

    def collect(self, factor: float) -> None:
        """After a backward pass: add `factor` × its gradients, in at least float32."""
        for index, leaf in self._leaves.items():
            gradient, leaf.grad = leaf.grad, None
            if gradient is None or not factor:
                continue
            if index in self._sums:
                self._sums[index].add_(gradient, alpha=factor)
            else:
                self._sums[index] = gradient.to_dense().to(_sum_dtype(leaf)).contiguous() * factor

    def wait(self) -> None:
        while self._transfers:
            self._transfers.pop()[0].wait()

    def repay(self, divisor: float) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Collective. Returns what this rank has lent, each with its sum over `divisor`."""
        self.wait()
        group, repaid = self._group, []
        for index, borrower in self._loans:
            holder, exists = self._holders[index], torch.tensor([index in self._sums], device="cpu")
            if borrower == group.rank:
                for message in (exists, self._sums.pop(index)) if exists else (exists,):
                    group.start_send(bytes_of(message), holder).wait()
            elif holder == group.rank:
                group.start_receive(bytes_of(exists), borrower).wait()
                if exists:
                    lent = self.lent[index]
                    gradient = torch.empty(lent.shape, dtype=_sum_dtype(lent), device=group.device)
                    group.start_receive(bytes_of(gradient), borrower).wait()
                    repaid.append((lent, gradient.div_(divisor).to(lent.dtype)))
        return repaid


def _local_values(weight: torch.Tensor) -> torch.Tensor:
    """A plain tensor whose gradient goes to `weight`."""
    values: Any = unsharded(weight)
    return values.to_local() if hasattr(values, "to_local") else values  # type: ignore[no-any-return]


def _sum_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
