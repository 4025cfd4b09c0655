"""`compose`: from a model, an optimizer and a strategy to a running stack."""

from __future__ import annotations

import copy
import dataclasses
import functools
import gc
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt.cluster import Cluster, init
from metaopt.cluster.seat import Seat
from metaopt.comm.agreement import together
from metaopt.comm.tensors import broadcast_tensors
from metaopt.errors import CheckpointError, MetaoptError, StrategyError, StrategyWarning
from metaopt.model.chain import unwrap_forwards
from metaopt.model.ddp import imitate_ddp
from metaopt.model.fallbacks import forget_fallbacks
from metaopt.parameters.link import Link, unlink
from metaopt.parameters.loading.files import WeightFiles
from metaopt.parameters.table import ParameterTable, held
from metaopt.planning.plan import Plan, make_plan
from metaopt.plugin import registry
from metaopt.plugin.context import Context
from metaopt.plugin.hardware import memory_of
from metaopt.reduce.create import native_reducer
from metaopt.runtime import preflight
from metaopt.runtime.composition import Composition, earlier_composition
from metaopt.runtime.driver import Driver
from metaopt.runtime.healing import new_membership
from metaopt.runtime.layers import build_stack
from metaopt.runtime.optimizer import ComposedOptimizer
from metaopt.runtime.own_draws import OwnDraws, draw_alike
from metaopt.runtime.rehearsal.gauge import Gauge
from metaopt.runtime.same_batch import SameBatch
from metaopt.runtime.start import job_for, start
from metaopt.strategy import DistributedStrategy
from metaopt.topology import AXES, MODEL_AXES

Model = TypeVar("Model", bound=nn.Module)


@overload
def compose(
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer],
    strategy: DistributedStrategy,
    *,
    weights: str | os.PathLike[str] | None = None,
) -> tuple[Model, ComposedOptimizer]: ...


@overload
def compose(
    model: Model,
    optimizer: None,
    strategy: DistributedStrategy,
    *,
    weights: str | os.PathLike[str] | None = None,
) -> tuple[Model, None]: ...


def compose(
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    strategy: DistributedStrategy,
    *,
    weights: str | os.PathLike[str] | None = None,
) -> tuple[Model, ComposedOptimizer | None]:
    """Collective. Wrap `optimizer` in the meta-optimizers that `strategy` turns on.

    Every rank starts from rank 0's weights. The model that comes back is the same object. A list
    of optimizers comes back as one, with one window, loss scale and gradient norm.

    A further call for the same model, with an optimizer for other parameters, gives a second
    composed optimizer that steps by itself. The toggles that change the model must be the same.

    With `None` for the optimizer, the model is frozen, as a teacher or a reference is. It gets the
    strategy's sharding, splitting and precision, and `(model, None)` comes back.

    `weights` names what to start from instead: a safetensors file, a folder, or a Hugging Face
    model on the hub. A model on the meta device takes its values from there or from its modules'
    initialisers. If it is to be split or sharded, no rank ever holds all of it.

    A toggle that can't be applied is left out with a `StrategyWarning`, and `optimizer.plan` says
    why. With `strategy.strict` it is a `StrategyError`.
    """
    cluster = init()
    return compose_on(cluster, model, optimizer, strategy, weights, cluster.seat)


