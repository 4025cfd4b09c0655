"""The most memory that a rank holds in training, found by rehearsing it with hollow tensors."""

from __future__ import annotations

import contextlib
import copy
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer

from metaopt import torch_private
from metaopt.cluster import init
from metaopt.comm.meter import meter
from metaopt.errors import MetaoptError
from metaopt.options.environment import overridden
from metaopt.parameters.placement import stored_values
from metaopt.planning.forecast import BatchShape, Forecast, Peak, Stage
from metaopt.runtime.compose import compose
from metaopt.runtime.hollow import HollowMemory
from metaopt.runtime.optimizer import driver_of
from metaopt.runtime.replaced import replaced
from metaopt.runtime.sample_batch import sample_batch

Build = Callable[[], tuple[nn.Module, Sequence[Optimizer]]]


def rehearse_peak(build: Build, forecast: Forecast, batch: BatchShape) -> Peak:
    """Train what `build` makes on the CPU for two windows, as rank 0 and as its whole pipeline."""
    ranks = forecast.plan.innermost().grid.partition("pipeline")[0]
    stages = [_rehearse(build, forecast, batch, rank) for rank in ranks]
    fullest = max(stages, key=lambda stage: stage.peak)
    return Peak(batch, fullest.peak, fullest.activations, stages if len(stages) > 1 else ())


def _rehearse(build: Build, forecast: Forecast, batch: BatchShape, rank: int) -> Stage:
    context, memory = forecast.plan.innermost(), HollowMemory()
    on_gpu = context.device_type == "cuda"
    with contextlib.ExitStack() as stack:
        stack.enter_context(_fake_job(context.hosts, rank))
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # The plan has said them.
        stack.enter_context(_gpu_kernels() if on_gpu else contextlib.nullcontext())
        stack.enter_context(memory.counting())
        try:
            stage = _train(build, forecast, batch, memory)
        except MetaoptError:
            raise
        except Exception as error:
            raise MetaoptError(f"The model can't be trained on {batch}: {error!r}") from error
    # On the CPU there is nowhere to offload to.
    is_offloaded = on_gpu and forecast.plan.reducer_settings().offload
    return stage._replace(peak=stage.peak - is_offloaded * forecast.footprint.optimizer_state)


def _train(build: Build, forecast: Forecast, batch: BatchShape, memory: HollowMemory) -> Stage:
    context, strategy = forecast.plan.innermost(), copy.deepcopy(forecast.plan.strategy)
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
    inputs = sample_batch(model, *batch)
    model, optimizer = compose(model.train(), optimizers, strategy)
    gc.collect()
    memory.peak, reducer, held = memory.held, driver_of(optimizer).job.reducer, list[int]()
    weights, begin = sum(stored_values(p).nbytes for p in model.parameters()), reducer.begin

    def note_start_of_backward(micro_batch: Any) -> None:
        held.append(memory.held)
        begin(micro_batch)

    with replaced(reducer, begin=note_start_of_backward):
        for _window in range(2):  # The optimizer makes its state in the first.
            sent = [meter.bytes_sent]
            for _ in range(min(context.micro_batches, 2)):
                held[:] = [memory.held]
                driver_of(optimizer).run_batch(inputs)
                optimizer.step()
                sent.append(meter.bytes_sent)
            optimizer.flush()
    skipped = max(context.micro_batches - 2, 0) * (sent[1] - sent[0])
    return Stage(weights, held[1] - held[0], memory.peak, meter.bytes_sent - sent[0] + skipped)


@contextlib.contextmanager
def _fake_job(hosts: Sequence[str], rank: int) -> Iterator[None]:
    if dist.is_initialized():
        raise MetaoptError("Activations can't be counted in a process that has joined a job.")
    torch_private.start_fake_process_group(rank=rank, world_size=len(hosts))
    try:
        with overridden({"LOCAL_WORLD_SIZE": str(hosts.count(hosts[0]))}):
            init("gloo")
        yield
    finally:
        dist.destroy_process_group()
        torch_private.forget_meshes()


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

    return replaced(F, scaled_dot_product_attention=fused_attention, dropout=dropout)
