"""Our own format of a recipe, which every importer writes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from metaopt.config.groups import Kind, LayerDecay, Rule, Selection
from metaopt.config.keys import is_null
from metaopt.config.optimizers import Choice
from metaopt.errors import StrategyError
from metaopt.optim.curves import Curve, read_curve
from metaopt.options.config_file import Section, check_version
from metaopt.options.typed import Option, checked, filled, located
from metaopt.plugin import registry
from metaopt.strategy import DistributedStrategy

FORMAT_VERSION = 1

KEYS = {
    "version": Option(int, bounds={"at_least": 1}),
    "optimizer": Option(object),
    "schedule": Option(object),
    "no_decay": Option(list[Kind]),
    "groups": Option(list[object]),
    "layer_decay": Option(object),
    "strategy": Option(object),
}


@dataclass
class Recipe:
    """All that can be checked without a model has been."""

    optimizer: Choice | None
    schedule: Curve | None
    rules: list[Rule]
    layer_decay: LayerDecay | None
    strategy: DistributedStrategy

    @classmethod
    def read(cls, document: Section) -> Recipe:
        check_version(document, FORMAT_VERSION)
        for key in document:
            if key.removesuffix("_configs") in registry.names():
                with located(document, key):
                    raise StrategyError(f"{key} is a field of a strategy. Put it under strategy.")
        empty = [key for key in KEYS if is_null(document.get(key))]
        values = checked(KEYS, document.without(*empty), "A recipe")
        recipe = cls(None, None, [], None, DistributedStrategy())
        for key, value in values.items():
            with located(document, key):
                recipe._take(key, value)
        if "schedule" in values:
            with located(document, "schedule"):
                lr = recipe.optimizer.settings["lr"] if recipe.optimizer else 1.0
                recipe.schedule = read_curve(values["schedule"], lr)
        return recipe

    def _take(self, key: str, value: Any) -> None:
        if key == "optimizer":
            self.optimizer = Choice.read(value, key)
        elif key == "no_decay":
            rule = Rule(Selection(kind=value), label=key)
            rule.settings["weight_decay"] = 0.0
            self.rules.insert(0, rule)
        elif key == "groups":
            self.rules += [Rule.read(spec, f"groups[{i}]") for i, spec in enumerate(value)]
        elif key == "layer_decay":
            self.layer_decay = filled(LayerDecay, value, key)
        elif key == "strategy" and isinstance(value, str):
            self.strategy = DistributedStrategy.load(value)
        elif key == "strategy":
            self.strategy = DistributedStrategy.from_dict(value)
