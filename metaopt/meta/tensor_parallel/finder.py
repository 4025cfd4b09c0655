"""Finds how to split a block that comes with no plan.

Any choice gives the right result. A good one pairs each `colwise` layer with a `rowwise` one after
it, so that nothing is gathered between them.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from metaopt.meta.tensor_parallel.styles import COLWISE, ROWWISE, Style
from metaopt.plugin import Matrix, families, matrices_in


def width_of(block: nn.Module) -> int:
    """The number of features that a block takes and gives, which most of its matrices have."""
    shapes = (p.shape[-2:] for p in block.parameters() if p.ndim in (2, 3))
    sizes = collections.Counter(size for shape in shapes for size in shape)
    return sizes.most_common(1)[0][0] if sizes else 0


def find_styles(block: nn.Module, experts: Collection[nn.Module]) -> Iterator[tuple[Matrix, Style]]:
    """Names decide where they say what a layer does, and otherwise shapes and the order."""
    counts = {len(next(each.parameters())) for each in block.modules() if each in experts}
    width, is_open = width_of(block), False
    for matrix in matrices_in(block):
        shape: Any = matrix.layer.weight.shape
        outputs, inputs = shape[matrix.output_dim], shape[1 - matrix.output_dim]
        if outputs != width and (outputs in counts or outputs * 16 <= inputs):
            continue  # A router or a gate, whose few outputs are all read at once.
        if (closes := families.closes_pair(matrix.name)) is None:
            closes = is_open if outputs == inputs else outputs == width
        is_open = not closes
        yield matrix, ROWWISE if closes else COLWISE


def find_other_dims(block: nn.Module, experts: Collection[nn.Module]) -> dict[torch.Tensor, int]:
    """For the matrices that are no layers: those of experts, and of torch's own attention."""
    dims: dict[torch.Tensor, int] = {}
    for module in block.modules():
        if isinstance(module, nn.MultiheadAttention) and module.in_proj_weight is not None:
            dims[module.in_proj_weight] = 0
        for name, p in module.named_parameters(recurse=False) if module in experts else ():
            if p.ndim == 3:  # Each expert is split as an MLP is, along its inner features.
                is_inner = [size != width_of(block) for size in p.shape[1:]]
                by_name = bool(families.closes_pair(name)) != families.is_transposed(module)
                is_clear = sum(is_inner) == 1 and not families.takes_routed_tokens(module)
                dims[p] = 1 + (is_inner[1] if is_clear else by_name)
    return dims
