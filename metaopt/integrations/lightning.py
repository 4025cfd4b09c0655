"""A Lightning strategy with a composed optimizer in the place of DDP."""

from __future__ import annotations

import contextlib
import copy
import secrets
import shutil
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import nn

try:
    import lightning.pytorch as pl
    from lightning.pytorch.plugins import MixedPrecision
    from lightning.pytorch.strategies import DDPStrategy
    from lightning.pytorch.utilities.model_helpers import is_overridden
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{__name__} needs {error.name}. Install metaopt with its extra [lightning].",
        name=error.name,
    ) from error

from metaopt.checkpoint import load, save
from metaopt.cluster import init
from metaopt.cluster.join import DEFAULT_TIMEOUT
from metaopt.comm.agreement import agree, together
from metaopt.errors import CheckpointError, ClusterError, StrategyError
from metaopt.integrations import settings
from metaopt.parameters.placement import is_sharded
from metaopt.runtime.compose import compose
from metaopt.runtime.optimizer import ComposedOptimizer, driver_of
from metaopt.runtime.state_dict import full_state_dict
from metaopt.strategy import DistributedStrategy

__all__ = ["MetaoptStrategy"]

FORMAT_VERSION = 1
"""Of what a checkpoint's file holds in the place of the optimizer's state."""

_ROOT = "_metaopt_root"
_MEMBER_TABLES = (
    "_modules",
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_load_state_dict_pre_hooks",
)
_REFUSED_HOOKS = {
    "backward": "The stack scales the loss and runs the backward pass.",
    "configure_gradient_clipping": "Use gradient_clip_val or strategy.gradient_clip.",
}