def compose_on(
    cluster: Cluster,
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    strategy: DistributedStrategy,
    weights: str | os.PathLike[str] | None = None,
    seat: Seat | None = None,
) -> tuple[Model, Any]:
    """Collective over `cluster`."""
    facts: dict[str, str] = {}
    memory = -cluster.everyone.largest([-memory_of(cluster.device, cluster.local_world_size)])[0]
    with together(cluster.everyone, facts):
        if not isinstance(strategy, DistributedStrategy):
            raise StrategyError(f"compose needs a DistributedStrategy, but got {strategy!r:.80}.")
        facts |= preflight.describe_strategy(strategy)
        optimizers = [] if optimizer is None else preflight.checked_optimizers(optimizer)
        earlier = earlier_composition(model, optimizers, strategy)
        facts["whether the model has another composed optimizer"] = str(earlier is not None)
        if earlier and weights is not None:
            raise MetaoptError("weights= belongs in the first compose of a model.")
        device = preflight.checked_device(model, optimizers, cluster.device, earlier is not None)
        if optimizer is None:
            strategy = _for_forward_alone(strategy)
            model.requires_grad_(False)
        if strategy.engine == "deepspeed":
            preflight.check_for_deepspeed(model, optimizers, device)
        facts["whether weights= is given"] = str(weights is not None)
        files = None if weights is None else WeightFiles(weights, model, optimizers)
        facts |= preflight.describe_training(model, optimizers)
        context = Context.of(
            model, optimizers, strategy, hosts=cluster.hosts, device=device, memory=memory
        )
        context = dataclasses.replace(context, elastic_replicas=seat.replicas if seat else 0)
        gauge = Gauge(optimizers)
        plan = earlier[1].plan_for(context) if earlier else make_plan(gauge.attach(context))
        if seat and optimizers and not plan.innermost().is_elastic:
            why = plan.disabled.get("elastic", "it is off. Set strategy.elastic = True.")
            raise StrategyError(
                f"This job is one of {seat.replicas} replicas, and would train by itself without "
                f"elastic. But {why}"
            )
        if files is not None:
            plan = dataclasses.replace(plan, initialised=files.new, unused=files.unused)
        if plan.unused and strategy.strict:
            raise CheckpointError(
                f"weights= has {len(plan.unused)} tensors for which the model has no place: "
                f"{plan.unused[:3]}. (This is an error because strategy.strict is on.)"
            )
        preflight.check_for_ranks(model, plan.innermost())
        facts["init's handle_signals"] = str(cluster.handles_signals)
        facts["the plan"] = ", ".join(name for _, name, _ in plan.member_rows)
        if strategy.auto:
            chosen = plan.reducer_settings()
            facts["the sharding"] = f"{chosen.stage, chosen.degree, chosen.keep_gathered}"
        facts["what the stack needs to see"] = plan.stack[0].context.needs
        for warning in plan.warnings():
            warnings.warn(warning, StrategyWarning, stacklevel=3)

    if earlier is not None:
        return model, _add_optimizer(
            cluster, plan, ParameterTable(model, optimizers), device, *earlier
        )
    if plan.reducer_settings().stage == 3 and cluster.replay.models:
        gc.collect()  # A sharded model is a reference cycle, with process groups in it.
    readers = plan.innermost().grid.readers
    shares_draws = seat is not None or (len(readers) > 1 and draw_alike(cluster.everyone, readers))
    unlink(model)
    unwrap_forwards(model)
    forget_fallbacks(model)
    settings, usable = plan.reducer_settings(), plan.innermost().usable_memory
    is_asked = settings.stage == 3 or "recompute" in plan.applied
    resident = _resident_bytes(plan, gauge) if is_asked else float
    job = start(cluster, plan, settings, ParameterTable(model, optimizers), device, files)
    job.resident_bytes, job.link.spare_bytes = resident, lambda: usable - resident()
    if seat and optimizers:
        job.membership = new_membership(cluster, facts, plan.strategy.elastic_configs.typed)
        job.link.elastic_job, job.reducer.gradient_may_be_final = job, False
        if not any(member.tier == "replica" for member, _ in plan.stack):
            job.window.meet = lambda message: job.meet("gradients", message, True, False)()
    with job.using_shards():
        stack = build_stack(plan, job, ["model"] if optimizer is None else registry.TIERS)
        own_draws = OwnDraws(model, job.topology.data_rank, device) if shares_draws else None
        cluster.replay.models[model] = shares_draws
        same_batch = SameBatch(model, job.topology.collectives(*MODEL_AXES))
        if optimizer is None:
            return model, None
        driver = Driver(*stack, job, cluster, same_batch, own_draws)
        composed = ComposedOptimizer(plan, driver)
        imitate_ddp(model)
        Composition.record(strategy, plan, job, same_batch, own_draws)
        cluster.follow(job.topology, plan.innermost().micro_batches)
        if driver.healing is not None:
            driver.healing.join()
            driver.note_resumed()
    return model, composed


def _add_optimizer(
    cluster: Cluster,
    plan: Plan,
    table: ParameterTable,
    device: torch.device,
    link: Link,
    earlier: Composition,
) -> ComposedOptimizer:
    """Collective. A stack of its own for other parameters of a model that has its final form."""
    topology, settings = link.topology, earlier.settings_for(plan)
    own = set(table.model.parameters())
    outside = [entry[0] for entry in held(table.model, table.optimizers).values()]
    broadcast_tensors(topology.collectives(*AXES), [p for p in outside if p not in own])
    masters, groups = earlier.masters.for_other_shards(), cluster.process_groups
    reducer = native_reducer(
        settings, table, masters, groups, topology.grid, device, earlier.gatherer
    )
    job = job_for(reducer, settings, link, cluster)
    if settings.half_weights:
        link.precise_weights = functools.partial(job.shards.precise_weights, link.precise_weights)
    earlier.add(job)
    with job.using_shards():
        driver = Driver(
            *build_stack(plan, job), job, cluster, earlier.same_batch, earlier.own_draws
        )
        return ComposedOptimizer(plan, driver)


def _resident_bytes(plan: Plan, gauge: Gauge) -> Callable[[], float]:
    """It rehearses at its first call, which most jobs never make."""
    if (bound := plan.innermost().negligible_bytes) is not None:
        return lambda: bound
    cost = gauge.later(plan)
    return lambda: cost().in_pass


def _for_forward_alone(strategy: DistributedStrategy) -> DistributedStrategy:
    """Without the toggles that concern only gradients and updates. Replicas decide who shares."""
    strategy = copy.deepcopy(strategy)
    for member in registry.members():
        if member.tier not in ("model", "replica", "parallel", "precision"):
            setattr(strategy, member.name, False)
    strategy.engine = "native"
    return strategy
