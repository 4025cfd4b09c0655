"""Makes one model of the ranks' views: their statistics differ, and so do replicas' weights."""

from __future__ import annotations

import torch
from torch import nn

from metaopt.comm.group import Group
from metaopt.comm.tensors import average_buffers
from metaopt.model.names import persistent_buffers
from metaopt.parameters.drift import checksum, is_plain


def mean_buffers(model: nn.Module, group: Group) -> dict[torch.Tensor, torch.Tensor]:
    """Collective. For each buffer whose values differ between ranks, what `synchronize` gives it.

    One that differs in shape, as a cache may, has no mean.
    """
    if group.size == 1 or not group.has_real_peers:
        return {}
    buffers = {n: b for n, b in persistent_buffers(model).items() if is_plain(b) and not b.is_meta}
    own = {name: (str(b.dtype), tuple(b.shape), checksum(b)) for name, b in buffers.items()}
    views, means = group.gather_objects(own), {}
    for name in sorted(buffers):
        forms = {view.get(name, ())[:2] for view in views}
        if len(forms) == 1 and len({view[name] for view in views}) > 1:
            means[buffers[name]] = buffers[name].detach().clone()
    average_buffers(group, means.values())
    return means


def average_over_replicas(whole: torch.Tensor, replicas: Group) -> None:
    """Collective. Nothing large is sent if they agree, as they do at the end of a block."""
    if replicas.size > 1 and is_plain(whole) and whole.is_floating_point():
        largest, negated_smallest = replicas.largest([own := checksum(whole), -own])
        if largest != -negated_smallest:
            average_buffers(replicas, [whole])
