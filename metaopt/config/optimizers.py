"""Optimizers by name, and the settings that a recipe may give each."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from metaopt import optim
from metaopt.errors import StrategyError
from metaopt.options.config_file import Section
from metaopt.options.typed import Option, checked, located, pick
from metaopt.strategy import DistributedStrategy

CLASSES: dict[str, type[Optimizer]] = {
    "adadelta": torch.optim.Adadelta,
    "adafactor": torch.optim.Adafactor,
    "adafactor_fairseq": optim.Adafactor,
    "adagrad": torch.optim.Adagrad,
    "adam": optim.Adam,
    "adamax": torch.optim.Adamax,
    "adamw": optim.AdamW,
    "asgd": torch.optim.ASGD,
    "lamb": optim.Lamb,
    "lars": optim.Lars,
    "lion": optim.Lion,
    "muon": torch.optim.Muon,
    "nadam": torch.optim.NAdam,
    "radam": torch.optim.RAdam,
    "rmsprop": torch.optim.RMSprop,
    "rmsprop_tf": optim.RMSpropTF,
    "rprop": torch.optim.Rprop,
    "sgd": torch.optim.SGD,
    "sgdw": optim.SGDW,
}

_ADAM_EXTRAS = {"bias_correction": True, "eps_before_correction": False, "state_dtype": None}
"""With these values, torch's own Adam and AdamW will do."""


def _each(names: str, kind: Any, **bounds: float) -> dict[str, Option]:
    return dict.fromkeys(names.split(), Option(kind, bounds=bounds))


_OPTIONS = {
    **_each("lr weight_decay eps momentum dampening alpha lr_decay lambd t0", float, at_least=0),
    **_each("initial_accumulator_value momentum_decay", float, at_least=0),
    **_each("lars_coeff clip_threshold d", float, above=0),
    **_each("decay_rate beta2_decay", float, at_most=0),
    **_each("rho", float, at_least=0, at_most=1),
    **_each("beta1", float | None, at_least=0, below=1),
    **_each("betas", tuple[float, float], at_least=0, below=1),
    **_each("etas step_sizes", tuple[float, float], above=0),
    **_each("trust_bounds", tuple[float, float] | None, at_least=0),
    **_each("max_weight_norm", float | None, at_least=0),
    **_each("amsgrad maximize nesterov centered decoupled_weight_decay trust_ratio", bool),
    **_each("bias_correction eps_before_correction", bool),
    **_each("scale_parameter relative_step warmup_init", bool),
    **_each("ns_steps", int, at_least=1, below=100),
    **_each("ns_coefficients", tuple[float, float, float]),
    **_each("adjust_lr_fn", Literal["original", "match_rms_adamw"] | None),
    **_each("state_dtype", Literal["float32", "bfloat16", "float16", "int8"] | None),
}
ALL_SETTINGS = frozenset(_OPTIONS)


def defaults_of(name: str) -> dict[str, Any]:
    """The settings that the optimizer `name` takes from a recipe."""
    classes = [optim.Adam, optim.AdamW] if name == "adamw" else [CLASSES[name]]
    defaults = {
        key: parameter.default
        for kind in classes
        for key, parameter in inspect.signature(kind).parameters.items()
        if key in _OPTIONS
    }
    if name == "adamw":
        del defaults["decoupled_weight_decay"]
    return defaults


def options_for(name: str) -> dict[str, Option]:
    options = {key: _OPTIONS[key] for key in defaults_of(name)}
    if name.startswith("adafactor"):  # torch's chooses the first by itself, if it is None.
        pair = tuple[float | None, float] if name == "adafactor" else tuple[float, float]
        options["eps"] = Option(pair, bounds={"at_least": 0})
    return options


@dataclass(eq=False)
class Choice:
    """One `optimizer` section of a recipe."""

    name: str
    settings: dict[str, Any]
    """Defaults included."""
    source: object
    """For the place in an error."""

    @classmethod
    def read(cls, spec: Any, label: str) -> Choice:
        if isinstance(spec, str):
            name, spec = spec, Section()
            spec["type"] = name
        if not isinstance(spec, Section):
            raise StrategyError(f"{label} must be a name or a mapping, but got {spec!r:.80}.")
        with located(spec, "type"):
            if "type" not in spec:
                checked(dict.fromkeys([*_OPTIONS, "type"], Option(object)), spec, label)
                raise StrategyError(f"{label} needs a type, such as adamw.")
            name = pick(spec["type"], CLASSES, "optimizer")
        settings = checked(options_for(name), spec.without("type"), f"{label} ({name})")
        return cls(name, defaults_of(name) | settings, spec)

    def build(self, groups: Sequence[dict[str, Any]]) -> Optimizer:
        """torch's class wherever it has the form that is asked for, and fused where it can be."""
        kind: Any = CLASSES[self.name]
        settings, everywhere = dict(self.settings), [self.settings | group for group in groups]
        if self.name in ("adam", "adamw") and all(
            _ADAM_EXTRAS.items() <= group.items() for group in everywhere
        ):
            kind = torch.optim.Adam if self.name == "adam" else torch.optim.AdamW
            settings = {k: v for k, v in settings.items() if k not in _ADAM_EXTRAS}
        if _can_fuse(kind, everywhere):
            settings["fused"] = True
        with located(self.source, "type"):
            try:
                return kind(groups, **settings)  # type: ignore[no-any-return]
            except ValueError as error:
                remedy = ". Give it to a group of kind matrix" if "2D" in str(error) else ""
                raise StrategyError(f"{self.name} refuses: {error}{remedy}.") from None


def as_rule(
    choices: dict[Choice, list[dict[str, Any]]], strategy: DistributedStrategy
) -> Optimizer | None:
    """Where LARS or LAMB trains everything, turn on its toggle and return the optimizer inside.

    The toggle works on slices, and so at every sharding stage. The plain class does not.
    """
    name, *others = {choice.name for choice in choices}
    if others or name not in ("lars", "lamb"):
        return None
    if getattr(strategy, name):
        raise StrategyError(
            f"the optimizer is {name}, and the strategy turns {name} on too. Give its settings in "
            "one place: drop the toggle, or name the optimizer that goes inside it."
        )
    first = next(iter(choices)).settings
    groups = [choice.settings | group for choice, own in choices.items() for group in own]
    # The groups carry the settings. The toggle gets the first's, so that the plan shows them.
    setattr(strategy, name, True)
    delattr(strategy, f"{name}_configs")
    if name == "lars":
        strategy.lars_configs = {
            "lars_coeff": first["lars_coeff"],
            "epsilon": first["eps"],
            "lars_weight_decay": None,
        }
        return torch.optim.SGD(groups, first["lr"], first["momentum"], 0, first["weight_decay"])
    strategy.lamb_configs = {
        "bias_correction": any(group["bias_correction"] for group in groups),
        "max_weight_norm": first["max_weight_norm"],
        "lamb_weight_decay": None,
    }
    return optim.AdamW(groups, first["lr"], first["betas"], first["eps"], first["weight_decay"])


def _can_fuse(kind: type, groups: Sequence[dict[str, Any]]) -> bool:
    parameters = [p for group in groups for p in group["params"]]
    if not all(p.is_floating_point() for p in parameters):
        return False
    if kind is torch.optim.SGD:  # Its kernel fails if one tensor's first gradient comes late.
        return not any(group["momentum"] for group in groups)
    if kind is torch.optim.Adagrad:
        return all(p.is_cpu for p in parameters)
    return kind in (torch.optim.Adam, torch.optim.AdamW)
