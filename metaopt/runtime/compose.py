"""`compose`: from a model, an optimizer and a strategy to a running stack."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt.cluster import Cluster, init
from metaopt.comm.agreement import together
from metaopt.errors import StrategyError, StrategyWarning
from metaopt.model.forward import unwrap_forwards
from metaopt.parameters.initial_values import WeightFiles
from metaopt.parameters.master_weights import undo_halving
from metaopt.parameters.table import Parameters
from metaopt.planning.hardware import memory_of
from metaopt.planning.plan import Plan, make_plan
from metaopt.plugin.base import Layer, MetaOptimizer
from metaopt.plugin.context import Context
from metaopt.plugin.job import Run
from metaopt.reduce.create import create_engine
from metaopt.runtime import preflight
from metaopt.runtime.layers import CountUpdates, UserOptimizer
from metaopt.runtime.optimizer import ComposedOptimizer
from metaopt.strategy import DistributedStrategy

Model = TypeVar("Model", bound=nn.Module)


def compose(
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer],
    strategy: DistributedStrategy,
    *,
    weights: str | os.PathLike[str] | None = None,
) -> tuple[Model, ComposedOptimizer]:
    """Collective. Wrap `optimizer` in the meta-optimizers that `strategy` turns on.

    Every rank starts from rank 0's weights. The model that comes back is the same object. A list
    of optimizers comes back as one, with one window, loss scale and gradient norm.

    `weights` is a safetensors file, or a folder of them, to start from instead. A model on the meta
    device takes its values from there or from its modules' initialisers: at stage 3 one block at a
    time, so that no rank holds all of it.

    A toggle that can't be applied is left out with a `StrategyWarning`, and `optimizer.plan` says
    why. With `strategy.strict` it is a `StrategyError`.
    """
    return compose_on(init(), model, optimizer, strategy, weights)


def compose_on(
    cluster: Cluster,
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer],
    strategy: DistributedStrategy,
    weights: str | os.PathLike[str] | None = None,
) -> tuple[Model, ComposedOptimizer]:
    """Collective over `cluster`."""
    facts: dict[str, str] = {}
    memory = -cluster._everyone.largest([-memory_of(cluster.device, cluster.local_world_size)])[0]
    with together(cluster._everyone, facts):
        if not isinstance(strategy, DistributedStrategy):
            raise StrategyError(f"compose needs a DistributedStrategy, but got {strategy!r:.80}.")
        facts |= preflight.describe_strategy(strategy)
        optimizers = preflight.checked_optimizers(optimizer)
        device = preflight.checked_device(model, optimizers, cluster.device)
        if strategy.engine == "deepspeed":
            preflight.check_for_deepspeed(model, optimizers, device)
        facts["whether weights= is given"] = str(weights is not None)
        files = None if weights is None else WeightFiles(weights, model)
        facts |= preflight.describe_training(model, optimizers)
        plan = make_plan(
            Context.of(
                model, optimizers, strategy, hosts=cluster._hosts, device=device, memory=memory
            )
        )
        facts["init's handle_signals"] = str(cluster._handles_signals)
        facts["the plan"] = ", ".join(plan.applied)
        facts["what the stack needs to see"] = plan._stack[0].context.needs
        for name, reason in plan.disabled.items():
            warnings.warn(f"{name} is left out: {reason}", StrategyWarning, stacklevel=3)

    undo_halving(model)
    unwrap_forwards(model)
    cluster._replay.models.add(model)
    engine = create_engine(
        strategy.engine,
        plan._parallelism(),
        cluster=cluster,
        replicas=plan._innermost().replicas,
        device=device,
        parameters=Parameters(model, optimizers),
        files=files,
    )
    with torch.no_grad():
        return model, _build(plan, Run(cluster, model, engine))


def _build(plan: Plan, run: Run) -> ComposedOptimizer:
    """Collective. Fold the plan into a stack, from the inside out."""
    members: list[MetaOptimizer] = []

    def wrap(layer: Layer, rule: bool) -> Layer:
        for member, context in reversed(plan._stack):
            if (member.tier == "rule") == rule:
                layer = member(layer, run, context)
                layer.setup()
                members.insert(0, layer)
        return layer

    update = CountUpdates(wrap(UserOptimizer(run), rule=True), run)
    wrap(update, rule=False)
    return ComposedOptimizer(plan, members, run)
