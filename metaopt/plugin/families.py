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
from metaopt.model.families.transformers_generation import (
    encoding_methods,
    generate_in_step,
    generate_without_cache,
    generators,
    is_keys_or_values,
    makes_own_cache,
)
from metaopt.model.families.transformers_loss import uses_stock_loss
from metaopt.model.families.trl import scoring_only_labels

__all__ = [
    "attending_with",
    "attends_causally",
    "attends_to_other_positions",
    "attention_kernel",
    "checkpoints_itself",
    "closes_pair",
    "encoding_methods",
    "generate_in_step",
    "generate_without_cache",
    "generators",
    "input_names",
    "is_cache",
    "is_keys_or_values",
    "is_only_for_head",
    "is_transposed",
    "longest_sequence",
    "makes_own_cache",
    "scoring_only_labels",
    "takes_routed_tokens",
    "tensor_plan",
    "uses_stock_loss",
]
