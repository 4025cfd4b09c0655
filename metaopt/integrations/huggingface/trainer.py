"""The Trainer's set-up and loop."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import has_length

from metaopt.cluster import init
from metaopt.comm.agreement import agree, together
from metaopt.errors import ClusterError, StrategyError
from metaopt.integrations import settings
from metaopt.integrations.grid import grid_for, require_same_readers
from metaopt.integrations.huggingface import versions
from metaopt.integrations.huggingface.arguments import (
    EVEN,
    has_loss_by_rows,
    merged_strategy,
    refuse_unsupported,
    require_loss_by_rows,
    require_offline,
    without_fixed_checkpointing,
)
from metaopt.integrations.huggingface.meta_device import copy_to_reference_adapter, is_on_meta
from metaopt.integrations.huggingface.optimizer import Endings, WindowOptimizer
from metaopt.integrations.huggingface.readers import follow_grid, without_gathering
from metaopt.integrations.huggingface.regrouping import may_regroup, regrouped
from metaopt.integrations.huggingface.saving import SavingTrainer
from metaopt.integrations.huggingface.weights import Name, StartingWeights, Weights
from metaopt.model.batch import Batch
from metaopt.model.families.transformers_loss import count_labels, items_in_loss
from metaopt.parameters.link import links_of
from metaopt.runtime.compose import compose
from metaopt.runtime.optimizer import ComposedOptimizer, driver_of
from metaopt.strategy import DistributedStrategy
from metaopt.topology import MODEL_AXES, Grid


class Trainer(SavingTrainer):
    """A `transformers.Trainer` whose updates go through `compose`.

        trainer = Trainer(model, args, train_dataset=dataset, strategy=strategy)
        trainer.train()

    Each update follows the mean loss over the tokens of its window, on all ranks.

    Args:
        strategy: By default, `DistributedStrategy.from_env()`.
        weights: As for `compose`: where a model on the meta device gets its values.
    """

    def __init__(
        self,
        *args: Any,
        strategy: DistributedStrategy | None = None,
        weights: Weights = None,
        **kwargs: Any,
    ):
        if not hasattr(self, "_strategy"):  # Under `with_metaopt`, a subclass has taken them.
            self._take(strategy, StartingWeights(weights))
            self._weights.require_claimed()
        super().__init__(*args, **kwargs)
        self.callback_handler.callbacks.insert(0, Endings())
        if getattr(self.args, "precompute_ref_log_probs", False) and self._awaits_values():
            raise StrategyError(
                "precompute_ref_log_probs runs the model as the trainer is built, which is before "
                "it has its weights. Turn that off, or load the model with from_pretrained."
            )

    def _take(self, strategy: DistributedStrategy | None, weights: StartingWeights) -> None:
        self._strategy, self._weights = settings.own_copy(strategy), weights
        self._composed_model: nn.Module | None = None
        self._regroups = False

    def count_items(self, inputs: Mapping[str, Any]) -> int:
        """How many items the loss of this micro-batch is a mean over. Override it for your own.

        They are the integer labels other than -100, without a causal model's first. Failing
        those, they are the rows.
        """
        if isinstance(inputs, list) and all(isinstance(row, Mapping) for row in inputs):
            return len(inputs)  # A trainer that generates from its rows does not collate them.
        count = count_labels(self.model, inputs) if isinstance(inputs, Mapping) else None
        return (find_batch_size(inputs) or 1) if count is None else count  # type: ignore[no-untyped-call]

    # Setting up

    def create_accelerator_and_postprocess(self) -> None:
        timeout: int | None = self.args.ddp_timeout
        if timeout == transformers.TrainingArguments.ddp_timeout:
            timeout = None  # The default must not undo the script's own `init(timeout=...)`.
        self._cluster = init("gloo" if self.args.device.type == "cpu" else None, timeout)
        with together(self._cluster.everyone):
            self.args = self._adjusted(self.args)
            refuse_unsupported(self.args, self._cluster.world_size)
            merged_strategy(self.args, self._strategy)
            self._refuse_layout()
            super().create_accelerator_and_postprocess()
            if self.is_deepspeed_enabled or self.is_fsdp_enabled:
                raise StrategyError(
                    "Accelerate's config turns on DeepSpeed or FSDP. Use strategy.sharding."
                )

        # Accelerate goes on sharing out data and gathering predictions. The rest is the stack's.
        accelerator, register = self.accelerator, self.accelerator.prepare_optimizer
        accelerator.prepare_model = self._prepare_model
        accelerator.prepare_optimizer = lambda optimizer, **_: register(self._compose(optimizer))
        accelerator.clip_grad_norm_ = lambda *_: None
        if self.get_tp_size() > 1:
            with together(self._cluster.everyone):
                follow_grid(accelerator, self.args, self._grid, self._cluster.rank)

    def _adjusted(self, args: Any) -> Any:
        """The arguments, or a copy with what the strategy decides."""
        if args.gradient_accumulation_steps == 1:
            args = copy.copy(args)
            args.gradient_accumulation_steps = settings.k_steps(self._strategy)
        return without_fixed_checkpointing(args, self._strategy)

    def _refuse_layout(self) -> None:
        """Raise if this class can't run under the strategy's axes."""
        if self.get_tp_size() > 1:
            require_offline(type(self), self.args)
        if self._grid.size("pipeline") > 1:
            require_loss_by_rows(type(self))

    @functools.cached_property
    def _grid(self) -> Grid:
        """Which ranks read one batch. The data is shared out before there is an optimizer."""
        return grid_for(self._strategy, self._cluster.hosts)

    def get_tp_size(self) -> int:
        """The stock class divides by it wherever it means the ranks that read one batch."""
        return self._grid.size(*MODEL_AXES)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """Takes the copies of a batch, which `follow_grid` never gathers, out of the loss.

        The stock class either divides the count by their number, or else includes them in the
        number of ranks by which `average_tokens_across_devices` multiplies the loss.
        """
        count = super()._get_num_items_in_batch(batch_samples, device)
        has_copies = versions.trainer_follows_tp_size() or self.args.average_tokens_across_devices
        return count * self.get_tp_size() if has_copies and torch.is_tensor(count) else count

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not is_on_meta(model):
            super()._move_model_to_device(model, device)
            return
        for tensor in (*model.parameters(), *model.buffers()):
            if not tensor.is_meta:
                tensor.data = tensor.data.to(device)

    def _awaits_values(self) -> bool:
        """Whether the model is of no use until `compose` has loaded or initialised it."""
        is_new = self.model is not self._composed_model
        return is_new and (self._weights.of_model is not None or is_on_meta(self.model))

    def _give_values(self) -> None:
        """Collective. For what needs the model before `train` has composed it."""
        if not self._awaits_values():
            return
        if any(parameter.requires_grad for parameter in self.model.parameters()):
            self.create_optimizer()
            self.optimizer = self.accelerator.prepare_optimizer(self.optimizer)
        else:
            self._compose_frozen(self.model, self._weights.of_model)
            self._composed_model = self.model

    def _compose(self, optimizer: torch.optim.Optimizer) -> WindowOptimizer:
        if not isinstance(optimizer, WindowOptimizer):  # A further train() keeps its optimizer.
            awaits_values = self._awaits_values()
            strategy = merged_strategy(self.args, self._strategy)
            weights = self._weights.of_model if awaits_values else None
            optimizer = WindowOptimizer(
                compose(self.model, optimizer, strategy, weights=weights)[1]
            )
            self._composed_model = self.model
            self._regroups = self._shares_out_plain_rows() and may_regroup(optimizer.plan)
            require_same_readers(optimizer.optimizer, self._grid)
            if awaits_values and hasattr(self, "ref_model"):
                copy_to_reference_adapter(self.model)
            if self.args.torch_compile:
                self.model.compile(**self.accelerator.state.dynamo_plugin.to_kwargs())
        k = self.args.gradient_accumulation_steps
        settings.require_window(optimizer.optimizer, "gradient_accumulation_steps", k)
        return optimizer

    def _shares_out_plain_rows(self) -> bool:
        """Whether each of several ranks has rows of its own, for a loss that is the stock one."""
        cls, ranks = type(self), self._cluster.world_size
        is_own = self.compute_loss_func or cls.count_items is not Trainer.count_items
        return len(self._grid.readers) == ranks > 1 and has_loss_by_rows(cls) and not is_own

    def _prepare_model(
        self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Collective. The trained model waits for its optimizer. Others are references."""
        if evaluation_mode and model is not self.model and not links_of(model):
            is_reference = model is getattr(self, "ref_model", None)
            name = (self._weights.for_reference if is_reference else self._weights.for_other)(model)
            self._move_model_to_device(model, self.args.device)
            self._compose_frozen(model, name)
        return model

    def _compose_frozen(self, model: nn.Module, weights: Name | None) -> None:
        compose(model, None, merged_strategy(self.args, self._strategy), weights=weights)

    @property
    def _composed(self) -> ComposedOptimizer | None:
        return self.optimizer.optimizer if isinstance(self.optimizer, WindowOptimizer) else None

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any) -> Any:
        length = len(dataloader) if has_length(dataloader) else None
        agree(self._cluster.everyone, {"the number of batches in an epoch": str(length)})
        return super().set_initial_training_values(args, dataloader, *more)

    # Training

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """Collective. This rank's micro-batches of the next window, and all ranks' items in it."""
        self.optimizer.flush()  # A callback may have cut the last window short.
        batches, cluster = list(itertools.islice(epoch_iterator, num_batches)), self._cluster
        counts = torch.zeros(cluster.world_size + 1, dtype=torch.int64, device="cpu")
        counts[cluster.rank], counts[-1] = len(batches), sum(map(self.count_items, batches))
        counts[-1] *= cluster.rank in self._grid.readers
        *lengths, items = cluster.everyone.all_reduce(counts).tolist()
        if min(lengths) != max(lengths):
            early = lengths.index(min(lengths))
            raise ClusterError(f"Rank {early} has run out of data before the others. {EVEN}")
        if self._scales_own_loss:
            return super().get_batch_samples(iter(batches), len(batches), device)
        return regrouped(batches, cluster.everyone) if self._regroups else batches, items

    @property
    def _scales_own_loss(self) -> bool:
        """Whether the class scales its losses so that their sum is the window's, as GRPO does."""
        return bool(getattr(self, "loss_is_scaled_for_ga", False))

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> torch.Tensor:
        """For its log, the loop adds the results up over the window and averages over ranks."""
        model.train()
        if self.accelerator.sync_gradients:  # So `.grad` is final in a short window too.
            driver_of(self.optimizer.optimizer).end_window_early()
        backward = self._backward_of_share if self._scales_own_loss else self._backward_of_mean
        share = backward(model, inputs, num_items_in_batch)
        if not self.accelerator.sync_gradients:  # The loop itself ends a window's last micro-batch.
            self.optimizer.optimizer.step()
        return share.detach().float().reshape(())

    def _backward_of_mean(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any
    ) -> torch.Tensor:
        items, inputs = self.count_items(inputs), self._prepare_inputs(inputs)
        with self._as_only_micro_batch(), self.compute_loss_context_manager():
            if driver_of(self.optimizer.optimizer).needs_train_batch:
                loss = driver_of(self.optimizer.optimizer).run_batch(self._batch_of(model, inputs))
            else:
                loss = self._mean_loss(model, inputs, items)
        if not driver_of(self.optimizer.optimizer).needs_train_batch:
            weight: float | None = items
            if self._has_stock_loss(inputs):  # It may be a mean over rows, or a sum.
                weight = items_in_loss(model, inputs, loss)
            self.optimizer.backward(loss, weight=1 if weight is None else weight)
        if not items:
            return torch.zeros((), device=loss.device)
        share = items * len(self._grid.readers) / (num_items_in_batch or items)
        return loss.detach().float() * share

    def _mean_loss(self, model: nn.Module, inputs: dict[str, Any], items: int) -> Any:
        count = torch.tensor(max(items, 1), device=self.args.device)
        return self.compute_loss(model, inputs, num_items_in_batch=count)

    def _has_stock_loss(self, inputs: dict[str, Any]) -> bool:
        """Whether the loss is the model's own, from `labels`, and the user has not counted it."""
        cls, stock = type(self), transformers.Trainer.compute_loss
        is_own = self.label_smoother or self.compute_loss_func or cls.compute_loss is not stock
        has_labels = torch.is_tensor(inputs.get("labels"))
        return not is_own and cls.count_items is Trainer.count_items and has_labels

    def _batch_of(self, model: nn.Module, inputs: dict[str, Any]) -> Batch:
        """For a strategy that divides the batch itself."""
        if self._has_stock_loss(inputs):
            return Batch.of(model, inputs, None, None)

        def loss(part: dict[str, Any]) -> tuple[torch.Tensor, int]:
            return self._mean_loss(model, dict(part), items := self.count_items(part)), items

        if self._grid.size("pipeline") == 1:
            return Batch.computed_by(loss, dict(inputs))
        return Batch.computed_by(without_gathering(self.accelerator, loss), dict(inputs))

    def _backward_of_share(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any
    ) -> torch.Tensor:
        inputs, driver = self._prepare_inputs(inputs), driver_of(self.optimizer.optimizer)
        steps = self.current_gradient_accumulation_steps

        def mean_loss(own: Any) -> tuple[torch.Tensor, int]:
            """The stack divides by the number of micro-batches, which the class has done too."""
            with self.compute_loss_context_manager():
                share: Any = self.compute_loss(model, own, num_items_in_batch=num_items_in_batch)
            return share * steps, 1

        if driver.needs_train_batch:
            return driver.run_batch(Batch.computed_by(mean_loss, inputs)) / steps
        loss, weight = mean_loss(inputs)
        driver.backward(loss, weight)
        return loss / steps

    @contextlib.contextmanager
    def _as_only_micro_batch(self) -> Iterator[None]:
        """Inside, `compute_loss` scales nothing by the number of ranks or of micro-batches.

        So given its own count of items, it returns its mean whether it uses the count or not.
        """
        args = self.args
        before = args.average_tokens_across_devices, self.current_gradient_accumulation_steps
        args.average_tokens_across_devices, self.current_gradient_accumulation_steps = False, 1
        try:
            yield
        finally:
            args.average_tokens_across_devices, self.current_gradient_accumulation_steps = before

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """The stock class would read `.grad` to find out, and then clip it by itself."""
        return False

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._composed:
            if self._composed.last_step.grad_norm is not None:
                logs["grad_norm"] = self._composed.last_step.grad_norm
            logs |= driver_of(self._composed).monitor.read_for_trainer()
        super().log(logs, start_time)

    # Evaluating

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._give_values()
        settings.synchronize(self._composed)
        return super().evaluation_loop(*args, **kwargs)

    def autocast_smart_context_manager(self, cache_enabled: bool | None = True) -> Any:
        is_composed = self.model is self._composed_model
        return contextlib.nullcontext() if is_composed else self.accelerator.autocast()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Collective. Save whole weights, which `from_pretrained` loads."""
        self._give_values()
        super().save_model(output_dir, _internal_call)
