"""Makes TRL's `VLLMGeneration` work with a composed model, and with ranks that share a batch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from metaopt.errors import StrategyError
from metaopt.export import named_weights
from metaopt.integrations.huggingface.imported import wrapping_imported
from metaopt.integrations.huggingface.shared_batches import SharedBatches
from metaopt.model.families.peft import base_model
from metaopt.runtime.replaced import replaced
from metaopt.runtime.state_dict import WholeState


def hand_over_whole_weights(generation: Any) -> None:
    """TRL goes on renaming the tensors, as a checkpoint has them, and sending them."""
    if not hasattr(generation, "_iter_model_params"):
        raise StrategyError(
            "This version of TRL reads the weights for vLLM from one rank's parameters, which may "
            "be parts. Upgrade TRL to 1.21, or turn use_vllm off."
        )
    sync = generation.sync_weights

    def sync_weights() -> None:
        with wrapping_imported(type(generation), save_lora_adapter=_with_whole_adapter):
            sync()

    generation.sync_weights = sync_weights
    generation._iter_model_params = lambda: _untied_weights(generation.model)


def _untied_weights(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Collective. As in a checkpoint, a tied weight has only its first name."""
    base = base_model(model)
    every, first = (dict(base.named_parameters(remove_duplicate=once)) for once in (False, True))
    tied = every.keys() - first.keys()
    return ((name, tensor) for name, tensor in named_weights(model) if name not in tied)


def _with_whole_adapter(save: Callable[..., None]) -> Callable[..., None]:
    """A server that has `--enable-lora` reads the adapter from files, which one rank writes."""

    def save_whole(model: Any, *args: Any, **kwargs: Any) -> None:
        state = WholeState(model, mean=True)
        adapter = {name: state.gather(name) for name in state.entries if "lora_" in name}
        with replaced(model, state_dict=lambda: adapter):
            save(model, *args, **kwargs)

    return save_whole


def ask_once_for_each_batch(generation: Any, shared: SharedBatches) -> None:
    """Ranks that read one batch then get the same completions, which are generated once."""
    generate = generation.generate

    def on_server(*args: Any, **kwargs: Any) -> Any:
        with shared.counted_once(generation):
            return generate(*args, **kwargs)

    is_server = generation.mode == "server"
    generation.generate = on_server if is_server else functools.partial(_in_parts, generate, shared)


def _in_parts(
    generate: Callable[..., Any],
    shared: SharedBatches,
    prompts: list[Any],
    images: list[Any] | None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Collective. Each rank has an engine of its own, which completes a part of the prompts."""
    copies = shared.copies
    own = slice(*(len(prompts) * rank // copies.size for rank in (copies.rank, copies.rank + 1)))
    parts = copies.gather_objects(generate(prompts[own], images and images[own], *args, **kwargs))
    return tuple(
        None if None in column else list(itertools.chain.from_iterable(column))
        for column in zip(*parts, strict=True)
    )
