"""Everything that a meta-optimizer is made from. The built-in ones see the job through it too."""

from metaopt.comm import autograd
from metaopt.comm.group import Group
from metaopt.comm.tensors import average_tensors, broadcast_tensors, gather_tensors, sum_tensors
from metaopt.model.blocks import find_blocks
from metaopt.model.forward import (
    WrappedForward,
    entry_points,
    map_tensors,
    own_methods,
    substituted,
    tensors_in,
)
from metaopt.model.names import labels_of, modules_in, persistent_buffers
from metaopt.options.typed import option, suggest
from metaopt.parameters.master_weights import HalfWeights
from metaopt.parameters.shard import Piece, Shard
from metaopt.parameters.table import Param
from metaopt.plugin.base import MetaOptimizer, Refusal
from metaopt.plugin.context import Context, Strategy
from metaopt.plugin.footprint import Footprint
from metaopt.plugin.job import JobView, Outcome
from metaopt.plugin.registry import register
from metaopt.plugin.tiers.anchored import AnchoredReplicaTier
from metaopt.plugin.tiers.compression import CompressionTier, FeedbackCompressor
from metaopt.plugin.tiers.parallel import ParallelTier
from metaopt.plugin.tiers.plain import (
    AverageTier,
    GradientTier,
    ModelTier,
    PrecisionTier,
    RuleTier,
    WindowTier,
)
from metaopt.plugin.tiers.replica import ReplicaTier
from metaopt.reduce.settings import Capabilities, ReducerSettings
from metaopt.topology import Topology

__all__ = [
    "AnchoredReplicaTier",
    "AverageTier",
    "Capabilities",
    "CompressionTier",
    "Context",
    "FeedbackCompressor",
    "Footprint",
    "GradientTier",
    "Group",
    "HalfWeights",
    "JobView",
    "MetaOptimizer",
    "ModelTier",
    "Outcome",
    "ParallelTier",
    "Param",
    "Piece",
    "PrecisionTier",
    "ReducerSettings",
    "Refusal",
    "ReplicaTier",
    "RuleTier",
    "Shard",
    "Strategy",
    "Topology",
    "WindowTier",
    "WrappedForward",
    "autograd",
    "average_tensors",
    "broadcast_tensors",
    "entry_points",
    "find_blocks",
    "gather_tensors",
    "labels_of",
    "map_tensors",
    "modules_in",
    "option",
    "own_methods",
    "persistent_buffers",
    "register",
    "substituted",
    "suggest",
    "sum_tensors",
    "tensors_in",
]
