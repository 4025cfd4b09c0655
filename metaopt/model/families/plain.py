"""What can be told of any model, from torch's own modules and from the names that people give."""

from __future__ import annotations

import collections
import re

from torch import nn

_OPENS = re.compile(
    r"(to_|add_|w_?)?(q|k|v|g|kv|qkv|query|key|value|gate|up|in)(_\w+|\d)?|fc_?(1|in)|linear_?1|wi.*"
)
_CLOSES = re.compile(r"(to_|to_add_|w_?)?(o|out|output|down)(_\w+)?|fc_?(2|out)|linear_?2|c_proj")


def repeated_layers(module: nn.Module) -> list[nn.Module]:
    """Of a list of modules, those with weights of whose class it has several."""
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return []
    layers = [child for child in module.children() if next(child.parameters(), None) is not None]
    counts = collections.Counter(map(type, layers))
    return [layer for layer in layers if counts[type(layer)] > 1]


def closes_pair(name: str) -> bool | None:
    """Whether a linear layer of this name ends attention or an MLP. `None` if it does not say."""
    last = next((part for part in reversed(name.split(".")) if not part.isdigit()), "").lower()
    return True if _CLOSES.fullmatch(last) else False if _OPENS.fullmatch(last) else None


def in_running_order(names: list[str]) -> list[str]:
    """Lists of blocks run as they were registered, except that a U-Net's middle comes earlier."""
    first_up = next((i for i, name in enumerate(names) if re.search(r"\bup", name)), len(names))
    before, after = names[:first_up], names[first_up:]
    return before + sorted(after, key=lambda name: not re.search(r"\b(mid|bottleneck)", name))


def holds_experts(module: nn.Module) -> bool:
    """Whether it has all of a layer's experts, in parameters with one row for each."""
    own = list(module.parameters(recurse=False))
    is_stacked = any(p.ndim == 3 for p in own) and len({p.shape[:1] for p in own}) == 1
    return is_stacked and "Expert" in type(module).__name__
