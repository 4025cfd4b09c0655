"""Composable meta-optimizers for distributed PyTorch training."""

from metaopt.checkpoint import Checkpoints, load, save
from metaopt.cluster import Cluster, init
from metaopt.compositor import compose
from metaopt.errors import (
    CheckpointError,
    ClusterError,
    MetaoptError,
    NonFiniteError,
    StrategyError,
    StrategyWarning,
)
from metaopt.meta.base import MetaOptimizer, Refusal
from metaopt.meta.context import Context
from metaopt.optim.needs import declare
from metaopt.optimizer import ComposedOptimizer
from metaopt.registry import register
from metaopt.state import full_state_dict
from metaopt.strategy import DistributedStrategy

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
