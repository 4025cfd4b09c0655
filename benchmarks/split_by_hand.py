"""Tensor and expert parallel by others: `parallelize_module` with FSDP2, and transformers' own.

torch's clipping and fused AdamW refuse a mix of plain tensors and DTensors, or of meshes. So both
run on the local tensors, which also spares them DTensor's dispatch.
"""

import math
import warnings
from collections.abc import Sequence

import instruments
import torch
import torch.distributed as dist
from contenders import ADAMW, MAX_NORM, TENSOR_DEGREE, Contender, local, whole
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)
from workloads import Batch, loss_of

import metaopt

warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # The logits are not edited in place.


def torch_plan(model: nn.Module) -> dict[str, ParallelStyle]:
    """The model's own plan. Layers that take the same input share one all-reduce in backward."""
    styles = {
        "colwise": ColwiseParallel(),
        "rowwise": RowwiseParallel(),
        "embedding_rowwise": RowwiseParallel(input_layouts=Replicate()),
        "colwise_gather_output": ColwiseParallel(output_layouts=Replicate()),
    }
    hidden = {"hidden_states": Replicate()}
    return {pattern: styles[style] for pattern, style in model.tp_plan.items()} | {
        "model.layers.*.self_attn": PrepareModuleInput(
            input_kwarg_layouts=hidden, desired_input_kwarg_layouts=hidden
        ),
        "model.layers.*.mlp": PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Replicate()
        ),
    }


def local_gradient(parameter: torch.Tensor) -> torch.Tensor:
    """Without FSDP2, the gradient of a split embedding comes whole."""
    gradient = parameter.grad
    if hasattr(gradient, "placements") and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return local(gradient)


def build(model: nn.Module) -> Contender:
    """The ranks that the tensor axis leaves over shard the model, at stage 3."""
    cluster = metaopt.init()
    shape = (cluster.world_size // TENSOR_DEGREE, TENSOR_DEGREE)
    mesh = init_device_mesh(cluster.device.type, shape, mesh_dim_names=("data", "tensor"))
    parallelize_module(model, mesh["tensor"], torch_plan(model))
    if mesh["data"].size() > 1:
        for block in model.model.layers:
            fully_shard(block, mesh=mesh["data"])
        fully_shard(model, mesh=mesh["data"])  # By default the root stays whole for backward.
    return trained(model)


def by_transformers(model: nn.Module, **sizes: int) -> Contender:
    """Split as `from_pretrained` does it, with these fields of its `DistributedConfig`."""
    from transformers.distributed import DistributedConfig

    with instruments.shared_folder() as folder:
        metaopt.save_pretrained(model, folder)
        model = type(model).from_pretrained(folder, distributed_config=DistributedConfig(**sizes))
    return trained(model.train())


def copies_of(parameter: torch.Tensor) -> int:
    """The number of ranks that hold each of its elements."""
    placements = enumerate(getattr(parameter, "placements", ()))
    parts = (parameter.device_mesh.size(dim) for dim, each in placements if not each.is_replicate())
    return dist.get_world_size() // math.prod(parts)


def trained(model: nn.Module) -> Contender:
    parameters = list(model.parameters())
    copies = torch.tensor(list(map(copies_of, parameters)), device=metaopt.init().device)
    parts = [local(p.detach()) for p in parameters]
    optimizer = torch.optim.AdamW(parts, **ADAMW)

    def step(window: Sequence[Batch]) -> torch.Tensor:
        loss = loss_of(model, *window)
        loss.backward()
        for part, parameter in zip(parts, parameters, strict=True):
            part.grad, parameter.grad = local_gradient(parameter), None
        norms = torch.stack([torch.linalg.vector_norm(part.grad) for part in parts])
        squares = (norms.square() / copies).sum()
        dist.all_reduce(squares)
        nn.utils.clip_grads_with_norm_(parts, MAX_NORM, squares.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Contender(step, optimizer, lambda: list(map(whole, parameters)))
