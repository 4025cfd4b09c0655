"""Gradients that travel in half precision."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from metaopt.plugin import (
    CompressionTier,
    Context,
    ReducerSettings,
    Refusal,
    option,
    register,
)


@register
class Fp16Allreduce(CompressionTier):
    """Halves the bytes of gradients, at every stage, and still overlaps backward.

        g = half(Σ over ranks of half(the rank's weighted sum / the total weight))

    What is rounded off is not kept.

        strategy.fp16_allreduce = True
        strategy.fp16_allreduce_configs = {"dtype": "bfloat16"}
    """

    name = "fp16_allreduce"
    order = 0
    edits_gradient = False

    @dataclass
    class Config:
        dtype: Literal["float16", "bfloat16"] = option(
            "float16", "float16 is finer. Below 6e-8 it sends 0, and above 65,504 inf."
        )

    @classmethod
    def advice(cls, context: Context) -> str | None:
        if len(set(context.data_hosts)) > 1:
            return "it halves the gradients' bytes between nodes, and rounds them"
        return None

    @classmethod
    def narrow(cls, context: Context) -> Context:
        overflows = cls.config_in(context).dtype == "float16"
        return replace(context, skips_nonfinite=context.skips_nonfinite or overflows)

    @classmethod
    def configure_reducer(cls, settings: ReducerSettings, context: Context) -> ReducerSettings:
        return replace(settings, reduce_dtype=getattr(torch, cls.config_in(context).dtype))

    @classmethod
    def to_deepspeed(cls, config: Config) -> dict[str, Any] | Refusal:
        return {"communication_data_type": "fp16" if config.dtype == "float16" else "bf16"}
