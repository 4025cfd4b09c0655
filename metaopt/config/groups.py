"""Sorts parameters into groups, by the rules of a recipe."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field
from typing import Any, Literal, NamedTuple

from torch import nn

from metaopt.config.optimizers import ALL_SETTINGS, Choice, options_for
from metaopt.errors import StrategyError
from metaopt.model.names import plain_name
from metaopt.options.config_file import Section
from metaopt.options.typed import Option, checked, filled, located, option, options_of, suggest

Kind = Literal["bias", "norm", "embedding", "vector", "matrix", "kernel"]


class Named(NamedTuple):
    names: list[str]
    """A tied parameter has several."""
    parameter: nn.Parameter
    owners: list[nn.Module]


_KINDS: dict[Kind, Callable[[Named], bool]] = {
    "bias": lambda p: any("bias" in name for name in p.names),
    "norm": lambda p: any(map(_is_norm, p.owners)),
    "embedding": lambda p: any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in p.owners),
    "vector": lambda p: p.parameter.ndim <= 1,
    "matrix": lambda p: p.parameter.ndim == 2,
    "kernel": lambda p: p.parameter.ndim >= 2 and not _KINDS["embedding"](p),
}


@dataclass(kw_only=True)
class Selection:
    match: list[str] = option([], "Patterns, of which a name must match one. Empty is all.")
    kind: list[Kind] = option([], "Kinds, of which a parameter must be one. Empty is all.")
    exclude: list[str] = option([], "Patterns, of which a name must match none.")
    optional: bool = option(False, "Whether a pattern may match nothing.")
    lr_factor: float = option(1.0, "Multiplies the rate, under any schedule.", at_least=0)
    freeze: bool = option(False, "Turns requires_grad off.")


@dataclass
class Rule:
    """One entry of `groups`. Every rule that selects a parameter applies to it, in order."""

    selection: Selection
    optimizer: Choice | None = None
    settings: Section = field(default_factory=Section)
    """The optimizer's. They are checked once it is known which optimizer a parameter has."""
    source: object = None
    label: str = ""

    @classmethod
    def read(cls, spec: Any, label: str) -> Rule:
        own = options_of(Selection)
        checked(dict.fromkeys([*own, "optimizer", *ALL_SETTINGS], Option(object)), spec, label)
        selection = filled(Selection, spec.without("optimizer", *ALL_SETTINGS), label)
        with located(spec, "optimizer"):
            choice = (
                Choice.read(spec["optimizer"], f"{label}.optimizer")
                if "optimizer" in spec
                else None
            )
        return cls(selection, choice, spec.without("optimizer", *own), spec, label)

    def select(self, parameters: Sequence[Named]) -> list[int]:
        selection, everyone = self.selection, set(range(len(parameters)))
        chosen = self._matching("match", parameters) if selection.match else everyone
        return [
            index
            for index in sorted(chosen - self._matching("exclude", parameters))
            if not selection.kind or any(_KINDS[kind](parameters[index]) for kind in selection.kind)
        ]

    def _matching(self, key: str, parameters: Sequence[Named]) -> set[int]:
        found: set[int] = set()
        for pattern in getattr(self.selection, key):
            hits = {
                i for i, p in enumerate(parameters) if any(_matches(n, pattern) for n in p.names)
            }
            if not (hits or self.selection.optional):
                names = [name for p in parameters for name in p.names]
                parts = {part for name in names for part in name.split(".")}
                with located(self.source, key):
                    raise StrategyError(
                        f"{self.label}.{key} has {pattern!r:.80}, which matches no parameter. "
                        f"{suggest(pattern, {*names, *parts}):.300}"
                    )
            found |= hits
        return found


