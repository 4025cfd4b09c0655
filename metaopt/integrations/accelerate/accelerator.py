"""The Accelerator's set-up, its `prepare`, and its part in the training loop."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import accelerate  # type: ignore[import-untyped]
import torch
from torch import nn
from torch.optim import Optimizer

from metaopt.comm.agreement import together
from metaopt.errors import ClusterError, MetaoptError, StrategyError
from metaopt.integrations import settings
from metaopt.integrations.accelerate import arguments, whole
from metaopt.integrations.accelerate.accumulation import Accumulation
from metaopt.integrations.accelerate.composing import Composer
from metaopt.integrations.accelerate.meetings import TRAINING, Meetings
from metaopt.integrations.accelerate.optimizer import PreparedOptimizer, PreparedScheduler
from metaopt.integrations.accelerate.readers import ReadingAccelerator
from metaopt.integrations.accelerate.saving import SavingAccelerator
from metaopt.integrations.grid import grid_for, share_generators
from metaopt.parameters.link import links_of
from metaopt.runtime.optimizer import ComposedOptimizer, driver_of
from metaopt.strategy import DistributedStrategy

Parameters = torch.Tensor | Iterable[torch.Tensor]


class Accelerator(SavingAccelerator, ReadingAccelerator):
    """Collective. An `accelerate.Accelerator` whose `prepare` calls `compose`.

        accelerator = Accelerator(gradient_accumulation_steps=4, strategy=strategy)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    Args:
        strategy: By default, `DistributedStrategy.from_env()`. All other arguments are those of
            Accelerate's class.
    """

    def __init__(
        self, *args: Any, strategy: DistributedStrategy | None = None, **kwargs: Any
    ) -> None:
        given = inspect.signature(accelerate.Accelerator).bind(*args, **kwargs).arguments
        self._cluster = cluster = arguments.join(given)
        self._meetings = Meetings(cluster, self._services())
        with together(cluster.everyone):
            strategy = settings.own_copy(strategy)
            arguments.refuse_unsupported(given, strategy)
            strategy = arguments.merged_strategy(given, strategy)
            self._grid = grid_for(strategy, cluster.hosts)
            half = settings.half_dtype(strategy, cluster.device)
            precision = "no" if not strategy.amp else "fp16" if half is torch.float16 else "bf16"
            super().__init__(
                **given | {"cpu": cluster.device.type == "cpu", "mixed_precision": precision}
            )
            self._follow_cluster()
        self.gradient_accumulation_steps = settings.k_steps(strategy)
        self.scaler, self.native_amp = None, strategy.amp  # The stack scales the loss.
        strategy.gradient_accumulation_configs["avg"] = False  # `backward` divides the loss.
        self._strategy, self._half = strategy, half if strategy.amp else None
        self._start_afresh()

    def _follow_cluster(self) -> None:
        cluster = self._cluster
        if self.state.num_processes != cluster.world_size:
            raise ClusterError(
                f"The job has {cluster.world_size} ranks, but Accelerate's state, which was set up "
                f"earlier, has {self.state.num_processes}. Make the Accelerator first."
            )
        self.state.device = accelerate.PartialState().device = cluster.device
        if cluster.device.type == "cuda":
            torch.cuda.set_device(cluster.device)  # Accelerate has made a choice of its own.

    def _start_afresh(self) -> None:
        parts = self._cluster, self._strategy, self._grid, self._half
        self._composer = Composer(*parts, self._after_composing)
        self._accumulation = Accumulation()
        self._is_preparing, self._compiled = False, weakref.WeakSet[nn.Module]()

    def free_memory(self, *objects: Any) -> Any:
        self._start_afresh()
        return super().free_memory(*objects)

    # Preparing

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        """Collective if it is given a model or an optimizer. They may come in any order."""
        is_collective = any(isinstance(each, nn.Module | Optimizer) for each in args)
        with self._composing() if is_collective else contextlib.nullcontext():
            return super().prepare(*args, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Collective. The model stays the same object. With `evaluation_mode` it is frozen."""
        if model in self._models:
            return model
        with self._composing():
            is_placed = links_of(model) or getattr(model, "hf_device_map", None)
            is_placed = is_placed or any(parameter.is_meta for parameter in model.parameters())
            moves = self.device_placement if device_placement is None else device_placement
            if moves and not is_placed:
                model.to(self.device)
            if evaluation_mode:
                model.requires_grad_(False)
            self._models.append(model)
            self._composer.add(model)
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        """Collective. It is composed as soon as the models that it trains have been prepared."""
        for each in self._optimizers:
            if optimizer is each or optimizer is each.plain:
                return each
        with self._composing():
            if isinstance(optimizer, ComposedOptimizer | accelerate.optimizer.AcceleratedOptimizer):
                raise StrategyError(
                    "prepare calls compose itself, but this optimizer has been composed or "
                    "prepared already. Give it the plain model and optimizer."
                )
            number = len(self._optimizers)
            prepared = PreparedOptimizer(optimizer, number, self._meetings, self._begin_training)
            self._optimizers.append(prepared)
            self._composer.add(prepared)
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if isinstance(scheduler, PreparedScheduler):
            return scheduler
        built_on = getattr(scheduler, "optimizer", None)
        own = [each for each in self._optimizers if built_on is each or built_on is each.plain]
        steps = 1 if self.split_batches else self.num_processes
        prepared = PreparedScheduler(
            scheduler, own or self._optimizers, self.step_scheduler_with_optimizer, steps
        )
        self._schedulers.append(prepared)
        return prepared

    @contextlib.contextmanager
    def _composing(self) -> Iterator[None]:
        """Collective. What is prepared inside is composed as the outermost such block ends."""
        if self._is_preparing:
            yield
            return
        self._meetings.meet("prepares a model or an optimizer")
        self._is_preparing = True
        try:
            with together(self._cluster.everyone):
                yield
        finally:
            self._is_preparing = False
        self._composer.compose_complete()

    def _after_composing(self) -> None:
        """Collective."""
        dynamo = self.state.dynamo_plugin
        for number, model in enumerate(self._models):
            whole.serve_lone_calls(model, number, self._meetings)
            if dynamo.backend != "NO" and links_of(model) and model not in self._compiled:
                model.compile(**dynamo.to_kwargs())
                self._compiled.add(model)
        share_generators(self._cluster, self._grid)

    # Training

    @contextlib.contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """Collective. Around a micro-batch. The last of a window or of a loader is synchronised."""
        self._begin_training()
        self._do_sync()
        with contextlib.nullcontext() if self.sync_gradients else self.no_sync():
            yield

    def no_sync(self, model: nn.Module | None = None) -> contextlib.AbstractContextManager[None]:
        """Inside, backward is not the last of its update. That goes for all prepared models."""
        return self._accumulation.earlier_micro_batch()

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """Collective. Add the gradient of `loss / gradient_accumulation_steps`."""
        self._begin_training()
        if not self._composed:
            raise MetaoptError(
                "backward needs a prepared optimizer, through which the ranks average their "
                "gradients. Give the optimizer to prepare, as well as the model."
            )
        self._accumulation.backward(loss / self.gradient_accumulation_steps, self._composed, kwargs)
        self._composer.require_no_loose_gradient()

    def _begin_training(self) -> None:
        self._meetings.meet_once(TRAINING)
        self._composer.settle()
        self._accumulation.notice_clearing()

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """There is nothing to do, since `.grad` never has the loss scale in it."""

    def clip_grad_norm_(
        self, parameters: Parameters, max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        """Collective. Clip the mean gradient of all ranks, and return the norm that it had."""
        present = self._composer.present(parameters)
        return torch.nn.utils.clip_grad_norm_(present, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Parameters, clip_value: float) -> None:
        """Collective. Clamp each element of the mean gradient of all ranks."""
        torch.nn.utils.clip_grad_value_(self._composer.present(parameters), clip_value)

    def wait_for_everyone(self) -> None:
        """Collective. Replicas also agree on one model, since an export usually follows."""
        self._meetings.meet("waits for everyone")
        for optimizer in self._composed if self._grid.size("replica") > 1 else ():
            settings.synchronize(optimizer)

    def log(
        self, values: dict[str, Any], step: int | None = None, *args: Any, **kwargs: Any
    ) -> None:
        """After an update, the first optimizer's speed, memory and phases are logged too."""
        figures = driver_of(self._composed[0]).monitor.read_for_trainer() if self._composed else {}
        super().log({**figures, **values}, step, *args, **kwargs)

    def end_training(self) -> None:
        """Finish the trackers. The ranks stay in the job until they exit."""
        for tracker in self.trackers:
            tracker.finish()
