"""What `compose` checks on one rank, and what it compares between ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt import torch_private
from metaopt.comm.layout import is_dense
from metaopt.errors import MetaoptError, StrategyError
from metaopt.model.checks import require_module
from metaopt.parameters.drift import stable_repr
from metaopt.parameters.link import links_of
from metaopt.parameters.placement import inner_tensors, is_dtensor, is_sharded, local_tensor
from metaopt.parameters.shard_set import partial_optimizers
from metaopt.parameters.table import all_tensors, held
from metaopt.plugin.context import Context
from metaopt.reduce.deepspeed import import_deepspeed
from metaopt.runtime.optimizer import ComposedOptimizer
from metaopt.strategy import DistributedStrategy


def checked_optimizers(optimizer: Any) -> list[Optimizer]:
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise MetaoptError(
            f"compose needs a torch optimizer or a list of them, but got {optimizer!r:.80}."
        )
    for each in optimizers:
        if isinstance(each, ComposedOptimizer):
            raise MetaoptError("This optimizer came from compose. Give compose a plain one.")
        if each in partial_optimizers and any(each.state.values()):
            raise MetaoptError(
                "An earlier compose sharded this optimizer's state, so it has only one rank's "
                "share. Build a new optimizer."
            )
    return optimizers


def checked_device(
    model: object, optimizers: Sequence[Optimizer], default: torch.device, is_composed: bool = False
) -> torch.device:
    """The one device on which this rank trains. A model on the meta device goes to `default`.

    With `is_composed`, the optimizers are an addition to one that trains the model already.
    """
    model = require_module(model, "compose")
    parameters = {name: entry[0] for name, entry in held(model, optimizers).items()}
    trained = {id(parameter) for parameter in parameters.values() if parameter.requires_grad}
    if optimizers and not trained:
        raise MetaoptError("The optimizer has nothing to train: all its parameters are frozen.")
    own = {id(parameter) for parameter in model.parameters()}
    if optimizers and own and own.isdisjoint(map(id, parameters.values())):
        raise MetaoptError(
            "The optimizer holds none of this model's parameters. Build it from the model that "
            "you give to compose, after any copy of it."
        )

    for name, module in model.named_modules():
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise MetaoptError(f"compose does the work of {type(module).__name__}. Leave that off.")
        if any(base.__name__ == "FSDPModule" for base in type(module).__mro__):
            raise MetaoptError(
                f"{name or 'The model'} is already sharded. Build the model anew, with no call of "
                "fully_shard, and load metaopt.full_state_dict(model) into it."
            )
        embeds = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if embeds and module.sparse and id(module.weight) in trained:
            raise StrategyError(
                f"{name or 'The model'} has sparse gradients, but metaopt sends and applies dense "
                "ones. Build it with sparse=False."
            )
    if not is_composed and any(link.is_transformed for link in links_of(model)):
        raise MetaoptError(
            "An earlier compose has changed this model's parameters. Build the model anew, and "
            "load metaopt.full_state_dict(model) into it."
        )
    for name, tensor in () if is_composed else all_tensors(model, optimizers).items():
        if nn.parameter.is_lazy(tensor):
            raise MetaoptError(f"{name} is lazy and has no shape yet. Run a forward pass first.")
        was_split_by_us = is_dtensor(tensor) and links_of(model)
        if is_sharded(tensor) or was_split_by_us or hasattr(tensor, "_hp_mapping"):
            raise MetaoptError(
                f"{name} is already sharded, split or in DeepSpeed's hands. Build the model "
                "anew, and load metaopt.full_state_dict(model) into it."
            )
    for name, parameter in parameters.items():
        if parameter.is_sparse or not (
            inner_tensors(parameter) or is_dense(local_tensor(parameter))
        ):
            raise MetaoptError(f"{name} is sparse or a strided view, not a dense tensor.")

    placed = {name: p for name, p in parameters.items() if id(p) in trained}
    placed = placed or dict(model.named_parameters())
    devices = {default if p.is_meta else p.device: name for name, p in placed.items()}
    if not devices:
        return default
    if len(devices) > 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        found = " and ".join(f"{name} is on {device}" for device, name in devices.items())
        raise MetaoptError(
            f"A rank trains on one CPU or CUDA device, but {found}. Use model.to(cluster.device)."
        )
    return next(iter(devices))


def check_for_ranks(model: nn.Module, context: Context) -> None:
    """Refuse what makes a weight differ between ranks that must hold the same."""
    if context.world_size > 1:
        names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        for name in sorted(torch_private.ignored_by_ddp(model) & names):
            raise StrategyError(
                f"{name} is on the model's _ddp_params_and_buffers_to_ignore, so each rank has "
                "values of its own, but compose gives all ranks the same. Keep it in a module "
                "outside this model, with an optimizer that is not composed."
            )
    for name, module in model.named_modules() if context.replica_size > 1 else ():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise StrategyError(
                f"{name or 'The model'} has max_norm, so it rescales the rows that one rank looks "
                "up, and the ranks would drift apart. Leave max_norm unset, and after step() call "
                "weight.renorm_(2, 0, max_norm) under no_grad on every rank."
            )


def check_for_deepspeed(
    model: nn.Module, optimizers: Sequence[Optimizer], device: torch.device
) -> None:
    import_deepspeed(device)
    own = set(model.parameters())
    for name, (parameter, *_) in held(model, optimizers).items():
        if parameter not in own:
            problem = "is not part of the model"
        elif parameter.dtype != torch.float32:
            problem = f"is {parameter.dtype}"
        elif not (parameter.is_contiguous() and parameter.numel()):
            problem = "is empty or not contiguous"
        else:
            continue
        raise StrategyError(
            f"DeepSpeed flattens a model's parameters into one float32 tensor, but {name} "
            f"{problem}. Use engine='native'."
        )


def describe_strategy(strategy: DistributedStrategy) -> dict[str, str]:
    facts: dict[str, str] = {}
    for field, value in strategy.to_dict().items():
        if isinstance(value, dict):
            facts |= {
                f"strategy.{field}[{key!r}]": stable_repr(item) for key, item in value.items()
            }
        else:
            facts[f"strategy.{field}"] = stable_repr(value)
    return facts


def describe_training(model: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, str]:
    facts = {"the optimizer's class": ", ".join(type(each).__name__ for each in optimizers)}
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    group_of = {id(p): number for number, group in enumerate(groups) for p in group["params"]}
    for position, (name, tensor) in enumerate(all_tensors(model, optimizers).items()):
        facts[f"the shape of {name}"] = str(tuple(tensor.shape))
        facts[f"the dtype of {name}"] = str(tensor.dtype)
        facts[f"the position of {name}"] = str(position)
        if id(tensor) in group_of:
            facts[f"the device of {name}"] = tensor.device.type
            facts[f"the strides of {name}"] = str(tensor.stride())
            facts[f"the group of {name}"] = str(group_of[id(tensor)])
            facts[f"requires_grad of {name}"] = str(tensor.requires_grad)
    for number, group in enumerate(groups):
        settings = {key: value for key, value in group.items() if key != "params"}
        facts |= {f"param_groups[{number}][{key!r}]": stable_repr(v) for key, v in settings.items()}
    return facts
