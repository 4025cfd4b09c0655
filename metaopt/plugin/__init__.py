"""Everything that a meta-optimizer is made from. The built-in ones see the job through it too."""

from metaopt.cluster.generators import ForkedGenerators
from metaopt.comm import autograd
from metaopt.comm.accelerator import is_accelerator
from metaopt.comm.crossing import exchange_gradient
from metaopt.comm.faults import ending_job_on_error
from metaopt.comm.group import Group, Transfer
from metaopt.comm.readback import Readback
from metaopt.comm.rehearsal import is_rehearsal
from metaopt.comm.tensors import average_tensors, broadcast_tensors, gather_tensors, sum_tensors
from metaopt.model.anatomy import Anatomy, Matrix, Tower, find_head, matrices_in
from metaopt.model.batch import Batch
from metaopt.model.blocks import find_blocks, find_layers, is_ordinary
from metaopt.model.chain import SLOTS, wrappers_of
from metaopt.model.custom_functions import running_function, watch_custom_functions
from metaopt.model.fallbacks import note_fallback
from metaopt.model.families.transformers import recorded_outputs
from metaopt.model.families.transformers_loss import is_causal
from metaopt.model.forward import (
    WrappedForward,
    entry_points,
    map_tensors,
    own_methods,
    prepare_to_compile,
    substituted,
    tensors_in,
)
from metaopt.model.logits import lazy_logits
from metaopt.model.names import labels_of, modules_in, persistent_buffers, shared_buffers
from metaopt.model.placeholder import MissingValues, Placeholder
from metaopt.model.positionwise import is_positionwise
from metaopt.model.precision import full_float32
from metaopt.model.rows import Rows, in_slice, pairs_rows, rows_of_slice
from metaopt.model.saved import keep_saved
from metaopt.model.split.axis import SplitAxis
from metaopt.model.split.modules import (
    follow_splits,
    keeping_outputs_split,
    on_own_rows,
    split_parameters,
)
from metaopt.model.split.tensor import SplitTensor, local_of
from metaopt.options.typed import option, suggest
from metaopt.parameters.master_weights import HalfWeights
from metaopt.parameters.placement import unsharded
from metaopt.parameters.remote import RemoteParameter
from metaopt.parameters.shard import Piece, Shard
from metaopt.parameters.table import Param
from metaopt.plugin import families
from metaopt.plugin.base import MetaOptimizer, Refusal
from metaopt.plugin.context import Context, Strategy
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
    "SLOTS",
    "Anatomy",
    "AnchoredReplicaTier",
    "AverageTier",
    "BackwardPasses",
    "Batch",
    "Capabilities",
    "CompressionTier",
    "Context",
    "FeedbackCompressor",
    "ForkedGenerators",
    "GradientTier",
    "Group",
    "HalfWeights",
    "JobView",
    "Matrix",
    "MetaOptimizer",
    "MissingValues",
    "ModelTier",
    "Outcome",
    "ParallelTier",
    "Param",
    "Piece",
    "Placeholder",
    "PrecisionTier",
    "Readback",
    "ReducerSettings",
    "Refusal",
    "RemoteParameter",
    "ReplicaTier",
    "Rows",
    "RuleTier",
    "Shard",
    "SplitAxis",
    "SplitTensor",
    "Strategy",
    "Topology",
    "Tower",
    "Transfer",
    "WindowTier",
    "WrappedForward",
    "autograd",
    "average_tensors",
    "broadcast_tensors",
    "ending_job_on_error",
    "entry_points",
    "exchange_gradient",
    "families",
    "find_blocks",
    "find_head",
    "find_layers",
    "follow_splits",
    "full_float32",
    "gather_tensors",
    "in_slice",
    "is_accelerator",
    "is_causal",
    "is_ordinary",
    "is_positionwise",
    "is_rehearsal",
    "keep_saved",
    "keeping_outputs_split",
    "labels_of",
    "lazy_logits",
    "local_of",
    "map_tensors",
    "matrices_in",
    "modules_in",
    "note_fallback",
    "on_own_rows",
    "option",
    "own_methods",
    "pairs_rows",
    "persistent_buffers",
    "prepare_to_compile",
    "recorded_outputs",
    "register",
    "rows_of_slice",
    "running_function",
    "shared_buffers",
    "split_parameters",
    "substituted",
    "suggest",
    "sum_tensors",
    "tensors_in",
    "unsharded",
    "watch_custom_functions",
    "wrappers_of",
]
