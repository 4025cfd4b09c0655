"""The Lightning strategy's set-up, and its part in the loops."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.model_helpers import is_overridden

from metaopt.cluster import init
from metaopt.cluster.join import DEFAULT_TIMEOUT
from metaopt.comm.agreement import agree, together
from metaopt.errors import ClusterError, StrategyError
from metaopt.integrations import losses, settings
from metaopt.integrations.grid import grid_for, require_same_readers, share_generators
from metaopt.integrations.lightning.readers import ReadingStrategy
from metaopt.integrations.lightning.root import AutomaticRoot, ManualRoot, root_of
from metaopt.integrations.lightning.saving import SavingStrategy
from metaopt.model.batch import checked_loss
from metaopt.parameters.placement import is_sharded
from metaopt.runtime.compose import compose
from metaopt.runtime.optimizer import ComposedOptimizer, driver_of
from metaopt.strategy import DistributedStrategy


class MetaoptStrategy(SavingStrategy, ReadingStrategy):
    """Starts ranks and shares out data as `"ddp"` does, and trains through `compose`.

        trainer = Trainer(strategy=MetaoptStrategy(strategy), devices=2)

    A `training_step` whose loss is a mean over `n` items returns `{"loss": loss, "weight": n}`.

    Args:
        strategy: By default, `DistributedStrategy.from_env()`.
        timeout: Seconds that a rank waits for the others. By default, as for `metaopt.init`.
    """

    strategy_name = "metaopt"

    def __init__(
        self, strategy: DistributedStrategy | None = None, *, timeout: float | None = None
    ) -> None:
        super().__init__(timeout=timedelta(seconds=timeout or DEFAULT_TIMEOUT))
        self._strategy, self._seconds = settings.own_copy(strategy), timeout
        if self._strategy.pipeline:
            raise StrategyError(
                "A pipeline interleaves the forward and backward passes of a batch's parts, but "
                "training_step runs the whole batch. Use strategy.sharding or tensor_parallel, or "
                "a loop of optimizer.train_batch."
            )
        self._weight: float | torch.Tensor = 1.0

    # Setting up

    def setup_environment(self) -> None:
        self.setup_distributed()
        self._cluster = init(timeout=self._seconds)
        assert self.accelerator is not None
        self.accelerator.setup_device(self.root_device)  # Lightning's choice of GPU, not init's.
        if self._cluster.world_size != self.world_size:
            raise ClusterError(
                f"The job has {self._cluster.world_size} ranks, but the Trainer's devices and "
                f"num_nodes make {self.world_size}."
            )
        self._follow_grid(grid_for(self._strategy, self._cluster.hosts))
        if self._module.trainer.state.fn == "fit":
            with together(self._cluster.everyone):
                self._refuse_unsupported()
                self._merged = self._take_over_settings(self._module.trainer)

    def _refuse_unsupported(self) -> None:
        if not self._module.automatic_optimization:
            if (k := settings.k_steps(self._strategy)) > 1:
                raise StrategyError(
                    f"The strategy accumulates {k} micro-batches, but under manual optimization "
                    "training_step decides when to update. Turn gradient_accumulation off, and "
                    "call manual_backward several times before step()."
                )
        elif is_overridden("backward", self._module):
            raise StrategyError(
                "MetaoptStrategy can't call your own backward(), since the stack weights the "
                "micro-batch and runs the backward pass. Use manual optimization."
            )

    def _take_over_settings(self, trainer: pl.Trainer) -> DistributedStrategy:
        strategy = copy.deepcopy(self._strategy)
        plugin: Any = self.precision_plugin
        if (k := trainer.accumulate_grad_batches) > 1:
            setting = f"accumulate_grad_batches={k}"
            settings.adopt(strategy, setting, "gradient_accumulation", k_steps=k)
        trainer.accumulate_grad_batches = settings.k_steps(strategy)
        clips_itself = is_overridden("configure_gradient_clipping", self._module)
        if (limit := trainer.gradient_clip_val) and limit > 0 and not clips_itself:
            by_value = trainer.gradient_clip_algorithm == "value"
            options = {"max_value": limit} if by_value else {"max_norm": limit, "max_value": None}
            settings.adopt(strategy, f"gradient_clip_val={limit}", "gradient_clip", **options)
            plugin.clip_gradients = _already_clipped
        if isinstance(plugin, MixedPrecision):
            dtype = "bfloat16" if plugin.precision == "bf16-mixed" else "float16"
            settings.adopt(strategy, f"precision={plugin.precision!r}", "amp", dtype=dtype)
            plugin.scaler = None
        return strategy

    def setup(self, trainer: pl.Trainer) -> None:
        connector = vars(trainer._checkpoint_connector)
        connector["_get_lightning_module_state_dict"] = self._state_dict_for_file
        self._follow_in_metrics(self._module)
        share_generators(self._cluster, self._grid)
        root = root_of(self._module)
        if root is None or trainer.state.fn == "fit":
            super().setup(trainer)
            for optimizer, wrapper in zip(self._composed, self._lightning_optimizers, strict=False):
                # `self.optimizers()` would otherwise run this method on its own state, not ours.
                vars(wrapper)["averaged_weights"] = optimizer.averaged_weights
            return
        self.model = root
        # Weights that are gathered in inference mode could never be trained again.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False

    def configure_ddp(self) -> None:
        module, strategy = self._module, self._merged
        kind = AutomaticRoot if module.automatic_optimization else ManualRoot
        root = root_of(module)
        self.model = root = root if isinstance(root, kind) else kind(module)
        if isinstance(root, ManualRoot):
            dtype = settings.half_dtype(strategy, self.root_device)
            root.autocast_dtype = dtype if strategy.amp else None

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        with together(self._cluster.everyone):
            super().setup_optimizers(trainer)
        assert self.model is not None
        composed = [compose(self.model, plain, self._merged)[1] for plain in self.optimizers]
        self.optimizers = [*composed]
        require_same_readers(composed[0], self._grid)
        for config in self.lr_scheduler_configs if self._module.automatic_optimization else ():
            if config.interval == "step" and not config.reduce_on_plateau:
                config.scheduler = _UnlessSkipped(config.scheduler, composed[0])  # type: ignore[assignment]

    def teardown(self) -> None:
        if root_of(self._module) is None:
            super().teardown()
            return
        # The stack holds views of the weights, so they stay on their device.
        parts: tuple[Any, ...] = (
            self.cluster_environment,
            self.precision_plugin,
            self.accelerator,
            self.checkpoint_io,
        )
        for part in parts:
            part.teardown()

    # Training

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        trainer, optimizers = self._module.trainer, self._composed
        settings.require_window(
            optimizers[0], "accumulate_grad_batches", trainer.accumulate_grad_batches
        )
        rates = [float(group["lr"]) for each in optimizers for group in each.param_groups]
        facts = {
            "the number of batches in an epoch": str(trainer.num_training_batches),
            "whether their data ends with this batch": str(trainer.is_last_batch),
            # ReduceLROnPlateau on a metric that was logged without sync_dist would part them.
            "the learning rates": str(rates),
        }
        agree(self._cluster.everyone, facts)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().training_step(*args, **kwargs)
        self._weight = output.get("weight", 1.0) if isinstance(output, Mapping) else 1.0
        return output

    def backward(
        self, closure_loss: torch.Tensor, optimizer: Any, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        module, trainer = self._module, self._module.trainer
        self.precision_plugin.pre_backward(closure_loss, module)
        if not module.automatic_optimization:
            self._manual_backward(closure_loss, args, kwargs)
            return self.precision_plugin.post_backward(closure_loss, module)
        driver, accumulates = driver_of(optimizer), trainer.fit_loop._should_accumulate()
        if not accumulates:
            driver.end_window_early()  # If the epoch has cut it short, hooks can read `.grad` too.
        # Lightning has divided the loss by a full window, and the stack divides by what it holds.
        driver.backward(*checked_loss(closure_loss * trainer.accumulate_grad_batches, self._weight))
        loss = self.precision_plugin.post_backward(closure_loss, module)
        if accumulates:  # Then no `optimizer_step` follows.
            optimizer.step()
        return loss

    def _manual_backward(self, loss: torch.Tensor, args: Any, kwargs: Any) -> None:
        with torch.autocast(self.root_device.type, enabled=False):
            if losses.takes_losses(self._composed[0]):
                driver_of(losses.optimizer_for(loss, self._composed, *args, *kwargs)).backward(
                    loss, 1.0
                )
            else:
                self._module.backward(loss, *args, **kwargs)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Under automatic optimization the stack knows by itself which micro-batch is the last."""
        root: Any = self.model
        with contextlib.nullcontext() if self._module.automatic_optimization else root.no_sync():
            yield

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        """A manual step comes under autocast, which the closure needs and the update does not."""
        device_type = self.root_device.type
        as_it_came = torch.autocast(device_type, enabled=torch.is_autocast_enabled(device_type))
        with torch.autocast(device_type, enabled=False):
            loss = super().optimizer_step(optimizer, as_it_came(closure), *args, **kwargs)
            optimizer.flush()
        if optimizer is self._composed[0]:
            self._log_figures(optimizer)
        return loss

    def _log_figures(self, optimizer: ComposedOptimizer) -> None:
        """Straight to the loggers, so that they are no metrics of the module's."""
        trainer = self._module.trainer
        if trainer.loggers and trainer._logger_connector.should_update_logs:
            figures = driver_of(optimizer).monitor.read_for_trainer()
            for logger in trainer.loggers if figures else ():
                logger.log_metrics(figures, trainer.fit_loop.epoch_loop._batches_that_stepped)

    def on_train_end(self) -> None:
        self._synchronize()

    def _synchronize(self) -> None:
        for optimizer in self._composed:
            settings.synchronize(optimizer)

    # Evaluating

    def on_validation_start(self) -> None:
        trainer = self._module.trainer
        sanity = trainer.sanity_checking
        self._start_pass(trainer.num_sanity_val_batches if sanity else trainer.num_val_batches)

    def on_test_start(self) -> None:
        self._start_pass(self._module.trainer.num_test_batches)

    def on_predict_start(self) -> None:
        self._start_pass(self._module.trainer.num_predict_batches)

    def _start_pass(self, batches: object) -> None:
        if any(map(is_sharded, self._module.parameters())):
            field = "the number of batches, for each of which stage 3 gathers weights"
            agree(self._cluster.everyone, {field: str(batches)})
        self._synchronize()


class _UnlessSkipped:
    """A scheduler that waits out a skipped update. Other attributes are the scheduler's own."""

    def __init__(self, scheduler: Any, optimizer: ComposedOptimizer) -> None:
        self.scheduler, self._composed = scheduler, optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.scheduler, name)

    def step(self, *args: Any, **kwargs: Any) -> None:
        if not settings.holds_schedule(self._composed):
            self.scheduler.step(*args, **kwargs)


def _already_clipped(*_: Any, **__: Any) -> None:
    """The stack clips, once the window's gradient has been reduced."""
