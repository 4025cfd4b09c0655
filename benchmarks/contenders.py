"""One way of training a model for each contender, with the best settings that we know for it.

Each builder takes a fresh model. Unless it says otherwise, it uses fused AdamW and clips at 1.0.
"""

import contextlib
import importlib.util
import logging
import os
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from workloads import Batch, loss_of

import metaopt

warnings.filterwarnings("ignore", category=FutureWarning)  # The peers' own, about torch.

MAX_NORM = 1.0
ADAMW = {"lr": 3e-4, "fused": True}
DDP = {"gradient_as_bucket_view": True, "static_graph": True, "broadcast_buffers": False}
MICRO_BATCHES = 4
TENSOR_DEGREE = 2


@dataclass
class Contender:
    step: Callable[[Sequence[Batch]], torch.Tensor]
    """Makes one update from a window's batches, and returns the last loss."""
    optimizer: torch.optim.Optimizer
    weights: Callable[[], Sequence[torch.Tensor]]
    """Collective. Whole parameters, in the model's order."""
    finish: Callable[[], object] = lambda: None
    """Waits for whatever a step has left in flight."""


Builder = Callable[[nn.Module], Contender]


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Collective."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), **ADAMW)


def composed(
    model: nn.Module,
    inner: torch.optim.Optimizer,
    over_tcp: bool = False,
    package: types.ModuleType = metaopt,
    **fields: object,
) -> Contender:
    """`over_tcp` sends as between hosts, also where ranks could share memory."""
    strategy = package.DistributedStrategy(strict=True, **fields)
    with mock.patch.dict(os.environ, {"METAOPT_SHARED_MEMORY": "0"} if over_tcp else {}):
        model, optimizer = package.compose(model, inner, strategy)

    def step(window: Sequence[Batch]) -> torch.Tensor:
        for batch in window:
            loss = loss_of(model, batch)
            optimizer.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def weights() -> list[torch.Tensor]:
        state = package.full_state_dict(model)
        return [state[name] for name, _ in model.named_parameters()]

    return Contender(step, optimizer, weights)


def ours(model: nn.Module, stage: int = 0, clip: bool = True, **more: object) -> Contender:
    fields = {"gradient_clip": clip, "gradient_clip_configs": {"max_norm": MAX_NORM}}
    fields |= {"sharding": stage > 0, "sharding_configs": {"stage": max(stage, 1)}}
    return composed(model, adamw(model), **fields | more)


def our_plain(model: nn.Module, stage: int) -> Contender:
    """The loop that the peers run, with `loss.backward()` and `clip_grad_norm_`, over TCP."""
    contender = ours(model, stage, clip=False, over_tcp=True)
    contender.step = plain(model, contender.optimizer).step
    return contender


def our_overlapped(model: nn.Module) -> Contender:
    """Stage 1, with new weights travelling during the next forward pass."""
    contender = ours(model, 1, sharding_configs={"overlap_gather": True})
    contender.finish = lambda: [parameter.data_ptr() for parameter in model.parameters()]
    return contender


def our_tensor_parallel(model: nn.Module, **more: object) -> Contender:
    """The ranks that the tensor axis leaves over shard the model, at stage 3."""
    stage = 3 if metaopt.init().world_size > TENSOR_DEGREE else 0
    configs = {"degree": TENSOR_DEGREE}
    return ours(model, stage, tensor_parallel=True, tensor_parallel_configs=configs, **more)


def our_expert_parallel(model: nn.Module, **more: object) -> Contender:
    """With the other weights at stage 3, as transformers has them."""
    configs = {"degree": metaopt.init().world_size}
    return ours(model, 3, expert_parallel=True, expert_parallel_configs=configs, **more)


def our_pipeline(model: nn.Module) -> Contender:
    configs = {"degree": metaopt.init().world_size, "micro_batches": MICRO_BATCHES}
    contender = ours(model, pipeline=True, pipeline_configs=configs)

    def loss_fn(output: object, labels: torch.Tensor) -> tuple[torch.Tensor, int]:
        return loss_of(lambda _: output, (None, labels)), labels.numel()

    contender.step = lambda window: contender.optimizer.train_batch(*window[0], loss_fn)
    return contender


