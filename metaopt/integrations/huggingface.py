"""Hugging Face's `Trainer`, with a composed optimizer in the place of Accelerate's DDP."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

try:
    import transformers
    from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
    from transformers.trainer_pt_utils import find_batch_size
    from transformers.trainer_utils import has_length
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{__name__} needs {error.name}. Install metaopt with its extra [huggingface].",
        name=error.name,
    ) from error

from metaopt.checkpoint import load, save
from metaopt.cluster import init
from metaopt.comm.agreement import agree, together
from metaopt.errors import CheckpointError, ClusterError, StrategyError
from metaopt.export.save import export
from metaopt.integrations import settings
from metaopt.runtime.batch import count_labels
from metaopt.runtime.compose import compose
from metaopt.runtime.optimizer import ComposedOptimizer
from metaopt.runtime.state_dict import full_state_dict
from metaopt.strategy import DistributedStrategy

__all__ = ["Trainer"]

_STATE_FOLDER = "metaopt"
_STOCK_SHARD_BYTES = 50 * 10**9
_EVEN = "Every rank needs as many batches as the others. Pad or cut the data."
_REFUSED = {
    "deepspeed": "Use strategy.sharding. For its engine, set strategy.engine = 'deepspeed'.",
    "fsdp": "Use strategy.sharding.",
    "parallelism_config": "Every rank must run the whole model.",
    "auto_find_batch_size": "One rank would start again without the others.",
    "enable_jit_checkpoint": "Use metaopt.init(handle_signals=True).",
    "fp16_full_eval": "It casts the weights that are being trained. Use strategy.amp.",
    "bf16_full_eval": "It casts the weights that are being trained. Use strategy.amp.",
}


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose updates go through `compose`.

        trainer = Trainer(model, args, train_dataset=dataset, strategy=strategy)
        trainer.train()

    Each update follows the mean loss over the tokens of its window, on all ranks. Without a
    `strategy`, it takes `DistributedStrategy.from_env()`.
    """

    optimizer: Any
    lr_scheduler: Any
    model: Any

    def __init__(self, *args: Any, strategy: DistributedStrategy | None = None, **kwargs: Any):
        self._strategy = settings.own_copy(strategy)
        super().__init__(*args, **kwargs)
        self.callback_handler.callbacks.insert(0, _Endings())

    def count_items(self, inputs: Mapping[str, Any]) -> int:
        """How many items the loss of this micro-batch is a mean over. Override it for your own.

        They are the integer labels other than -100, without a causal model's first. Failing
        those, they are the rows.
        """
        count = count_labels(self.model, inputs)
        return (find_batch_size(inputs) or 1) if count is None else count  # type: ignore[no-untyped-call]

    # Setting up

    def create_accelerator_and_postprocess(self) -> None:
        timeout: int | None = self.args.ddp_timeout
        if timeout == transformers.TrainingArguments.ddp_timeout:
            timeout = None  # The default must not undo the script's own `init(timeout=...)`.
        self._cluster = init("gloo" if self.args.device.type == "cpu" else None, timeout)
        if self.args.gradient_accumulation_steps == 1:
            self.args = copy.copy(self.args)
            self.args.gradient_accumulation_steps = settings.k_steps(self._strategy)
        with together(self._cluster._everyone):
            self._refuse_unsupported()
            self._merged_strategy()
            super().create_accelerator_and_postprocess()
            if self.is_deepspeed_enabled or self.is_fsdp_enabled:
                raise StrategyError(
                    "Accelerate's config turns on DeepSpeed or FSDP. Use strategy.sharding."
                )

        # Accelerate goes on sharing out data and gathering predictions. The rest is the stack's.
        accelerator, register = self.accelerator, self.accelerator.prepare_optimizer
        accelerator.prepare_model = lambda model, **_: model
        accelerator.prepare_optimizer = lambda optimizer, **_: register(self._compose(optimizer))
        accelerator.clip_grad_norm_ = lambda *_: None

    def _refuse_unsupported(self) -> None:
        args: Any = self.args
        for name, remedy in _REFUSED.items():
            if getattr(args, name, None):
                raise StrategyError(f"metaopt's Trainer does not take {name}. {remedy}")
        if any(kind in args.optim for kind in ("layerwise", "lomo", "schedule_free")):
            raise StrategyError(
                f"{args.optim} changes weights outside its step(), which a stack can't follow."
            )
        if not args.accelerator_config.even_batches:
            raise StrategyError(f"metaopt's Trainer does not take even_batches=False. {_EVEN}")
        if args.n_gpu > 1:
            raise ClusterError(
                f"This one process sees {args.n_gpu} GPUs. Start a rank for each with torchrun."
            )
        if args.world_size != self._cluster.world_size:
            raise ClusterError(
                f"The job has {self._cluster.world_size} ranks, but TrainingArguments found "
                f"{args.world_size}. Start it with torchrun, and on CPUs set use_cpu=True."
            )

    def _merged_strategy(self) -> DistributedStrategy:
        args, strategy = self.args, copy.deepcopy(self._strategy)
        if (k := args.gradient_accumulation_steps) > 1:
            setting = f"gradient_accumulation_steps={k}"
            settings.adopt(strategy, setting, "gradient_accumulation", k_steps=k)
        norm, default = args.max_grad_norm, transformers.TrainingArguments.max_grad_norm
        if norm and norm > 0 and not (strategy.gradient_clip and norm == default):
            setting = f"max_grad_norm={norm}"
            settings.adopt(strategy, setting, "gradient_clip", max_norm=norm, max_value=None)
        if (precision := args.mixed_precision) != "no":
            if (dtype := {"bf16": "bfloat16", "fp16": "float16"}.get(precision)) is None:
                raise StrategyError(f"metaopt's Trainer has no {precision}. Use bf16 or fp16.")
            settings.adopt(strategy, f"{precision}=True", "amp", dtype=dtype)
        return strategy

    def _compose(self, optimizer: torch.optim.Optimizer) -> _WindowOptimizer:
        if not isinstance(optimizer, _WindowOptimizer):  # A further train() keeps its optimizer.
            name = type(self.model).__name__
            optimizer = _WindowOptimizer(compose(self.model, optimizer, self._merged_strategy())[1])
            if type(self.model).__name__ != name:
                # Stage 3 has swapped in a subclass, and label smoothing shifts by the class's name.
                type(self.model).__name__ = name
            if self.args.torch_compile:
                self.model.compile(**self.accelerator.state.dynamo_plugin.to_kwargs())
        k = self.args.gradient_accumulation_steps
        settings.require_window(optimizer.optimizer, "gradient_accumulation_steps", k)
        return optimizer

    @property
    def _composed(self) -> ComposedOptimizer | None:
        return self.optimizer.optimizer if isinstance(self.optimizer, _WindowOptimizer) else None

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any) -> Any:
        length = len(dataloader) if has_length(dataloader) else None
        agree(self._cluster._everyone, {"the number of batches in an epoch": str(length)})
        return super().set_initial_training_values(args, dataloader, *more)

    # Training

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], int]:
        """Collective. This rank's micro-batches of the next window, and all ranks' items in it."""
        self.optimizer.flush()  # A callback may have cut the last window short.
        batches, cluster = list(itertools.islice(epoch_iterator, num_batches)), self._cluster
        counts = torch.zeros(cluster.world_size + 1, dtype=torch.int64, device="cpu")
        counts[cluster.rank], counts[-1] = len(batches), sum(map(self.count_items, batches))
        *lengths, items = cluster._everyone.all_reduce(counts).tolist()
        if min(lengths) != max(lengths):
            early = lengths.index(min(lengths))
            raise ClusterError(f"Rank {early} has run out of data before the others. {_EVEN}")
        return batches, items

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> torch.Tensor:
        model.train()
        items, inputs = self.count_items(inputs), self._prepare_inputs(inputs)
        count = torch.tensor(max(items, 1), device=self.args.device)
        # Given its own count, the loss is this micro-batch's mean whether it uses the count or not.
        with _local_token_count(self.args), self.compute_loss_context_manager():
            loss: Any = self.compute_loss(model, inputs, num_items_in_batch=count)
        self.optimizer.backward(loss, weight=items)
        if not self.accelerator.sync_gradients:  # The loop itself ends a window's last micro-batch.
            self.optimizer.optimizer.step()
        if not items:
            return torch.zeros((), device=loss.device)
        # For its log, the loop adds these up over the window and takes their mean over ranks.
        share = items * self._cluster.world_size / (num_items_in_batch or items)
        return loss.detach().float().reshape(()) * share  # type: ignore[no-any-return]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._composed and self._composed.last_step.grad_norm is not None:
            logs["grad_norm"] = self._composed.last_step.grad_norm
        super().log(logs, start_time)

    # Evaluating

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        settings.synchronize(self._composed)
        return super().evaluation_loop(*args, **kwargs)

    def autocast_smart_context_manager(self, cache_enabled: bool | None = True) -> Any:
        return contextlib.nullcontext() if self._composed else self.accelerator.autocast()

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Collective. Save whole weights, which `from_pretrained` loads."""
        folder = output_dir or str(self.args.output_dir)
        if type(self)._save is transformers.Trainer._save:
            export(self.model, folder, _STOCK_SHARD_BYTES, writes=self.args.should_save)
            with together(self._cluster._everyone):
                if self.args.should_save:
                    self._save_beside_weights(folder)
        else:
            self._save_as_subclass_does(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_beside_weights(self, folder: str) -> None:
        processor = self.processing_class
        if processor is None:
            processor = getattr(self.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(folder)
        torch.save(self.args, Path(folder, transformers.trainer.TRAINING_ARGS_NAME))

    def _save_as_subclass_does(self, folder: str) -> None:
        """Its own `_save` takes the whole state dict."""
        state = full_state_dict(self.model, main_only=not self.args.save_on_each_node)
        with together(self._cluster._everyone):
            if not self.args.should_save:
                return
            dtype = next(value.dtype for value in state.values() if value.is_floating_point())
            self._save(folder, state_dict=state)
            if isinstance(self.model, transformers.PreTrainedModel) and self.model.dtype != dtype:
                # These are masters, which the saved config would have loaded in half precision.
                self.model.config.dtype = dtype
                self.model.config.save_pretrained(folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {
            "scheduler": self.lr_scheduler.state_dict(),
            "window_rows": self.get_total_train_batch_size(self.args),
        }
        save(Path(output_dir, _STATE_FOLDER), self.model, self.optimizer.optimizer, extra)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, _STATE_FOLDER).exists():
            super()._load_optimizer_and_scheduler(checkpoint)  # It is the stock Trainer's.
            return
        extra = load(Path(checkpoint, _STATE_FOLDER), self.model, self.optimizer.optimizer)
        self.lr_scheduler.load_state_dict(extra["scheduler"])
        saved, rows = extra["window_rows"], self.get_total_train_batch_size(self.args)
        if saved != rows and not self.args.ignore_data_skip:
            raise CheckpointError(
                f"{checkpoint} was saved with {saved} rows in a window, but this run has {rows}, "
                "so the Trainer would lose its place in the data. Keep the product of ranks, batch "
                "size and gradient_accumulation_steps, or set ignore_data_skip=True."
            )


class _WindowOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """The loop steps it once for each window. Other attributes are the composed optimizer's."""

    _is_accelerate_prepared = True  # So that Accelerate does not wrap it again.

    def __init__(self, optimizer: ComposedOptimizer) -> None:
        super().__init__(optimizer, device_placement=False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def step(self, closure: None = None) -> None:
        self.optimizer.step()
        self.optimizer.flush()

    @property
    def step_was_skipped(self) -> bool:
        return settings.holds_schedule(self.optimizer)


class _Endings(transformers.TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if kwargs["optimizer"].should_stop:
            control.should_save = control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["optimizer"].synchronize()


@contextlib.contextmanager
def _local_token_count(args: Any) -> Iterator[None]:
    """Otherwise `compute_loss` multiplies by the number of ranks, to undo DDP's mean."""
    before, args.average_tokens_across_devices = args.average_tokens_across_devices, False
    try:
        yield
    finally:
        args.average_tokens_across_devices = before
