"""Each rank of the tensor axis computes the gradient of every parameter that it does not split."""

from __future__ import annotations

from collections.abc import Sequence

from metaopt.comm.group import Group
from metaopt.comm.tensors import broadcast_tensors
from metaopt.errors import MetaoptError
from metaopt.optim.norms import squared_norms
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Param

_ROUNDING = 1e-2
"""The share by which the squared norms of two copies of a gradient may differ."""

_NOISE = 1e-8
"""A gradient with less than this share of all their squared norms may be nothing but rounding."""


def unify_copies(
    shards: Sequence[Shard], params: Sequence[Param], same_batch: Group, replica: Group
) -> None:
    """Collective over the replica. Give all copies the first one's bits, or raise if they differ.

    Kernels need not repeat to the bit. But a real difference means that the model depends on the
    rank, or that a split of the user's own has left each rank only one term of the gradient.
    """
    shards = [shard for shard in shards if shard.param.placement.split_axis != "tensor"]
    gradients = [shard.gradient for shard in shards]
    squares = squared_norms(gradients, replica.device)
    sums, columns = squares.new_zeros(2, len(params)), [shard.param.index for shard in shards]
    sums[0, columns] = squares * (1 if same_batch.rank else 1 - same_batch.size)
    sums[1, columns] = squares / same_batch.size
    gaps, sizes = replica.all_reduce(sums)
    differing = (gaps.abs() > _ROUNDING * sizes + _NOISE * sizes.sum()).nonzero().tolist()
    if differing and replica.has_real_peers:
        name = params[differing[-1][0]].name
        raise MetaoptError(
            f"Ranks that read the same batch differ in the gradient of {name}, so the window is "
            "dropped. The model must compute the same on all ranks of the tensor axis. If you have "
            "split it yourself, the gradient of a parameter that meets split activations must be "
            "summed over them."
        )
    broadcast_tensors(same_batch, gradients)
