"""Everything that a meta-optimizer is made from. The built-in ones see the job through it too."""

from metaopt.cluster.generators import ForkedGenerators
from metaopt.comm import autograd
from metaopt.comm.crossing import exchange_gradient
from metaopt.comm.faults import ending_job_on_error
from metaopt.comm.group import Group, Transfer
from metaopt.comm.tensors import average_tensors, broadcast_tensors, gather_tensors, sum_tensors
from metaopt.model.batch import Batch
from metaopt.model.blocks import find_blocks, find_layers
from metaopt.model.forward import (
    WrappedForward,
    entry_points,
    map_tensors,
    own_methods,
    prepare_to_compile,
    substituted,
    tensors_in,
    wrappers_of,
)
from metaopt.model.loss_items import is_causal
from metaopt.model.names import labels_of, modules_in, persistent_buffers
from metaopt.model.placeholder import Placeholder
from metaopt.model.precision import full_float32
from metaopt.model.recorded import recorded_outputs
from metaopt.options.typed import option, suggest
from metaopt.parameters.master_weights import HalfWeights
from metaopt.parameters.placement import unsharded
from metaopt.parameters.remote import RemoteParameter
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
from metaopt.reduce.passes import BackwardPasses
from metaopt.reduce.settings import Capabilities, ReducerSettings
from metaopt.topology import Topology

__all__ = [
    "AnchoredReplicaTier",
    "AverageTier",
    "BackwardPasses",
    "Batch",
    "Capabilities",
    "CompressionTier",
    "Context",
    "FeedbackCompressor",
    "Footprint",
    "ForkedGenerators",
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
    "Placeholder",
    "PrecisionTier",
    "ReducerSettings",
    "Refusal",
    "RemoteParameter",
    "ReplicaTier",
    "RuleTier",
    "Shard",
    "Strategy",
    "Topology",
    "Transfer",
    "WindowTier",
    "WrappedForward",
    "autograd",
    "average_tensors",
    "broadcast_tensors",
    "ending_job_on_error",
    "entry_points",
    "exchange_gradient",
    "find_blocks",
    "find_layers",
    "full_float32",
    "gather_tensors",
    "is_causal",
    "labels_of",
    "map_tensors",
    "modules_in",
    "option",
    "own_methods",
    "persistent_buffers",
    "prepare_to_compile",
    "recorded_outputs",
    "register",
    "substituted",
    "suggest",
    "sum_tensors",
    "tensors_in",
    "unsharded",
    "wrappers_of",
]