class MetaoptStrategy(DDPStrategy):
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
        for name in ("pipeline", "context_parallel", "tensor_parallel"):
            if getattr(self._strategy, name):
                raise StrategyError(
                    f"Lightning gives each rank its own batch, but under {name} several ranks must "
                    "read the same. Use strategy.sharding, or a loop of optimizer.train_batch."
                )
        self._weight: float | torch.Tensor = 1.0
        self._is_for_file = False

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _composed(self) -> ComposedOptimizer | None:
        """That of the latest `fit`, if it was this module's."""
        root = vars(self._module).get(_ROOT)
        ours = (o for o in self.optimizers if isinstance(o, ComposedOptimizer))
        return next((o for o in ours if driver_of(o).job.table.model is root), None)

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
        if self._module.trainer.state.fn == "fit":
            with together(self._cluster.everyone):
                self._refuse_unsupported()
                self._merged = self._take_over_settings(self._module.trainer)

    def _refuse_unsupported(self) -> None:
        if not self._module.automatic_optimization:
            raise StrategyError(
                "MetaoptStrategy needs automatic optimization, with one optimizer. For a loop of "
                "your own, or several optimizers, use metaopt.compose."
            )
        for hook, remedy in _REFUSED_HOOKS.items():
            if is_overridden(hook, self._module):
                raise StrategyError(f"MetaoptStrategy can't call your own {hook}(). {remedy}")

    def _take_over_settings(self, trainer: pl.Trainer) -> DistributedStrategy:
        strategy = copy.deepcopy(self._strategy)
        plugin: Any = self.precision_plugin
        if (k := trainer.accumulate_grad_batches) > 1:
            setting = f"accumulate_grad_batches={k}"
            settings.adopt(strategy, setting, "gradient_accumulation", k_steps=k)
        trainer.accumulate_grad_batches = settings.k_steps(strategy)
        if (limit := trainer.gradient_clip_val) and limit > 0:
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
        root = vars(self._module).get(_ROOT)
        if root is None or trainer.state.fn == "fit":
            super().setup(trainer)
            if optimizer := self._composed:
                # `self.optimizers()` would otherwise run this method on its own state, not ours.
                vars(self._lightning_optimizers[0])["averaged_weights"] = optimizer.averaged_weights
            return
        self.model = root
        # Weights that are gathered in inference mode could never be trained again.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False

    def configure_ddp(self) -> None:
        self.model = vars(self._module).setdefault(_ROOT, _Root(self._module))

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        with together(self._cluster.everyone):
            super().setup_optimizers(trainer)
        _, optimizer = compose(vars(self._module)[_ROOT], self.optimizers[0], self._merged)
        self.optimizers = [optimizer]
        for config in self.lr_scheduler_configs:
            if config.interval == "step" and not config.reduce_on_plateau:
                config.scheduler = _UnlessSkipped(config.scheduler, optimizer)  # type: ignore[assignment]

    def teardown(self) -> None:
        if _ROOT not in vars(self._module):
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
        trainer, optimizer = self._module.trainer, self._composed
        assert optimizer is not None
        settings.require_window(
            optimizer, "accumulate_grad_batches", trainer.accumulate_grad_batches
        )
        facts = {
            "the number of batches in an epoch": str(trainer.num_training_batches),
            "whether their data ends with this batch": str(trainer.is_last_batch),
            # ReduceLROnPlateau on a metric that was logged without sync_dist would part them.
            "the learning rates": str([float(group["lr"]) for group in optimizer.param_groups]),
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
        # Lightning has divided the loss by a full window, and the stack divides by what it holds.
        optimizer.backward(closure_loss * trainer.accumulate_grad_batches, self._weight)
        loss = self.precision_plugin.post_backward(closure_loss, module)
        if trainer.fit_loop._should_accumulate():  # Then no `optimizer_step` follows.
            optimizer.step()
        return loss

    def optimizer_step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        loss = super().optimizer_step(optimizer, *args, **kwargs)
        optimizer.flush()
        return loss

    def on_train_end(self) -> None:
        settings.synchronize(self._composed)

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
        settings.synchronize(self._composed)

    # Saving. The file has whole weights, and names a checkpoint of ours in a folder beside it.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = super().lightning_module_state_dict()
        if root := vars(self._module).get(_ROOT):
            whole = full_state_dict(root, main_only=self._is_for_file)
            state.update({name: value for name, value in whole.items() if name in state})
        return state

    def _state_dict_for_file(self) -> dict[str, Any]:
        """Only rank 0 writes the file, so the other ranks keep their shards."""
        self._is_for_file = True
        try:
            return self.lightning_module_state_dict()
        finally:
            self._is_for_file = False

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return {"metaopt": self.broadcast(secrets.token_hex(8)), "version": FORMAT_VERSION}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        name = None
        if checkpoint.get("optimizer_states") and (optimizer := self._composed):
            if "://" in str(filepath):
                raise CheckpointError(f"{filepath} is no path in a folder that all ranks share.")
            name = checkpoint["optimizer_states"][0]["metaopt"]
            model = driver_of(optimizer).job.table.model
            save(self.broadcast(_beside(filepath) / name), model, optimizer)
        with together(self._cluster.everyone):
            super().save_checkpoint(checkpoint, filepath, storage_options)
        # Only now, so that a kill at any moment leaves a file together with the state it names.
        if self.is_global_zero:
            _remove_states(filepath, keep=name)

    def remove_checkpoint(self, filepath: Any) -> None:
        super().remove_checkpoint(filepath)
        if self.is_global_zero:
            _remove_states(filepath)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        optimizer, state = self._composed, checkpoint["optimizer_states"][0]
        assert optimizer is not None
        if "metaopt" not in state:  # Another Lightning strategy saved it.
            optimizer.load_state_dict(state)
            return
        path = Path(str(self._module.trainer.ckpt_path))
        folder = _beside(path.resolve()) / state["metaopt"]  # last.ckpt may be a link.
        with together(self._cluster.everyone):
            if state["version"] > FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} has version {state['version']}, but this metaopt reads up to "
                    f"{FORMAT_VERSION}. Upgrade metaopt."
                )
            if not folder.is_dir():
                raise CheckpointError(
                    f"The optimizer's state of {path} belongs in {folder}, which is missing. Copy "
                    "or rename a checkpoint together with the folder beside it."
                )
        load(folder, driver_of(optimizer).job.table.model, optimizer)


class _Root(nn.Module):
    """What is composed: the module's own members under their own names, and a step as `forward`.

    So precision and stage 3's gathering surround the whole step, which may call any of them.
    """

    def __init__(self, module: pl.LightningModule) -> None:
        super().__init__()
        vars(self).update({name: vars(module)[name] for name in _MEMBER_TABLES}, module=module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["module"].forward(*args, **kwargs)  # Lightning puts the step there.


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


def _beside(filepath: Any) -> Path:
    return Path(f"{filepath}.metaopt")


def _remove_states(filepath: Any, keep: str | None = None) -> None:
    """Delete only the folders that `optimizer_state` named, and their parent if it is empty."""
    for old in _beside(filepath).glob("[0-9a-f]" * 16):
        if old.name != keep:
            shutil.rmtree(old, ignore_errors=True)
    with contextlib.suppress(OSError):
        _beside(filepath).rmdir()
