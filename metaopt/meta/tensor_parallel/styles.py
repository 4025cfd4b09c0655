"""The ways in which a layer can be split."""

from __future__ import annotations

from typing import NamedTuple


class Style(NamedTuple):
    splits: str | None
    """Which side of the layer is split: `"output"`, `"input"`, or neither."""
    gathers: bool = False
    """Whether its output is gathered at once, and not only as far as its use needs."""


COLWISE, ROWWISE = Style("output"), Style("input")

STYLES = {
    "colwise": COLWISE,
    "colwise_gather_output": Style("output", gathers=True),
    "packed_colwise": COLWISE,
    "rowwise": ROWWISE,
    "rowwise_split_input": ROWWISE,
    "embedding_colwise": Style("output", gathers=True),
    "embedding_rowwise": ROWWISE,
    "replicated_with_grad_allreduce": Style(None),
    "replicate": Style(None),
}
"""By transformers' names. Several mean the same, since split tensors find their own way."""
