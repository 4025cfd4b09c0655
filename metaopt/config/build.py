"""`from_config`: from a model and a recipe to a running stack."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ConstantLR

from metaopt.cluster import init
from metaopt.comm.agreement import together
from metaopt.config.groups import named_parameters, sort_into_groups
from metaopt.config.optimizers import as_rule
from metaopt.config.recipe import Recipe
from metaopt.config.source import Source, blaming, convert
from metaopt.errors import MetaoptError, StrategyError, StrategyWarning
from metaopt.optim import Schedule
from metaopt.runtime.compose import Model, compose
from metaopt.runtime.optimizer import ComposedOptimizer
from metaopt.runtime.scheduler import WrappedScheduler
from metaopt.strategy import DistributedStrategy, assign, turned_off

Toggles: TypeAlias = DistributedStrategy | Mapping[str, Any] | str | os.PathLike[str]

_log = logging.getLogger(__name__)


def from_config(
    model: Model,
    path_or_dict: Source,
    *,
    strategy: Toggles | None = None,
    loss: nn.Module | None = None,
    values: Mapping[str, Any] | None = None,
    name: str | None = None,
    steps_per_epoch: int | None = None,
    kind: str | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> tuple[Model, ComposedOptimizer, WrappedScheduler]:
    """Collective. Build groups, optimizer, schedule and stack from our recipe or another tool's.

    Call the scheduler's `step` after every `optimizer.step()`. What can't be honoured is a
    `StrategyError` on every rank, or a `StrategyWarning` that lists it.

    Args:
        path_or_dict: A file, a preset's name, a mapping, or flags as one string or a list.
        strategy: Toggles to lay over the recipe's: a strategy, a mapping, a file or a preset.
        loss: A module whose parameters are trained too. Patterns see them as `loss.NAME`.
        values: Fills in or replaces keys of the config, by dotted path: DeepSpeed's "auto", say.
        name: Which of the configs in a Graphcore file.
        steps_per_epoch: Updates in an epoch, for a schedule that counts epochs.
        kind: Whose format it is, where that is not recognised.
        weights: As for `compose`.
    """
    cluster = init()
    facts: dict[str, str] = {}
    with together(cluster.everyone, facts):
        if not (isinstance(model, nn.Module) and isinstance(loss, nn.Module | None)):
            raise MetaoptError("from_config needs a torch.nn.Module as the model, and as the loss.")
        converted = convert(
            path_or_dict,
            kind=kind,
            name=name,
            values=values,
            steps_per_epoch=steps_per_epoch,
            ranks=cluster.world_size,
        )
        recipe = converted.recipe
        if converted.kind != "metaopt" and cluster.rank == 0:
            # Python shows this level by default. A kind that the caller named is no news.
            level = logging.INFO if kind else logging.WARNING
            _log.log(level, "%s: read as a %s config.", converted.origin, converted.kind)
        facts["the schedule"] = _summary(repr(recipe.schedule))
        if strategy is not None:
            _lay_over(recipe.strategy, strategy)
        with blaming(converted.origin):
            if recipe.optimizer is None:
                raise StrategyError(
                    "it names no optimizer. Add one, or pass it as values={'optimizer': {...}}."
                )
            optimizers, frozen = _optimizers(recipe, model, loss)
        if converted.notes:
            warnings.warn(converted.warning, StrategyWarning, stacklevel=2)

    with _freezing(frozen):
        model, optimizer = compose(model, optimizers, recipe.strategy, weights=weights)
    if recipe.schedule is None:  # This one leaves the rates as it finds them.
        return model, optimizer, optimizer.wrap_scheduler(ConstantLR(optimizer, 1.0, 0))
    return model, optimizer, optimizer.wrap_scheduler(Schedule(optimizer, recipe.schedule))


def _optimizers(
    recipe: Recipe, model: nn.Module, loss: nn.Module | None
) -> tuple[list[Optimizer], list[nn.Parameter]]:
    assert recipe.optimizer is not None
    parameters = named_parameters({"": model} if loss is None else {"": model, "loss": loss})
    if not parameters:
        raise StrategyError("the model has no parameters to train.")
    factors = [1.0] * len(parameters)
    if recipe.layer_decay:
        factors = recipe.layer_decay.factors(model, parameters)
    choices, frozen = sort_into_groups(parameters, recipe.optimizer, recipe.rules, factors)
    if (inner := as_rule(choices, recipe.strategy)) is not None:
        return [inner], frozen
    return [choice.build(groups) for choice, groups in choices.items()], frozen


def _lay_over(base: DistributedStrategy, top: Toggles) -> None:
    """A mapping gives what it holds. A whole strategy gives what differs from the defaults."""
    if isinstance(top, Mapping):
        DistributedStrategy.from_dict(top)  # For its errors.
        fields = {field: value for field, value in top.items() if field != "version"}
    else:
        if isinstance(top, str | os.PathLike):
            top = DistributedStrategy.load(top)
        if not isinstance(top, DistributedStrategy):
            raise StrategyError(f"strategy must be a strategy, a mapping or a file: {top!r:.80}.")
        defaults = DistributedStrategy().to_dict()
        fields = {
            field: {k: v for k, v in value.items() if v != defaults[field][k]}
            if isinstance(value, dict)
            else value
            for field, value in top.to_dict().items()
            if value != defaults.get(field, value)
        }
        fields |= {name: False for name in turned_off(top) if not getattr(base, name)}
    assign(base, fields)


@contextlib.contextmanager
def _freezing(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """They stay frozen, unless the block fails."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    except BaseException:
        for parameter in trainable:
            parameter.requires_grad_(True)
        raise


def _summary(text: str) -> str:
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    return text if len(text) <= 300 else f"{text[:300]}... ({digest})"
