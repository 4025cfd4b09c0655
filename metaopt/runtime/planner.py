"""What `metaopt plan` says of one model on one cluster: whether it fits, and with what."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from metaopt.errors import MetaoptError, StrategyError
from metaopt.planning.forecast import Forecast, forecast
from metaopt.planning.hardware import Hardware
from metaopt.planning.peak import BatchShape
from metaopt.planning.remedy import find_remedy
from metaopt.runtime import factory
from metaopt.runtime.rehearsal.rehearser import Rehearser
from metaopt.strategy import DistributedStrategy


class Planner:
    """With no `optimizer` named, it takes the factory's own, or else AdamW or SGD.

    With `lora`, the model is frozen and gets an adapter of that rank on each linear layer.
    """

    def __init__(
        self,
        source: str,
        optimizer: str | None,
        *,
        hosts: Sequence[str],
        device_type: str,
        memory: int,
        hardware: Hardware | None = None,
        lora: int | None = None,
    ) -> None:
        self._hardware, self._rehearsers = hardware, dict[str, Rehearser]()
        self._source, self._hosts, self._lora = source, hosts, lora
        self._device_type, self._memory = device_type, memory
        self.model, self._own = factory.build(source, "meta", lora=lora)
        if self._own and optimizer:
            raise MetaoptError(f"{source} returns an optimizer. Leave out --optimizer.")
        self._names = [optimizer or "AdamW"] if optimizer or self._own else ["AdamW", "SGD"]

    def answer(self, strategy: DistributedStrategy, batch: BatchShape | None) -> Forecast:
        name, found = self.choose_optimizer(strategy)
        found = self._with_peak(found, name, batch)
        if not 0 < (memory := found.plan.innermost().memory) < found.needed:
            return found

        def needed(trial: DistributedStrategy, batch: BatchShape | None, exact: bool) -> float:
            try:
                other = self._forecast(trial, name)
            except StrategyError:
                return math.inf
            is_hopeless = other.needed > memory and not exact
            return (other if is_hopeless else self._with_peak(other, name, batch)).needed

        return dataclasses.replace(found, remedy=find_remedy(found, needed))

    def choose_optimizer(self, strategy: DistributedStrategy) -> tuple[str, Forecast]:
        """The one with which the fewest toggles are left out."""
        forecasts, errors = {}, []
        for name in self._names:
            try:
                forecasts[name] = self._forecast(strategy, name)
            except StrategyError as error:
                errors.append(error)
        if not forecasts:
            raise errors[0]
        return min(forecasts.items(), key=lambda item: len(item[1].plan.disabled))

    def _forecast(self, strategy: DistributedStrategy, name: str) -> Forecast:
        return forecast(
            self.model,
            self._own or [factory.optimizer_named(name, self.model)],
            strategy,
            hosts=self._hosts,
            device_type=self._device_type,
            memory=self._memory,
        )

    def _with_peak(self, found: Forecast, name: str, batch: BatchShape | None) -> Forecast:
        if batch is None:
            return found
        rehearser = self.rehearser(name)
        rehearsal = rehearser.rehearse(found.plan, batch)
        timing = self._hardware and rehearser.timing(rehearsal, self._hardware)
        return dataclasses.replace(found, peak=rehearsal.peak, timing=timing)

    def rehearser(self, name: str) -> Rehearser:
        """For the optimizer of that name. It keeps what it has rehearsed."""

        def build(depth: int | None) -> tuple[nn.Module, list[Optimizer]]:
            model, own = factory.build(self._source, "cpu", depth, self._lora)
            return model, own or [factory.optimizer_named(name, model)]

        if name not in self._rehearsers:
            self._rehearsers[name] = Rehearser(build, self.model)
        return self._rehearsers[name]
