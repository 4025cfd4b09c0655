"""Where a toggle could not apply as a module ran. The plan lists these."""

from __future__ import annotations

from torch import nn

from metaopt.model.names import modules_in

_ATTRIBUTE = "_metaopt_fallbacks"


def note_fallback(module: nn.Module, toggle: str, reason: str) -> None:
    """Have the plan say that `module` runs without the toggle, in whole or in part.

    `reason` continues the module's name, as "gathers the input of conv1d" does.
    """
    vars(module).setdefault(_ATTRIBUTE, {})[toggle, reason] = None


def fallbacks_in(model: nn.Module) -> dict[tuple[str, str], list[str]]:
    """For each toggle and reason, the names of the modules."""
    found: dict[tuple[str, str], list[str]] = {}
    for name, module in modules_in(model).items():
        for key in vars(module).get(_ATTRIBUTE, ()):
            found.setdefault(key, []).append(name or type(module).__name__)
    return found


def forget_fallbacks(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_ATTRIBUTE, None)
