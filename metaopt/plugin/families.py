"""What a member may ask about particular kinds of models, such as transformers' own."""

from metaopt.model.families.plain import closes_pair
from metaopt.model.families.transformers import (
    attends_causally,
    attends_to_other_positions,
    attention_kernel,
    checkpoints_itself,
    input_names,
    is_cache,
    is_only_for_head,
    is_transposed,
    longest_sequence,
    takes_routed_tokens,
    tensor_plan,
)
from metaopt.model.families.transformers_attention import attending_with
from metaopt.model.families.transformers_generation import generate_in_step, generate_without_cache
from metaopt.model.families.transformers_loss import uses_stock_loss
from metaopt.model.families.trl import scoring_only_labels

__all__ = [
    "attending_with",
    "attends_causally",
    "attends_to_other_positions",
    "attention_kernel",
    "checkpoints_itself",
    "closes_pair",
    "generate_in_step",
    "generate_without_cache",
    "input_names",
    "is_cache",
    "is_only_for_head",
    "is_transposed",
    "longest_sequence",
    "scoring_only_labels",
    "takes_routed_tokens",
    "tensor_plan",
    "uses_stock_loss",
]
