"""Forward and backward for one batch, in the order of a schedule."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from metaopt.meta.pipeline.backward import backward_for_inputs
from metaopt.meta.pipeline.forward import Handover, plain_values
from metaopt.meta.pipeline.loans import Loans
from metaopt.meta.pipeline.model import StagedModel
from metaopt.meta.pipeline.needs import Needs
from metaopt.meta.pipeline.schedule import Action
from metaopt.meta.pipeline.timetable import Exchange, Message, Timetable
from metaopt.plugin import BackwardPasses, ForkedGenerators

ComputeLoss = Callable[[], tuple[torch.Tensor, float]]


class Part(NamedTuple):
    """One micro-batch."""

    compute_loss: ComputeLoss
    is_filler: bool
    """Whether it runs only because other data ranks have more, and so counts for nothing."""


@dataclass
class _InFlight:
    """A micro-batch between its forward and its backward in one stage."""

    leaves: Sequence[torch.Tensor | None]
    outputs: Sequence[torch.Tensor]
    weight: float = 0.0
    finish: Callable[[], None] | None = None
    """The second half of its backward."""


@dataclass
class _Gradients:
    """What a stage sends to the one before."""

    values: Sequence[torch.Tensor | None]
    weight: float
    unit: float | None
    loss_dtype: torch.dtype


@dataclass(eq=False)
class BatchRun:
    model: StagedModel
    needs: Needs
    parts: Sequence[Part]
    passes: BackwardPasses
    splits_backward: bool
    _in_flight: dict[tuple[int, int], _InFlight] = field(default_factory=dict)
    _losses: list[tuple[torch.Tensor, float]] = field(default_factory=list)
    _loss_dtype: torch.dtype = torch.float32

    def run(self, timetable: Timetable) -> torch.Tensor:
        """Collective. Returns the batch's loss."""
        model, group = self.model, self.model.group
        self._generators = ForkedGenerators(group.device)
        with model.buffers.shared(), model.lending(self.needs) as loans:
            self._loans: Loans = loans
            is_owed = any(lent.requires_grad for lent in loans.lent.values())
            self._passes_left = len(self.parts) * len(model.own) + is_owed
            for entry in timetable:
                match entry:
                    case Exchange():
                        model.channel.exchange(entry)
                    case Action("forward", stage, part):
                        self._forward(stage, part)
                    case Action("weights", stage, part):
                        self._finish(self._in_flight.pop((stage, part)))
                    case Action(kind, stage, part):
                        self._backward(stage, part, in_halves=kind == "inputs")
            repaid = loans.repay(self.passes.factor(self.passes.weight))
            if is_owed:
                lent, gradients = zip(*repaid, strict=True) if repaid else ((), ())
                self._pass(
                    self.passes.weight, functools.partial(torch.autograd.backward, lent, gradients)
                )
        return self._share_loss()

    def _forward(self, stage: int, index: int) -> None:
        model, part = self.model, self.parts[index]
        received = model.channel.take(Message(stage - 1, stage, index)) if stage else None
        result, leaves = received if received else (None, [])
        if not isinstance(result, tuple):  # Or the pass has ended early, and its loss goes on.
            with model.buffers.kept() if part.is_filler else contextlib.nullcontext():
                run, result = model.run_stage(
                    stage, part.compute_loss, result, self.needs, self._generators, index
                )
            leaves = leaves or run.leaves
        if not isinstance(result, Handover):
            result = plain_values(result, "The loss")
        if stage + 1 < model.count:
            outputs = model.channel.put(Message(stage, stage + 1, index), result)
            self._in_flight[stage, index] = _InFlight(leaves, outputs)
            return
        loss, weight = result[0]  # type: ignore[index]
        scaled, weight = self.passes.scaled(
            loss, 0.0 if part.is_filler else weight, len(self.parts)
        )
        # A copy, since some losses are a view of all their terms.
        self._losses.append((loss.detach().reshape(()).clone(), weight))
        self._loss_dtype = loss.dtype
        self._in_flight[stage, index] = _InFlight(leaves, [scaled], weight)

    def _backward(self, stage: int, index: int, in_halves: bool) -> None:
        model, passes, flight = self.model, self.passes, self._in_flight[stage, index]
        given = self._take_gradients(stage, index) if stage + 1 < model.count else None
        if stage == model.own[-1]:
            passes.weight += flight.weight
        pairs = zip(flight.outputs, given or map(torch.ones_like, flight.outputs), strict=True)
        used = [(root, g) for root, g in pairs if g is not None and root.requires_grad]
        roots, gradients = [root for root, _ in used], [gradient for _, gradient in used]
        if in_halves and self.splits_backward:
            inputs = [leaf for leaf in flight.leaves if leaf is not None]
            with passes.run_for_inputs(flight.weight):
                flight.finish = backward_for_inputs(roots, gradients, inputs)
        if flight.finish is None:
            self._pass(flight.weight, functools.partial(torch.autograd.backward, roots, gradients))
        if stage:
            values = [None if leaf is None else leaf.grad for leaf in flight.leaves]
            message = _Gradients(values, flight.weight, passes.unit, self._loss_dtype)
            model.channel.put(Message(stage, stage - 1, index), message)
        if not in_halves:
            del self._in_flight[stage, index]

    def _take_gradients(self, stage: int, index: int) -> Sequence[torch.Tensor | None]:
        flight = self._in_flight[stage, index]
        if (received := self.model.channel.take(Message(stage + 1, stage, index))) is None:
            flight.weight = self.passes.unit = 1.0
            return [torch.zeros_like(output) for output in flight.outputs]
        message: _Gradients = received.value
        flight.weight, self.passes.unit = message.weight, message.unit
        self._loss_dtype = message.loss_dtype
        return message.values

    def _finish(self, flight: _InFlight) -> None:
        if flight.finish is not None:
            self._pass(flight.weight, flight.finish)

    def _pass(self, weight: float, backward: Callable[[], None]) -> None:
        self._passes_left -= 1
        with self.passes.run(weight, is_last=not self._passes_left):
            backward()
        self._loans.collect(self.passes.factor(weight) if weight else 0.0)

    def _share_loss(self) -> torch.Tensor:
        group = self.model.group
        loss = torch.zeros(1, dtype=torch.float64, device=group.device)
        if terms := [each.double() * weight for each, weight in self._losses if weight]:
            loss += sum(terms) / self.passes.weight
        elif self._losses:
            loss += self._losses[0][0]
        group.broadcast(loss, group.size - 1)
        if group.largest([self._generators.has_drawn])[0]:
            self._generators.advance()
        return loss[0].to(self._loss_dtype)
