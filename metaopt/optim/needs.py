"""What each optimizer must see at once, which decides how its state can be sharded."""

from typing import Literal, get_args

import torch

from metaopt.errors import StrategyError
from metaopt.optim.eight_bit import has_eight_bit_state
from metaopt.options.typed import suggest

Needs = Literal["elementwise", "per_tensor", "global"]

NEEDS: tuple[Needs, ...] = get_args(Needs)
"""From least to most."""

_ELEMENTWISE = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"

_declared: dict[type, Needs] = {
    **{getattr(torch.optim, name): "elementwise" for name in _ELEMENTWISE.split()},
    torch.optim.Adafactor: "per_tensor",
    torch.optim.Muon: "per_tensor",
}


def declare(optimizer_class: type[torch.optim.Optimizer], needs: Needs) -> None:
    """Say what an optimizer must see, so that its state can be sharded.

    `"elementwise"`: any flat slice of a tensor will do, so the update never looks at a shape or a
    norm. `"per_tensor"`: whole tensors, though not all on one rank. `"global"`: all tensors at
    once, which is assumed until you say otherwise. Subclasses don't inherit a declaration, since
    they may override `step`.
    """
    if not (
        isinstance(optimizer_class, type) and issubclass(optimizer_class, torch.optim.Optimizer)
    ):
        raise StrategyError(
            f"declare takes a subclass of torch.optim.Optimizer, but got {optimizer_class!r:.80}."
        )
    if needs not in NEEDS:
        raise StrategyError(f"{needs!r} is no valid value for needs. {suggest(needs, NEEDS)}")
    _declared[optimizer_class] = needs


def needs_of(optimizer: torch.optim.Optimizer) -> Needs:
    needs = _declared.get(type(optimizer), "global")
    has_blocks = has_eight_bit_state(optimizer.param_groups)
    return "per_tensor" if needs == "elementwise" and has_blocks else needs
