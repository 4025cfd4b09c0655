"""Cuts a deep model down to a few of its repeated blocks, so that its rehearsal is quick."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from metaopt.model.blocks import find_blocks

_LONGEST_PATTERN = 8
"""Of blocks that differ and then repeat, and of unlike blocks before those."""


def telling_depths(model: nn.Module) -> tuple[int, int] | None:
    """Two depths from which the cost of the model's own follows, as a line from two points.

    There are none unless all its blocks are in one list, and repeat a short pattern to its end.
    """
    blocks = find_blocks(model)
    if _list_of(model, blocks) is None:
        return None
    forms = [_form_of(block) for block in blocks]
    pairs = [
        (start + step, start + 2 * step)
        for start in range(_LONGEST_PATTERN)
        for step in range(2, _LONGEST_PATTERN + 1)
        if forms[start:-step] == forms[start + step :] and start + 2 * step < len(forms)
    ]
    return min(pairs, key=sum, default=None)


def shorten(model: nn.Module, optimizers: Sequence[Optimizer], depth: int) -> None:
    """Remove the blocks after the first `depth`, and their parameters from the optimizers."""
    blocks, before = find_blocks(model), set(model.parameters())
    if (holder := _list_of(model, blocks)) is not None:
        for name, child in list(holder.named_children()):
            if child in blocks[depth:]:
                delattr(holder, name)
    gone = before - set(model.parameters())
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        kept = [index for index, p in enumerate(group["params"]) if p not in gone]
        for key in {"params", "param_names"} & group.keys():
            group[key] = [group[key][index] for index in kept]


def _list_of(model: nn.Module, blocks: Sequence[nn.Module]) -> nn.Module | None:
    lists = (m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential))
    return next((each for each in lists if blocks and set(blocks) <= set(each)), None)


def _form_of(block: nn.Module) -> object:
    return type(block), tuple((p.shape, p.dtype, p.requires_grad) for p in block.parameters())
