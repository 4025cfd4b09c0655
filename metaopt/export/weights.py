"""`named_weights`: the plain model's tensors, one at a time, for an inference engine."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from metaopt.cluster import init
from metaopt.comm.agreement import together
from metaopt.errors import MetaoptError
from metaopt.model.checks import require_module
from metaopt.model.families.peft_merging import BaseEntry, base_entry, merged
from metaopt.model.families.quantised import dequantised, describes_weight
from metaopt.parameters.link import links_of
from metaopt.runtime.state_dict import WholeState
from metaopt.runtime.voters import Voters

_WAITS = "waits for the next tensor of metaopt.named_weights. Every rank must take them all."


def named_weights(
    model: nn.Module, dtype: torch.dtype | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Collective. Yields each whole tensor, under its name in the plain model's `state_dict`.

        engine_model.load_weights(metaopt.named_weights(model, torch.bfloat16))

    Every rank gets all of them, one at a time, and must take them all. They are copies, with the
    values that `save_pretrained` would write. Quantised weights come as floating-point ones. Active
    adapters are merged into the copies, and the names are then the base model's.

    Args:
        dtype: For floating-point tensors. By default, the one in which the model was built.
    """
    with together(init().everyone):
        require_module(model, "named_weights")
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
            raise MetaoptError(
                f"named_weights needs a floating-point torch.dtype or None, but got {dtype!r:.80}."
            )
    with init().replay.paused():
        state = WholeState(model, mean=True)
    tensors = {name: value for name, value in state.entries.items() if torch.is_tensor(value)}
    entries = {name: entry for name in tensors if (entry := base_entry(model, name))}
    entries = {name: e for name, e in entries.items() if not describes_weight(e.holder, e.key)}
    if blank := next((name for name in entries if tensors[name].is_meta), None):
        raise MetaoptError(
            f"The model's {blank} is on the meta device, where it has no values. Give it some with "
            "compose(..., weights=...)."
        )
    voters = next((Voters(link, _WAITS) for link in links_of(model)), None)
    names = {tensor: name for name, tensor in tensors.items()}

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        return state.gather(names[tensor]) if tensor in names else tensor.detach().clone()

    @torch.no_grad()
    def whole(name: str, entry: BaseEntry) -> torch.Tensor:
        if voters:
            voters.largest([0])
        with init().replay.paused():
            tensor = merged(entry, dequantised(entry.holder, entry.key, state.gather(name)), gather)
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    return ((entry.name, whole(name, entry)) for name, entry in entries.items())
