"""What a member may ask about particular kinds of models, such as transformers' own."""

from metaopt.model.families.plain import closes_pair
from metaopt.model.families.transformers import (
    checkpoints_itself,
    is_cache,
    is_transposed,
    longest_sequence,
    takes_routed_tokens,
    tensor_plan,
)
from metaopt.model.families.transformers_generation import generate_in_step, generate_without_cache

__all__ = [
    "checkpoints_itself",
    "closes_pair",
    "generate_in_step",
    "generate_without_cache",
    "is_cache",
    "is_transposed",
    "longest_sequence",
    "takes_routed_tokens",
    "tensor_plan",
]
