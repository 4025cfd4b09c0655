"""Which row of a batch each image belongs to, for transformers' vision-language models."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from metaopt.model.families.peft import base_model

Bounds = list[int]
"""Where each row's part of a tensor starts, and where the last one's ends."""


def compares_rows(model: Any) -> bool:
    """Whether its output scores every row against every other, as CLIP's does."""
    model = base_model(model)
    return hasattr(model, "config") and isinstance(
        getattr(model, "logit_scale", None), torch.Tensor
    )


def media_bounds(model: Any, inputs: Mapping[str, Any]) -> dict[str, Bounds | None]:
    """For each input that describes images or videos. `None` where the tokens do not tell.

    Such an input has a row for each image, tile or patch. The text has tokens in their places.
    """
    config, ids = getattr(base_model(model), "config", None), inputs.get("input_ids")
    if not (isinstance(ids, torch.Tensor) and ids.ndim == 2):
        return {}
    found: dict[str, Bounds | None] = {}
    for kind in ("image", "video"):
        token = getattr(config, f"{kind}_token_id", getattr(config, f"{kind}_token_index", None))
        media = {
            name: tensor
            for name, tensor in inputs.items()
            if isinstance(tensor, torch.Tensor) and tensor.ndim and tensor.shape[:2] != ids.shape
            if ("video" in name) == (kind == "video") and any(word in name for word in _WORDS)
        }
        if media and token is not None:
            found |= _bounds(ids.eq(token).cpu(), media) or dict.fromkeys(media)
    return found


_WORDS = ("pixel", "image", "video", "grid", "spatial")


def _bounds(places: torch.Tensor, media: Mapping[str, torch.Tensor]) -> dict[str, Any] | None:
    tokens = list(itertools.accumulate(places.sum(1).tolist(), initial=0))
    lengths, pixels = {len(t) for t in media.values()}, max(media.values(), key=torch.numel)
    grid = next((tensor for name, tensor in media.items() if "grid_thw" in name), None)
    if lengths == {len(places)} and places.any(1).all():
        return {name: list(range(len(places) + 1)) for name in media}
    if not tokens[-1]:
        return None

    def in_proportion(length: int) -> Bounds | None:
        is_even = not any(count * length % tokens[-1] for count in tokens)
        return [count * length // tokens[-1] for count in tokens] if is_even else None

    if grid is not None:  # Each image has a token for every few of its patches.
        ends = list(itertools.accumulate(grid.prod(1).tolist(), initial=0))
        patches = in_proportion(ends[-1])
        if patches is None or not set(patches) <= set(ends) or lengths - {len(grid), ends[-1]}:
            return None
        images = [ends.index(end) for end in patches]
        return {name: images if len(t) == len(grid) else patches for name, t in media.items()}
    if len(media) == 1 and pixels.ndim == 4:  # With no sizes beside them, all images are alike.
        return (bounds := in_proportion(len(pixels))) and dict.fromkeys(media, bounds)  # type: ignore[return-value]
    starts = places.int().diff(prepend=torch.zeros(len(places), 1, dtype=torch.int)).eq(1)
    runs = list(itertools.accumulate(starts.sum(1).tolist(), initial=0))
    is_padded_by_row = pixels.ndim > 4 and "image_sizes" not in media
    return dict.fromkeys(media, runs) if lengths == {runs[-1]} and not is_padded_by_row else None
