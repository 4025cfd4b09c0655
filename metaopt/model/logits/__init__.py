"""Logits that are computed only where they are read, and then a chunk of positions at a time."""

import torch

from metaopt import torch_private
from metaopt.model.custom_functions import watch_custom_functions
from metaopt.model.logits.projection import Projection
from metaopt.model.logits.reductions import Chosen
from metaopt.model.logits.tensor import Logits
from metaopt.model.split.modules import keep_in_checkpoints


def lazy_logits(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, chunk_size: int
) -> Logits:
    """Stands for `F.linear(hidden, weight, bias)`, and is computed as far as it is read.

    A loss takes `chunk_size` positions at a time, and only those that have a label.
    """
    watch_custom_functions()
    keep_in_checkpoints()
    torch_private.keep_out_of_graphs(Logits)
    torch_private.keep_out_of_graphs(Chosen)
    return Logits.of(Projection(hidden, weight, bias, chunk_size))
