"""What a Hugging Face model collects from inside its blocks, such as its routers' logits."""

from __future__ import annotations

import sys
from typing import Any


def recorded_outputs() -> dict[str, list[Any]]:
    """The lists that the running forward pass is filling, by their names in its output."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    collected = capturing._active_collector.get() if capturing else None
    return {key: each for key, each in (collected or {}).items() if isinstance(each, list)}
