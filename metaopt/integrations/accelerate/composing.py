"""Composes each prepared optimizer with the prepared models whose parameters it holds."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from metaopt.cluster import Cluster
from metaopt.comm.agreement import agree
from metaopt.comm.tensors import broadcast_tensors
from metaopt.errors import MetaoptError, StrategyError
from metaopt.integrations.accelerate.optimizer import PreparedOptimizer
from metaopt.integrations.grid import require_same_readers
from metaopt.meta.amp.casting import cast_forwards
from metaopt.model.forward import entry_points
from metaopt.model.names import names_in
from metaopt.parameters.link import links_of
from metaopt.parameters.table import all_tensors
from metaopt.runtime.compose import compose
from metaopt.runtime.replaced import replaced
from metaopt.strategy import DistributedStrategy
from metaopt.topology import Grid


class Models(nn.Module):
    """Several models that one optimizer trains. In a `ModuleList` they would pass for blocks."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        for number, model in enumerate(models):
            self.add_module(f"model_{number}", model)


class Composer:
    """Models and optimizers may come in any order, so each waits for what belongs with it.

    Args:
        half: The dtype of autocast, for the models that are not composed.
        on_change: Is called after each round in which something was composed.
    """

    def __init__(
        self,
        cluster: Cluster,
        strategy: DistributedStrategy,
        grid: Grid,
        half: torch.dtype | None,
        on_change: Callable[[], None],
    ) -> None:
        self._cluster, self._strategy, self._grid = cluster, strategy, grid
        self._half, self._on_change = half, on_change
        self._new: list[nn.Module] = []
        self._waiting: list[PreparedOptimizer] = []
        self._loose: list[nn.Module] = []
        """The models that could be trained, but whose parameters no composed optimizer holds."""
        self._roots: list[nn.Module] = []
        """What has been given to `compose` with an optimizer."""
        self._triggers = contextlib.ExitStack()
        self._successors = WeakTensorKeyDictionary()

    def add(self, thing: nn.Module | PreparedOptimizer) -> None:
        if isinstance(thing, PreparedOptimizer):
            self._waiting.append(thing)
        elif not links_of(thing):  # The script may have composed a frozen one, with `weights=`.
            self._new.append(thing)

    def compose_complete(self) -> None:
        """Collective. Compose the frozen models, and the optimizers that lack no model."""
        self._triggers.close()
        new, self._new = self._new, []
        self._loose += new
        facts = {"the number of models and of optimizers": f"{len(new)}, {len(self._waiting)}"}
        agree(self._cluster.everyone, facts)
        held = {p for model in (*self._loose, *self._roots) for p in model.parameters()}
        self._compose([each for each in self._waiting if self._parameters_of(each) <= held])
        wanted = self._parameters_of(*self._waiting)
        for model in _outermost([model for model in new if model in self._loose]):
            if any(p.requires_grad or p in wanted for p in model.parameters()):
                self._keep_whole(model)
            else:
                compose(model, None, self._strategy)
                self._loose = [each for each in self._loose if each not in model.modules()]
        self._on_change()
        for model in (each for each in self._loose if not wanted.isdisjoint(each.parameters())):
            self._settle_at_first_pass(model)

    def settle(self) -> None:
        """Collective if an optimizer still waits. Its other parameters belong to no model, then."""
        if self._waiting:
            self._triggers.close()
            self._compose(list(self._waiting))
            self._on_change()

    def present(self, parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """The script may have listed them before `compose` put others in their places."""
        listed = [parameters] if isinstance(parameters, torch.Tensor) else parameters
        return [self._successors.get(parameter, parameter) for parameter in listed]

    def require_no_loose_gradient(self) -> None:
        for model in self._loose:
            if any(p.grad is not None for p in model.parameters()):
                raise MetaoptError(
                    f"A prepared {type(model).__name__} has a gradient, but no prepared optimizer "
                    "holds its parameters, so the ranks would not average that. Give its optimizer "
                    "to prepare too, or freeze it with requires_grad_(False)."
                )

    def _compose(self, optimizers: Sequence[PreparedOptimizer]) -> None:
        """Collective. Optimizers that share a model are composed with one root."""
        for optimizer in optimizers:
            models = self._models_of([optimizer])
            for _ in optimizers:
                sharers = [
                    each for each in optimizers if set(self._models_of([each])) & set(models)
                ]
                models = self._models_of(sharers)
            before = names_in(root := self._root_of(models))
            optimizer.optimizer = compose(root, optimizer.plain, self._strategy)[1]
            after = {name: parameter for parameter, name in names_in(root).items()}
            for parameter, name in before.items():
                if after.get(name, parameter) is not parameter:
                    self._successors[parameter] = after[name]
            self._waiting.remove(optimizer)
            require_same_readers(optimizer.optimizer, self._grid)

    def _parameters_of(self, *optimizers: PreparedOptimizer) -> set[torch.Tensor]:
        groups = (group for optimizer in optimizers for group in optimizer.plain.param_groups)
        return set(self.present(p for group in groups for p in group["params"]))

    def _models_of(self, optimizers: Sequence[PreparedOptimizer]) -> list[nn.Module]:
        """The roots and the loose models of which they hold parameters."""
        own, candidates = self._parameters_of(*optimizers), _outermost([*self._roots, *self._loose])
        return [model for model in candidates if not own.isdisjoint(model.parameters())]

    def _root_of(self, models: Sequence[nn.Module]) -> nn.Module:
        if len(models) > 1 and any(model in self._roots for model in models):
            raise StrategyError(
                "This optimizer holds parameters of several models, of which one has been prepared "
                "with another optimizer. Give all of them to one call of prepare."
            )
        root = models[0] if len(models) == 1 else Models(models)
        if root not in self._roots:
            self._roots.append(root)
            self._loose = [model for model in self._loose if model not in root.modules()]
        return root

    def _keep_whole(self, model: nn.Module) -> None:
        """Collective. Until an optimizer comes, it has rank 0's weights and runs under autocast."""
        tensors = [tensor for tensor in all_tensors(model, []).values() if not tensor.is_meta]
        agree(self._cluster.everyone, {"a model's shapes": str([t.shape for t in tensors])})
        broadcast_tensors(self._cluster.everyone, tensors)
        if self._half is not None:
            keep_fp32 = self._strategy.amp_configs["keep_fp32"]
            cast_forwards(model, self._cluster.device.type, self._half, keep_fp32, None)

    def _settle_at_first_pass(self, model: nn.Module) -> None:
        """A hook would come too late, since torch has looked `forward` up by then."""

        def forward(module: nn.Module, before: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():  # One rank may evaluate by itself.
                return before(*args, **kwargs)
            self.settle()
            return module.forward(*args, **kwargs)

        for module in (each for each in model.modules() if entry_points(each) == [each]):
            trigger = functools.partial(forward, module, module.forward)
            functools.update_wrapper(trigger, module.forward, updated=())
            self._triggers.enter_context(replaced(module, forward=trigger))


def _outermost(models: Sequence[nn.Module]) -> list[nn.Module]:
    inner = {module for model in models for module in model.modules() if module is not model}
    return [model for model in models if model not in inner]
