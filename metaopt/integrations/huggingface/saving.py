"""How the Trainer saves, resumes and loads its best model, with no whole model on any rank."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from metaopt.checkpoint import load, save
from metaopt.cluster import Cluster
from metaopt.comm.agreement import together
from metaopt.errors import CheckpointError
from metaopt.export.save import export
from metaopt.integrations.huggingface import versions
from metaopt.runtime.replaced import replaced
from metaopt.runtime.state_dict import copy_of_state

_STATE_FOLDER = "metaopt"
_ADAPTER_FILE = "adapter_model.safetensors"
_STOCK_SHARD_BYTES = 50 * 10**9


class SavingTrainer(transformers.Trainer):
    """A checkpoint is the stock Trainer's, with one of ours in the place of `optimizer.pt`."""

    optimizer: Any
    lr_scheduler: Any
    model: Any
    _cluster: Cluster
    _reads_whole_weights = False

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Collective. Save whole weights, which `from_pretrained` loads."""
        folder = output_dir or str(self.args.output_dir)
        if type(self)._save is transformers.Trainer._save:
            export(self.model, folder, _STOCK_SHARD_BYTES, writes=self.args.should_save)
            with together(self._cluster.everyone):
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
        state = copy_of_state(self.model, mean=True, main_only=not self.args.save_on_each_node)
        with together(self._cluster.everyone):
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
        folder = Path(output_dir, _STATE_FOLDER)
        has_adapters = bool(getattr(self.model, "peft_config", None))  # Their base is left out.
        save(folder, self.model, self.optimizer.optimizer, extra, frozen=not has_adapters)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """This comes before `compose`, so the weights wait for `_load_optimizer_and_scheduler`."""
        if self._reads_whole_weights:
            super()._load_from_checkpoint(resume_from_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        has_adapters = self._load_adapters(checkpoint)
        if not self._has_our_state(checkpoint):  # It is the stock Trainer's, or has only a model.
            if not has_adapters:
                self._load_exported(checkpoint)
            versions.let_trainer_load_on_cpus()
            super()._load_optimizer_and_scheduler(checkpoint)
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

    def _load_best_model(self) -> None:
        checkpoint = str(self.state.best_model_checkpoint)
        if self._load_adapters(checkpoint):
            return
        if self._has_our_state(checkpoint):
            folder = Path(checkpoint, _STATE_FOLDER)
            load(folder, self.model, self.optimizer.optimizer, weights_only=True)
        else:
            self._load_exported(checkpoint)

    def _has_our_state(self, checkpoint: str) -> bool:
        """Collective. If only some ranks see it, `load` says so."""
        return any(self._cluster.everyone.largest([Path(checkpoint, _STATE_FOLDER).exists()]))

    def _load_exported(self, checkpoint: str) -> None:
        """Collective. A subclass may have a format of its own."""
        with together(self._cluster.everyone), replaced(self, _reads_whole_weights=True):
            self._load_from_checkpoint(checkpoint)

    def _load_adapters(self, checkpoint: str) -> bool:
        """Collective. PEFT's own `load_adapter` would cast and freeze the composed weights."""
        files = {
            name: file
            for name in getattr(self.model, "peft_config", ())
            if (file := Path(checkpoint, "" if name == "default" else name, _ADAPTER_FILE)).exists()
        }
        with together(self._cluster.everyone, {f"the adapters in {checkpoint}": str([*files])}):
            for name, file in files.items():
                from peft import set_peft_model_state_dict

                set_peft_model_state_dict(self.model, safetensors.torch.load_file(file), name)
        return bool(files)
