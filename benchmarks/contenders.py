"""The benchmark's model, and one way of training it for each contender.

Each builder takes a fresh model and returns a `Contender`. All use fused AdamW and clip at 1.0.
"""

import importlib.util
import logging
import os
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import metaopt

VOCABULARY = 4096
MAX_NORM = 1.0


@dataclass
class Contender:
    step: Callable[[torch.Tensor], torch.Tensor]
    """Trains on a batch of tokens, and returns the loss."""
    optimizer: torch.optim.Optimizer | None = None


def transformer(device: torch.device) -> nn.Sequential:
    """13.8M parameters, the same at every call."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(384, 6, 1536, 0.0, batch_first=True) for _ in range(6)]
    return nn.Sequential(nn.Embedding(VOCABULARY, 384), *layers, nn.Linear(384, VOCABULARY)).to(
        device
    )


def loss_of(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)


def plain(model: nn.Module, clip: bool = True) -> Contender:
    optimizer = adamw(model)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = loss_of(model, tokens)
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Contender(step, optimizer)


def ours(model: nn.Module, stage: int = 0, clip: bool = True) -> Contender:
    strategy = metaopt.DistributedStrategy(strict=True, gradient_clip=clip, sharding=stage > 0)
    strategy.gradient_clip_configs = {"max_norm": MAX_NORM}
    strategy.sharding_configs = {"stage": max(stage, 1)}
    model, optimizer = metaopt.compose(model, adamw(model), strategy)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = loss_of(model, tokens)
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Contender(step, optimizer)


def ddp(model: nn.Module) -> Contender:
    return plain(DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True))


def fsdp2(model: nn.Sequential, stage: int) -> Contender:
    cluster = metaopt.init()
    mesh = init_device_mesh(cluster.device.type, (cluster.world_size,))
    for module in [*model[1:-1], model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=stage == 3)
    return plain(model)


def zero(model: nn.Module, stage: int) -> Contender:
    if metaopt.init().device.type == "cpu":
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # ninja
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": MAX_NORM,
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
    }
    inner = adamw(model)
    engine, *_ = deepspeed.initialize(model=model, optimizer=inner, config=config)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = loss_of(engine, tokens)
        engine.backward(loss)
        engine.step()
        return loss

    return Contender(step, inner)


def timm_lars() -> type[torch.optim.Optimizer]:
    """Loaded without timm's `__init__`, which needs torchvision."""
    package = types.ModuleType("timm_optim")
    package.__path__ = [str(Path(importlib.util.find_spec("timm").origin).parent / "optim")]
    sys.modules[package.__name__] = package
    return importlib.import_module("timm_optim.lars").Lars