def plain(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    clip: bool = True,
    autocast: bool = False,
) -> Contender:
    optimizer, parameters = optimizer or adamw(model), list(model.parameters())
    no_sync = getattr(model, "no_sync", contextlib.nullcontext)

    def micro_batch(batch: Batch, count: int) -> torch.Tensor:
        with torch.autocast(batch[0].device.type, torch.bfloat16, enabled=autocast):
            loss = loss_of(model, batch)
        (loss / count if count > 1 else loss).backward()
        return loss

    def step(window: Sequence[Batch]) -> torch.Tensor:
        for batch in window[:-1]:
            with no_sync():
                micro_batch(batch, len(window))
        loss = micro_batch(window[-1], len(window))
        if clip:
            nn.utils.clip_grad_norm_(parameters, MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Contender(step, optimizer, lambda: list(map(whole, parameters)))


def checking_plain(model: nn.Module) -> Contender:
    """Takes the norm and tests it, as metaopt does with no toggle."""
    optimizer, parameters = adamw(model), list(model.parameters())

    def check(*_: object) -> None:
        nn.utils.get_total_norm([p.grad for p in parameters], error_if_nonfinite=True)

    optimizer.register_step_pre_hook(check)
    return plain(model, optimizer, clip=False)


def ddp(model: nn.Module) -> Contender:
    return plain(DistributedDataParallel(model, **DDP))


def compiled(model: nn.Sequential) -> nn.Sequential:
    """A layer at a time, as torchtitan has it, so that gradients travel during backward."""
    for layer in model[1:-1]:
        layer.forward = torch.compile(layer.forward)
    return model


def compiled_whole(build: Builder, in_parts: bool = True) -> Builder:
    """`torch.compile` on the model, which Dynamo cuts into parts unless it is told not to."""

    def compile_and_build(model: nn.Module) -> Contender:
        # Each contender needs code of its own, since compiled code is cached with that.
        code = _forward.__code__.replace(co_name=f"forward_{id(model)}")
        forward = torch.compile(types.FunctionType(code, globals()), fullgraph=True)
        model.forward = torch._dynamo.config.patch(optimize_ddp=in_parts)(partial(forward, model))
        return build(model)

    return compile_and_build


def _forward(model: nn.Sequential, x: torch.Tensor) -> torch.Tensor:
    for layer in model:
        x = layer(x)
    return x


def accumulating_ddp(model: nn.Module) -> DistributedDataParallel:
    """`static_graph` fails if the first backward pass is under `no_sync`."""
    return DistributedDataParallel(model, **DDP | {"static_graph": False})


def zero_redundancy(model: nn.Module) -> Contender:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    wrapped = DistributedDataParallel(model, **DDP)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **ADAMW
    )
    contender = plain(wrapped, optimizer)
    contender.optimizer = optimizer.optim
    return contender


def fsdp2(model: nn.Module, stage: int, **options: bool) -> Contender:
    cluster = metaopt.init()
    mesh = init_device_mesh(cluster.device.type, (cluster.world_size,))
    blocks = model[1:-1] if isinstance(model, nn.Sequential) else model.model.layers
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=stage == 3)
    return plain(model, **options)


def accelerate(model: nn.Module) -> Contender:
    from accelerate import Accelerator, DistributedDataParallelKwargs

    accelerator = Accelerator(
        cpu=metaopt.init().device.type == "cpu",
        kwargs_handlers=[DistributedDataParallelKwargs(**DDP)],
    )
    parameters = list(model.parameters())
    model, optimizer = accelerator.prepare(model, adamw(model))

    def step(window: Sequence[Batch]) -> torch.Tensor:
        loss = loss_of(model, *window)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(parameters, MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Contender(step, optimizer, lambda: parameters)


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

    def step(window: Sequence[Batch]) -> torch.Tensor:
        loss = loss_of(engine, *window)
        engine.backward(loss)
        engine.step()
        return loss

    def weights() -> list[torch.Tensor]:
        with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=stage == 3):
            return [p.detach().clone() for p in model.parameters()]

    return Contender(step, inner, weights)


def our_recipe(model: nn.Module, **more: object) -> Contender:
    """LARS, bfloat16, accumulation and stage 1."""
    return composed(
        model,
        torch.optim.SGD(model.parameters(), lr=2.0, momentum=0.9),
        lars=True,
        amp=True,
        amp_configs={"dtype": "bfloat16"},
        gradient_accumulation=True,
        gradient_accumulation_configs={"k_steps": MICRO_BATCHES},
        sharding=True,
        **more,
    )


def recipe_by_hand(model: nn.Module, communicate: bool = True) -> Contender:
    optimizer = timm_optimizer("Lars")(model.parameters(), 2.0, 0.9, weight_decay=0.0005)
    return plain(
        accumulating_ddp(model) if communicate else model, optimizer, clip=False, autocast=True
    )


def timm_optimizer(name: str, file: str = "") -> type[torch.optim.Optimizer]:
    """Loaded without timm's `__init__`, which needs torchvision."""
    package = types.ModuleType("timm_optim")
    package.__path__ = [str(Path(importlib.util.find_spec("timm").origin).parent / "optim")]
    sys.modules.setdefault(package.__name__, package)
    return getattr(importlib.import_module(f"timm_optim.{file or name.lower()}"), name)


def our_name(stage: int) -> str:
    return f"metaopt stage {stage}" if stage else "metaopt data parallel"


NO_COMMUNICATION = "no communication"
PEERS: list[dict[str, Builder]] = [
    {"DDP": ddp, "Accelerate": accelerate},
    {"ZeroRedundancyOptimizer": zero_redundancy, "DeepSpeed ZeRO-1": partial(zero, stage=1)},
    {"FSDP2 stage 2": partial(fsdp2, stage=2), "DeepSpeed ZeRO-2": partial(zero, stage=2)},
    {"FSDP2 stage 3": partial(fsdp2, stage=3), "DeepSpeed ZeRO-3": partial(zero, stage=3)},
]
"""For each stage."""

EVERYONE: dict[str, Builder] = {NO_COMMUNICATION: plain}
for _stage, _peers in enumerate(PEERS):
    EVERYONE[our_name(_stage)] = partial(ours, stage=_stage)
    EVERYONE[f"{our_name(_stage)} over TCP"] = partial(ours, stage=_stage, over_tcp=True)
    EVERYONE |= _peers
