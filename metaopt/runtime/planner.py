"""What `metaopt plan` says of one model on one cluster: whether it fits, and with what."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt.errors import MetaoptError, StrategyError
from metaopt.planning.cost import Cost
from metaopt.planning.forecast import Forecast, Remedy
from metaopt.planning.hardware import Hardware
from metaopt.planning.peak import BatchShape
from metaopt.planning.plan import make_plan
from metaopt.planning.prices import Prices, prices_for
from metaopt.planning.remedy import find_remedies
from metaopt.planning.timeline import seconds_to_send
from metaopt.planning.timing import Timing
from metaopt.plugin.context import Context
from metaopt.runtime import factory
from metaopt.runtime.rehearsal.gauge import Gauge
from metaopt.runtime.rehearsal.rehearser import Rehearser
from metaopt.strategy import DistributedStrategy


def forecast(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    strategy: DistributedStrategy,
    *,
    hosts: Sequence[str],
    device_type: str,
    memory: int = 0,
    gauge: Gauge | None = None,
) -> Forecast:
    """Without a batch. A `gauge` of these optimizers knows what it has rehearsed before."""
    gauge, device = gauge or Gauge(optimizers), torch.device(device_type)
    context = Context.of(model, optimizers, strategy, hosts=hosts, device=device, memory=memory)
    plan = make_plan(gauge.attach(context))
    return Forecast(plan, functools.cache(functools.partial(gauge.cost, plan)))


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
        self._gauges, self._adapted = dict[str, Gauge](), dict[int, Planner]()
        self._source, self._hosts, self._lora = source, hosts, lora
        self._device_type, self._memory = device_type, memory
        self.model, self._own = factory.build(source, "meta", lora=lora)
        if self._own and optimizer:
            raise MetaoptError(f"{source} returns an optimizer. Leave out --optimizer.")
        self._names = [optimizer or "AdamW"] if optimizer or self._own else ["AdamW", "SGD"]

    def answer(self, strategy: DistributedStrategy, batch: BatchShape | None) -> Forecast:
        name, found = self.choose_optimizer(strategy)
        found = self.with_batch(found, name, batch)
        if not 0 < (memory := found.plan.innermost().memory) < found.needed:
            return found

        def needed(trial: DistributedStrategy, remedy: Remedy, exact: bool) -> float:
            optimizer = factory.EIGHT_BIT if remedy.eight_bit_state else name
            try:
                planner = self._with_lora(remedy.lora) if remedy.lora else self
                other = planner.forecast_with(trial, optimizer, remedy.nodes)
                if other.plan.disabled.keys() - found.plan.disabled.keys():
                    return math.inf
                if exact or other.needed <= memory:
                    other = planner.with_batch(other, optimizer, remedy.batch)
            except MetaoptError:  # The model or the strategy does not allow this change.
                return math.inf
            return other.needed

        remedy, alternatives = find_remedies(found, needed)
        return dataclasses.replace(found, remedy=remedy, alternatives=alternatives)

    def choose_optimizer(self, strategy: DistributedStrategy) -> tuple[str, Forecast]:
        """The one with which the fewest toggles are left out."""
        forecasts, errors = {}, []
        for name in self._names:
            try:
                forecasts[name] = self.forecast_with(strategy, name)
            except StrategyError as error:
                errors.append(error)
            if name in forecasts and not forecasts[name].plan.disabled:
                break
        if not forecasts:
            raise errors[0]
        return min(forecasts.items(), key=lambda item: len(item[1].plan.disabled))

    def forecast_with(
        self, strategy: DistributedStrategy, name: str, nodes: int | None = None
    ) -> Forecast:
        """For the optimizer of that name, and with no batch."""
        if name not in self._gauges:
            self._gauges[name] = Gauge(_optimizers(name, self.model, self._own))
        gauge, per_node = self._gauges[name], self._hosts.count(self._hosts[0])
        more = [str(rank // per_node) for rank in range((nodes or 0) * per_node)]
        return forecast(
            self.model,
            gauge.optimizers,
            strategy,
            hosts=more or self._hosts,
            device_type=self._device_type,
            memory=self._memory,
            gauge=gauge,
        )

    def _with_lora(self, rank: int) -> Planner:
        if rank not in self._adapted:
            self._adapted[rank] = Planner(
                self._source,
                None,
                hosts=self._hosts,
                device_type=self._device_type,
                memory=self._memory,
                lora=rank,
            )
        return self._adapted[rank]

    def with_batch(self, found: Forecast, name: str, batch: BatchShape | None) -> Forecast:
        """It adds the peak, and on known hardware the time."""
        if batch is None:
            return found
        rehearser = self.rehearser(name)
        rehearsal = rehearser.rehearse(found.plan, batch)
        timing = rehearser.timing(rehearsal, self._hardware) if self._hardware else None
        if timing and self._hardware and found.plan.innermost().axis_size("replica") > 1:
            prices = prices_for(self._hardware, rehearsal.setting)
            timing = _with_block_steps(timing, found.cost(), prices)
        return dataclasses.replace(found, peak=rehearsal.peak, timing=timing)

    def rehearser(self, name: str) -> Rehearser:
        """For the optimizer of that name. It keeps what it has rehearsed."""

        def build(depth: int | None) -> tuple[nn.Module, list[Optimizer]]:
            model, own = factory.build(self._source, "cpu", depth, self._lora)
            return model, _optimizers(name, model, own)

        if name not in self._rehearsers:
            self._rehearsers[name] = Rehearser(build, self.model)
        return self._rehearsers[name]


def _optimizers(name: str, model: nn.Module, own: list[Optimizer] | None) -> list[Optimizer]:
    return own if own and name != factory.EIGHT_BIT else [factory.optimizer_named(name, model)]


def _with_block_steps(timing: Timing, cost: Cost, prices: Prices) -> Timing:
    """Replicas meet too rarely for a rehearsal with a batch to see it. Nothing hides a meeting."""
    seconds_in = dict(timing.seconds_in)
    seconds_in["communication"] += sum(
        count * seconds_to_send([message.collective], prices)
        for message, count in cost.messages.items()
        if message.purpose == "block steps"
    )
    return dataclasses.replace(timing, seconds_in=seconds_in)
