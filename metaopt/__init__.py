"""Composable meta-optimizers for distributed PyTorch training.

Names are imported on first use, so that the command line starts without torch.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from metaopt.errors import (
    CheckpointError,
    ClusterError,
    MetaoptError,
    NonFiniteError,
    StrategyError,
    StrategyWarning,
)

_HOMES = {
    "Checkpoints": "checkpoint",
    "Cluster": "cluster",
    "ComposedOptimizer": "optimizer",
    "Context": "meta.context",
    "DistributedStrategy": "strategy",
    "MetaOptimizer": "meta.base",
    "Refusal": "meta.base",
    "compose": "compositor",
    "declare": "optim.needs",
    "from_config": "config",
    "full_state_dict": "state",
    "init": "cluster",
    "load": "checkpoint",
    "register": "registry",
    "save": "checkpoint",
}

if TYPE_CHECKING:
    from metaopt.checkpoint import Checkpoints
    from metaopt.checkpoint.load import load
    from metaopt.checkpoint.save import save
    from metaopt.cluster import Cluster, init
    from metaopt.compositor import compose
    from metaopt.meta.base import MetaOptimizer, Refusal
    from metaopt.meta.context import Context
    from metaopt.optim.needs import declare
    from metaopt.optimizer import ComposedOptimizer
    from metaopt.registry import register
    from metaopt.state import full_state_dict
    from metaopt.strategy import DistributedStrategy
else:

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            globals()[name] = getattr(importlib.import_module(f"metaopt.{_HOMES[name]}"), name)
            return globals()[name]
        if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"metaopt.{name}"):
            return importlib.import_module(f"metaopt.{name}")
        raise AttributeError(f"module 'metaopt' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "CheckpointError",
    "Checkpoints",
    "Cluster",
    "ClusterError",
    "ComposedOptimizer",
    "Context",
    "DistributedStrategy",
    "MetaOptimizer",
    "MetaoptError",
    "NonFiniteError",
    "Refusal",
    "StrategyError",
    "StrategyWarning",
    "compose",
    "declare",
    "full_state_dict",
    "init",
    "load",
    "register",
    "save",
]
