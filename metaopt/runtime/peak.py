"""The most memory that a rank holds in training, found by rehearsing it with hollow tensors."""

from __future__ import annotations

import contextlib
import copy
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer

from metaopt import torch_private
from metaopt.cluster import init
from metaopt.errors import MetaoptError
from metaopt.options.environment import overridden
from metaopt.planning.forecast import Batch, Forecast, Peak
from metaopt.runtime.compose import compose
from metaopt.runtime.hollow import HollowMemory
from metaopt.runtime.sample_batch import sample_inputs, sample_loss

Build = Callable[[], tuple[nn.Module, Sequence[Optimizer]]]


def rehearse_peak(build: Build, forecast: Forecast, batch: Batch) -> Peak:
    """Train what `build` makes on the CPU as rank 0 of the forecast's job, for two windows."""
    context, memory = forecast.plan._innermost(), HollowMemory()
    on_gpu = context.device_type == "cuda"
    with contextlib.ExitStack() as stack:
        stack.enter_context(_fake_job(context.hosts))
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # The plan has said them.
        stack.enter_context(_gpu_kernels() if on_gpu else contextlib.nullcontext())
        stack.enter_context(memory.counting())
        try:
            activations = _train(build, forecast, batch, memory)
        except MetaoptError:
            raise
        except Exception as error:
            raise MetaoptError(f"The model can't be trained on {batch}: {error!r}") from error
    # On the CPU there is nowhere to offload to.
    is_offloaded = on_gpu and forecast.plan._settings().offload
    return Peak(batch, memory.peak - is_offloaded * forecast.footprint.optimizer_state, activations)


def _train(build: Build, forecast: Forecast, batch: Batch, memory: HollowMemory) -> int:
    """Returns the bytes that a forward pass leaves for backward."""
    context, strategy = forecast.plan._innermost(), copy.deepcopy(forecast.plan.strategy)
    strategy.auto, strategy.engine = False, "native"
    strategy.sharding_configs = {"offload": False}
    model, optimizers = build()
    for group in (group for each in optimizers for group in each.param_groups):
        if (
            context.device_type == "cuda"
            and not group.get("fused")
            and group.get("foreach") is None
        ):
            group["foreach"] = True  # It is torch's choice on a GPU, and takes more memory.
    inputs = sample_inputs(model, *batch)
    model, optimizer = compose(model.train(), optimizers, strategy)
    gc.collect()
    memory.peak = memory.held
    for _window in range(2):  # The optimizer makes its state in the first.
        for _ in range(min(context.micro_batches, 2)):
            before = memory.held
            loss = sample_loss(model, inputs)
            activations = memory.held - before
            optimizer.minimize(loss)
        optimizer.flush()
    return activations


@contextlib.contextmanager
def _fake_job(hosts: Sequence[str]) -> Iterator[None]:
    if dist.is_initialized():
        raise MetaoptError("Activations can't be counted in a process that has joined a job.")
    torch_private.start_fake_process_group(rank=0, world_size=len(hosts))
    try:
        with overridden({"LOCAL_WORLD_SIZE": str(hosts.count(hosts[0]))}):
            init("gloo")
        yield
    finally:
        dist.destroy_process_group()


def _gpu_kernels() -> contextlib.AbstractContextManager[Any]:
    """Have the CPU keep for backward what a GPU would, where the two differ much."""
    attention = F.scaled_dot_product_attention

    def fused_attention(*args: Any, dropout_p: float = 0.0, **kwargs: Any) -> torch.Tensor:
        # With dropout, the CPU keeps every score. A GPU's kernel draws the mask again.
        return attention(*args[:4], *[0.0] * (len(args) > 4), *args[5:], **kwargs)

    def dropout(
        input: torch.Tensor, p: float = 0.5, training: bool = True, *_: Any, **__: Any
    ) -> Any:
        # Its mask has one byte for each element.
        return torch.native_dropout(input, p, True)[0] if training and p else input

    return mock.patch.multiple(F, scaled_dot_product_attention=fused_attention, dropout=dropout)
