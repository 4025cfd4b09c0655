"""What our plain optimizers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch

from metaopt.optim.batch import Entry, EntryBatch, batches

StateDtype: TypeAlias = torch.dtype | Literal["float32", "bfloat16", "float16", "int8"] | None

_NOT_NEGATIVE = ("lr", "eps", "weight_decay", "momentum", "alpha", "max_weight_norm", "lars_coeff")


class BatchedOptimizer(torch.optim.Optimizer):
    """Computes in at least float32, and keeps its moments so unless `state_dtype` says otherwise.

    Each parameter counts its own steps, and `step` leaves `.grad` as it was.
    """

    _one_at_a_time = False
    _state_dtypes: tuple[str, ...] = ("float32", "bfloat16", "float16")

    def _update(self, batch: EntryBatch) -> None:
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        entries = [
            Entry(p, p.grad, self.state[p], group)
            for group in self.param_groups
            for p in group["params"]
            if p.grad is not None
        ]
        if any(entry.gradient.is_sparse for entry in entries):
            raise RuntimeError(
                f"{type(self).__name__} takes dense gradients, but got a sparse one."
            )
        with torch.no_grad():
            for batch in batches(entries, self._one_at_a_time):
                self._update(batch)
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        settings = {**self.defaults, **param_group}
        for key in _NOT_NEGATIVE:
            if isinstance(value := settings.get(key), int | float) and not value >= 0:
                raise ValueError(f"{key} must be at least 0, but got {value}.")
        if not all(0 <= beta < 1 for beta in settings.get("betas", ())):
            raise ValueError(f"betas must be at least 0 and below 1, but got {settings['betas']}.")
        if (dtype := settings.get("state_dtype")) is not None:
            # A checkpoint can hold the name, but not the dtype.
            param_group["state_dtype"] = str(dtype).removeprefix("torch.")
            if param_group["state_dtype"] not in (valid := self._state_dtypes):
                raise ValueError(f"state_dtype must be one of {valid}, but got {dtype}.")
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state keeps its dtype, where torch's own method gives it the parameter's."""
        super().load_state_dict(state_dict)
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, index in zip(group["params"], saved["params"], strict=True):
                for key, value in state_dict["state"].get(index, {}).items():
                    if isinstance(value, torch.Tensor) and key != "step":
                        self.state[parameter][key] = value.to(parameter.device, copy=True)
