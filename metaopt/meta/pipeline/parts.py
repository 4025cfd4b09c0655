"""Cuts a batch into micro-batches, where that keeps its result, and tries each new form of them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.meta.pipeline.forward import plain_values, require_values
from metaopt.meta.pipeline.model import StagedModel
from metaopt.meta.pipeline.needs import Needs
from metaopt.meta.pipeline.training import Part
from metaopt.plugin import Batch, MissingValues, Topology, note_fallback, pairs_rows, tensors_in

_PAIRS = "its loss_fn compares each row with others"


class Parts:
    def __init__(
        self,
        model: nn.Module,
        staged: StagedModel,
        topology: Topology,
        compute_loss: Callable[[Batch], tuple[torch.Tensor, float]],
    ) -> None:
        self._model, self._staged, self._compute_loss = model, staged, compute_loss
        self._modules = list(model.modules())
        self._replica = topology.collectives("pipeline", "data", "context", "tensor")
        self._needs: dict[bool, Needs] = collections.defaultdict(Needs)
        self._tried = set[Hashable]()
        self._hooks: dict[bool, int] = {}
        """How many the model had at the last trial, in training and in evaluation."""
        self._pairing = set[Hashable]()
        """The losses that need all rows of a batch at once."""

    def of(self, batch: Batch, count: int) -> tuple[list[Part], Needs]:
        """Collective over the replica. All data ranks run as many, since they reduce together."""
        batch, training = replace(batch, model=self._model), self._model.training
        while True:
            parts = self._cut(batch, count)
            new = [part for part in parts if self._form_of(part, len(parts)) not in self._tried]
            has_new_hooks = self._hooks.get(training) != self._count_hooks()
            most, tries, is_thorough = self._replica.largest([len(parts), len(new), has_new_hooks])
            if not (tries or is_thorough):
                break
            self._try(trial := (new or parts)[0], len(parts) > 1, bool(is_thorough))
            self._tried.add(self._form_of(trial, len(parts)))
            self._hooks[training] = self._count_hooks()
        return [
            Part(functools.partial(self._compute_loss, each), is_filler=index >= len(parts))
            for index, each in enumerate(parts + parts[-1:] * (most - len(parts)))
        ], self._needs[training]

    def _cut(self, batch: Batch, count: int) -> list[Batch]:
        reason = _PAIRS if _code_of(batch.loss_fn) in self._pairing else batch.obstacle
        if reason and min(count, batch.rows) > 1:
            note_fallback(self._model, "pipeline", f"runs a batch in one piece, since {reason}")
        return [batch] if reason else batch.split(count)

    def _form_of(self, part: Batch, count: int) -> Hashable:
        """What may decide the model's path, or whether a cut keeps the loss."""
        names = frozenset(name for name, value in part.kwargs.items() if value is not None)
        loss = _code_of(part.loss_fn), part.rows if _has_own_loss(part) and count > 1 else 0
        return self._model.training, len(part.args), names, loss

    def _count_hooks(self) -> int:
        return sum(map(torch_private.count_forward_hooks, self._modules))

    def _try(self, part: Batch, is_cut: bool, is_thorough: bool) -> None:
        """Collective over the replica."""
        loss_fn: Any = part.loss_fn

        def probed(output: Any, targets: Any) -> Any:
            try:
                result = loss_fn(output, targets)
            except MissingValues:
                raise
            except Exception:  # If it fails on all rows too, it does so in the next trial.
                raise _PairsRows from None
            require_values(tensors_in(result), "The loss")
            if pairs_rows(loss_fn, output, targets, part.rows):
                raise _PairsRows
            return result

        def call() -> Any:
            """The loss and its weight, or `None` if it pairs rows."""
            is_probed = is_cut and _has_own_loss(part)
            try:
                result = self._compute_loss(replace(part, loss_fn=probed) if is_probed else part)
            except _PairsRows:
                return None
            return plain_values(result, "The loss")

        needs = self._needs[self._model.training]
        if None in self._staged.survey(call, needs, self._replica, is_thorough):
            self._pairing.add(_code_of(loss_fn))


class _PairsRows(Exception):
    pass


def _has_own_loss(batch: Batch) -> bool:
    return batch.loss_fn is not None and batch.forward is None


def _code_of(function: Any) -> Hashable:
    """The same for a closure that is made anew in each step."""
    function = function.func if isinstance(function, functools.partial) else function
    code: Hashable = getattr(function, "__code__", function.__class__)
    return code