@dataclass(kw_only=True)
class LayerDecay:
    """The last of L layers gets `factor`, the first factor^L, and what precedes it factor^(L+1)."""

    factor: float = option(MISSING, "From each layer to the one before it.", above=0)
    layers: str | None = option(None, "The module that holds them. None is the longest list.")

    def factors(self, model: nn.Module, parameters: Sequence[Named]) -> list[float]:
        lists = {
            plain_name(name): layers
            for name, module in model.named_modules()
            if self.layers or isinstance(module, nn.ModuleList | nn.Sequential)
            if (layers := [m for m in module.children() if next(m.parameters(), None) is not None])
        }
        if not lists or (self.layers and self.layers not in lists):
            raise StrategyError(
                f"layer_decay.layers must name a module that holds the layers, but is "
                f"{self.layers!r:.80}. {suggest(self.layers, lists):.300}"
            )
        layers = lists[self.layers] if self.layers else max(lists.values(), key=len)
        depths = {p: len(layers) - i for i, m in enumerate(layers) for p in m.parameters()}
        outside, factors = len(layers) + 1, []
        for _, parameter, _ in parameters:
            outside = 0 if parameter in depths else outside
            factors.append(self.factor ** depths.get(parameter, outside))
        return factors


def named_parameters(modules: Mapping[str, nn.Module]) -> list[Named]:
    """Each parameter that can be trained, once. A module's key goes before its names."""
    found: dict[nn.Parameter, Named] = {}
    for prefix, root in modules.items():
        for path, module in root.named_modules(prefix=prefix, remove_duplicate=False):
            for name, parameter in module.named_parameters(path, recurse=False):
                if parameter.is_floating_point() or parameter.is_complex():
                    entry = found.setdefault(parameter, Named([], parameter, []))
                    entry.names.append(plain_name(name))
                    entry.owners.append(module)
    return list(found.values())


def sort_into_groups(
    parameters: Sequence[Named], main: Choice, rules: Sequence[Rule], factors: Sequence[float]
) -> tuple[dict[Choice, list[dict[str, Any]]], list[nn.Parameter]]:
    """Each optimizer's groups, and what to freeze. Frozen ones are in groups, so they can thaw."""
    applying: list[list[Rule]] = [[] for _ in parameters]
    for rule in rules:
        for index in rule.select(parameters):
            applying[index].append(rule)

    base, frozen = main.settings["lr"], []
    found: dict[Choice, dict[str, dict[str, Any]]] = {main: {}}
    options = {choice: options_for(choice.name) for choice in [main, *_choices(rules)]}
    for named, own, factor in zip(parameters, applying, factors, strict=True):
        choice = [main, *_choices(own)][-1]
        settings: dict[str, Any] = {}
        for rule in own:
            given = rule.settings
            if "weight_decay" not in options[choice] and rule.source is None:
                given = given.without("weight_decay")  # no_decay has nothing to turn off.
            settings |= checked(options[choice], given, f"{rule.label} ({choice.name})")
            factor *= rule.selection.lr_factor
        if (lr := settings.pop("lr", choice.settings["lr"])) != base and not base:
            raise StrategyError("rates are kept in proportion to optimizer.lr, so it can't be 0.")
        settings = {k: v for k, v in sorted(settings.items()) if v != choice.settings[k]}
        settings |= {"lr": lr * factor, "lr_factor": factor * (lr / base if base else 1)}
        group = found.setdefault(choice, {}).setdefault(repr(settings), {"params": [], **settings})
        group["params"].append(named.parameter)
        if any(rule.selection.freeze for rule in own):
            frozen.append(named.parameter)
    return {choice: list(groups.values()) for choice, groups in found.items() if groups}, frozen


def _choices(rules: Sequence[Rule]) -> list[Choice]:
    return [rule.optimizer for rule in rules if rule.optimizer]


def _matches(name: str, pattern: str) -> bool:
    """A glob over any run of a name's dotted parts, so `bias` and `blocks.0` need no stars."""
    return any(
        fnmatch.fnmatchcase(f".{name.lower()}.", f"*.{each.strip().strip('.')}.*")
        for each in pattern.lower().split("|")
    )


def _is_norm(module: nn.Module) -> bool:
    """By the class's name, since many models bring an RMSNorm of their own."""
    names = (kind.__name__.rstrip("123d") for kind in type(module).__mro__)
    return any(name.endswith("Norm") for name in names)
