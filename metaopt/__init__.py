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
    "ComposedOptimizer": "runtime.optimizer",
    "Context": "plugin.context",
    "DistributedStrategy": "strategy",
    "MetaOptimizer": "plugin.base",
    "Refusal": "plugin.base",
    "compose": "runtime.compose",
    "declare": "optim.needs",
    "from_config": "config",
    "full_state_dict": "runtime.state_dict",
    "gathered": "runtime.gathered",
    "generating": "runtime.generating",
    "init": "cluster",
    "load": "checkpoint",
    "named_weights": "export",
    "quantize": "runtime.quantize",
    "register": "plugin.registry",
    "save": "checkpoint",
    "save_pretrained": "export",
    "verify": "runtime.verify",
}

if TYPE_CHECKING:
    from metaopt.checkpoint import Checkpoints
    from metaopt.checkpoint.load import load
    from metaopt.checkpoint.save import save
    from metaopt.cluster import Cluster, init
    from metaopt.config import from_config
    from metaopt.export import named_weights, save_pretrained
    from metaopt.optim.needs import declare
    from metaopt.plugin.base import MetaOptimizer, Refusal
    from metaopt.plugin.context import Context
    from metaopt.plugin.registry import register
    from metaopt.runtime.compose import compose
    from metaopt.runtime.gathered import gathered
    from metaopt.runtime.generating import generating
    from metaopt.runtime.optimizer import ComposedOptimizer
    from metaopt.runtime.quantize import quantize
    from metaopt.runtime.state_dict import full_state_dict
    from metaopt.runtime.verify import verify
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
    "from_config",
    "full_state_dict",
    "gathered",
    "generating",
    "init",
    "load",
    "named_weights",
    "quantize",
    "register",
    "save",
    "save_pretrained",
    "verify",
]
