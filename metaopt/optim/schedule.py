"""A torch scheduler that follows a curve from a config."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from metaopt.optim.curves import Curve, read_curve
from metaopt.options.config_file import as_document


class Schedule(LRScheduler):
    """Sets each group's lr to the schedule's rate times the group's `lr_factor`.

        Schedule(optimizer, {"type": "cosine_decay", "steps": 1000, "warmup_steps": 100})

    `schedule` is written as in a recipe, and its `lr` is the optimizer's by default. A group with
    no `lr_factor` keeps the ratio of its lr to the optimizer's. The state is the step alone.
    """

    def __init__(
        self, optimizer: Optimizer, schedule: Mapping[str, Any] | Sequence[Any] | Curve
    ) -> None:
        self._lr = float(optimizer.defaults["lr"])
        if not isinstance(schedule, Curve):
            schedule = read_curve(as_document({"schedule": schedule})["schedule"], self._lr)
        self._curve = schedule
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        rate, groups = self._curve(self.last_epoch), self.optimizer.param_groups
        for group in groups:  # Some may have been added since the last step.
            if "lr_factor" not in group:
                own = float(group.get("initial_lr", group["lr"]))
                group["lr_factor"] = own / self._lr if self._lr else 1.0
        return [rate * group["lr_factor"] for group in groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also sets the groups' rates, so it may come before or after the optimizer's load."""
        self.last_epoch = state_dict["last_epoch"]
        self._last_lr = self.get_lr()
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr
