"""sentence-transformers' trainers, which save and evaluate the model on one rank."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.errors import StrategyError
from metaopt.integrations.huggingface.imported import wrapping_imported
from metaopt.integrations.huggingface.mixin import Mixin
from metaopt.model.chain import unwrap_forwards, wrappers_of
from metaopt.model.names import plain_name
from metaopt.parameters.link import precise_weights
from metaopt.parameters.placement import is_partial


class Sentences(Mixin):
    known_by = ("collect_features", "override_model_in_loss")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        losses = self.loss.values() if isinstance(self.loss, dict) else [self.loss]
        gathers = (
            getattr(m, "gather_across_devices", 0) for each in losses for m in each.modules()
        )
        if self.get_tp_size() > 1 and any(gathers):
            raise StrategyError(
                "gather_across_devices takes every rank's rows for negatives, but under this "
                "strategy several ranks read each batch. Turn it off, or use sharding."
            )

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """The library saves the model itself, and runs it for the model card."""
        needs_copy = state_dict and (self._is_partial or precise_weights(self.model))
        with _as_plain(self.model, state_dict) if needs_copy else contextlib.nullcontext():
            super()._save(output_dir, state_dict)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Ranks that hold one model between them all run the evaluator, as under FSDP."""

        def on_all_ranks(shared_out: Any) -> Any:
            return lambda model, enabled: shared_out(model, enabled and not self._is_partial)

        with wrapping_imported(type(self), distributed_evaluation=on_all_ranks):
            return super().evaluation_loop(*args, **kwargs)

    @property
    def _is_partial(self) -> bool:
        return self.get_tp_size() > 1 or any(map(is_partial, self.model.parameters()))


@contextlib.contextmanager
def _as_plain(model: nn.Module, state: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Inside, on this rank alone, the model has `state` on the CPU and no wrappers."""

    @functools.cache  # Tied weights stay one parameter.
    def parameter(whole: torch.Tensor) -> nn.Parameter:
        return nn.Parameter(whole.cpu(), requires_grad=False)

    with contextlib.ExitStack() as undo:
        for prefix, module in model.named_modules(remove_duplicate=False):
            wrapped = {name: own for name, own in vars(module).items() if wrappers_of(module, name)}
            undo.callback(vars(module).update, wrapped)
            parameters, buffers = torch_private.tensor_tables(module)
            for table, plain in (parameters, parameter), (buffers, torch.Tensor.cpu):
                undo.callback(table.update, dict(table))
                for name, own in table.items():
                    whole = state.get(plain_name(f"{prefix}.{name}").lstrip("."), own)
                    table[name] = None if whole is None else plain(whole)
        unwrap_forwards(model)
        yield
