"""The module that is composed for a LightningModule. Lightning runs each step by calling it."""

from __future__ import annotations

import contextlib
from typing import Any

import lightning.pytorch as pl
import torch
from torch import nn

_ATTRIBUTE = "_metaopt_root"
MEMBER_TABLES = (
    "_modules",
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_load_state_dict_pre_hooks",
)


class Root(nn.Module):
    """It has the LightningModule's own members, under their own names."""

    def __init__(self, module: pl.LightningModule) -> None:
        super().__init__()
        vars(self).update({name: vars(module)[name] for name in MEMBER_TABLES}, module=module)
        vars(module)[_ATTRIBUTE] = self

    def _run_step(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["module"].forward(*args, **kwargs)  # Lightning puts the step there.


class AutomaticRoot(Root):
    """The step is its `forward`, so precision and gathering surround whatever the step calls."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(*args, **kwargs)


class ManualRoot(Root):
    """A step that updates weights is no forward pass. Each call of a member is one instead."""

    autocast_dtype: torch.dtype | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device_type = vars(self)["module"].device.type
        with contextlib.ExitStack() as stack:
            if (dtype := self.autocast_dtype) is not None:  # A cached cast would outlive an update.
                stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
            return self._run_step(*args, **kwargs)


def root_of(module: pl.LightningModule) -> Root | None:
    """A module has one from its first `fit` on."""
    return vars(module).get(_ATTRIBUTE)
