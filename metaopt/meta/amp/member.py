"""The `amp` toggle: its options, and the loss scale."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import torch
from torch import nn

from metaopt.meta.amp.casting import cast_forwards
from metaopt.optim.loss_scale import LossScale
from metaopt.plugin import (
    Context,
    HalfWeights,
    PrecisionTier,
    ReducerSettings,
    Refusal,
    Topology,
    option,
    register,
)


@register
class Amp(PrecisionTier):
    """Runs forward in half precision. Outputs keep their dtype.

    In mode `autocast` so do the weights, and those that come in half precision are updated through
    a float32 copy of each shard. The other two modes store all weights, and send weights and
    gradients, in half precision. `master` keeps such copies. `memory_efficient` keeps none, and
    rounds each update to bfloat16 up or down at random, which is right on average.

    float16 would lose small gradients, so there the loss is scaled up. A dynamic scale shrinks
    when the gradient overflows, and grows after a run of windows in which it did not.

        strategy.amp = True
        strategy.amp_configs = {"dtype": "float16"}

    Micikevicius et al., "Mixed Precision Training".
    """

    name = "amp"
    order = 0
    needs = "elementwise"
    automatic = True
    edits_gradient = False

    @dataclass
    class Config:
        dtype: Literal["auto", "bfloat16", "float16"] = option(
            "auto", "auto is bfloat16 where the device has it. Only float16 scales the loss."
        )
        mode: Literal["autocast", "master", "memory_efficient"] = option(
            "autocast", "The last two halve the weights too, with or without float32 masters."
        )
        keep_fp32: list[str | type] = option(
            [], "Modules that run in float32, by name or by class. A class is kept as its name."
        )
        init_loss_scaling: float = option(32768.0, "The first loss scale.", above=0)
        use_dynamic_loss_scaling: bool = option(True, "If false, the first scale stays.")
        incr_every_n_steps: int = option(
            1000, "The scale grows after this many good windows in a row.", at_least=1
        )
        decr_every_n_nan_or_inf: int = option(
            1, "The scale shrinks after this many overflows in a row.", at_least=1
        )
        incr_ratio: float = option(2.0, "The factor by which it grows.", above=1)
        decr_ratio: float = option(0.5, "The factor by which it shrinks.", above=0, below=1)
        min_loss_scaling: float = option(1.0, "The floor of a dynamic scale.", above=0)
        max_loss_scaling: float = option(2.0**24, "The ceiling of a dynamic scale.", above=0)

        def __post_init__(self) -> None:
            if self.min_loss_scaling > self.max_loss_scaling:
                raise ValueError("min_loss_scaling must not be above max_loss_scaling.")

        @property
        def first_scale(self) -> float:
            if not self.use_dynamic_loss_scaling:
                return self.init_loss_scaling
            return min(max(self.init_loss_scaling, self.min_loss_scaling), self.max_loss_scaling)

    config: Config

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        config = cls.config_in(context)
        if config.dtype == "bfloat16" and not context.has_bfloat16:
            return Refusal("this device has no bfloat16. Set dtype to 'float16' or 'auto'.")
        if config.mode != "autocast" and not (reducer := context.reducer).half_weights:
            return Refusal(f"{reducer.name} needs float32 weights here. {reducer.remedy}")
        if problem := context.unknown_module("keep_fp32", config.keep_fp32):
            return Refusal(problem)
        return True

    @classmethod
    def advice(cls, context: Context) -> str | None:
        fast = cls._dtype(context) in context.fast_half_dtypes
        return "the device is faster in half precision" if fast else None

    @classmethod
    def configure_reducer(cls, settings: ReducerSettings, context: Context) -> ReducerSettings:
        half_weights = cls._half_weights(context) or cls._masters_for_halves(context)
        return replace(settings, half_weights=half_weights)

    @classmethod
    def transform_model(cls, model: nn.Module, topology: Topology, context: Context) -> None:
        keep_fp32, half_weights = cls.config_in(context).keep_fp32, cls._half_weights(context)
        cast_forwards(model, context.device_type, cls._dtype(context), keep_fp32, half_weights)

    @classmethod
    def _masters_for_halves(cls, context: Context) -> HalfWeights | None:
        """An update in half precision would round small steps away."""
        parameters = sorted(context.model.parameters(), key=lambda p: not p.requires_grad)
        halves = (p.dtype for p in parameters if p.dtype in (torch.float16, torch.bfloat16))
        dtype, is_trained = next(halves, None), any(p.requires_grad for p in parameters)
        if dtype is None or not (is_trained and context.reducer.half_weights):
            return None
        return HalfWeights(dtype, (), masters=True, only_halves=True)

    @classmethod
    def _half_weights(cls, context: Context) -> HalfWeights | None:
        config = cls.config_in(context)
        if config.mode == "autocast":
            return None
        return HalfWeights(cls._dtype(context), config.keep_fp32, config.mode == "master")

    @classmethod
    def narrow(cls, context: Context) -> Context:
        return (
            replace(context, skips_nonfinite=True)
            if cls._dtype(context) is torch.float16
            else context
        )

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        config, dtype = cls.config_in(context), cls._dtype(context)
        notes = [f"runs in {dtype}".replace("torch.", "")] if config.dtype == "auto" else []
        if dtype not in context.fast_half_dtypes:
            notes.append(f"this device has no fast path for {dtype}".replace("torch.", ""))
        if dtype is torch.float16 and config.mode == "memory_efficient":
            notes.append("float16 rounds to the nearest value, so very small updates are lost")
        if dtype is torch.float16 and config.first_scale != config.init_loss_scaling:
            notes.append(f"the loss scale starts at its bound, {config.first_scale:g}")
        return notes

    @classmethod
    def _dtype(cls, context: Context) -> torch.dtype:
        name = cls.config_in(context).dtype
        bfloat16 = name == "bfloat16" or (name == "auto" and context.has_bfloat16)
        return torch.bfloat16 if bfloat16 else torch.float16

    @classmethod
    def to_deepspeed(cls, config: Config) -> dict[str, Any] | Refusal:
        if config.mode == "master" and not config.keep_fp32 and config.dtype != "float16":
            return {"bf16": {"enabled": True}}
        if config.mode != "autocast":
            return Refusal(
                "only mode 'master' in bfloat16, with no keep_fp32, means the same there."
            )
        defaults = cls.Config(dtype=config.dtype)
        if config.keep_fp32 or (config.dtype == "float16" and config != defaults):
            return Refusal("its autocast has no keep_fp32 and no settings for the loss scale.")
        dtype = "float16" if config.dtype == "float16" else "bfloat16"
        return {
            "torch_autocast": {"enabled": True, "dtype": dtype, "lower_precision_safe_modules": []}
        }

    def setup(self) -> None:
        is_float16 = self._dtype(self.context) is torch.float16
        self._scale = LossScale(self.config.first_scale) if is_float16 else None

    def loss_scale(self) -> float | None:
        inner = self.inner.loss_scale()
        return inner if self._scale is None else self._scale.value * (inner or 1.0)

    def step(self) -> None:
        try:
            self.inner.step()
        finally:  # The scale shrinks for an overflow that is raised as a `NonFiniteError` too.
            if self._scale is not None and self.config.use_dynamic_loss_scaling:
                self._scale = self._next(self._scale)

    def _next(self, scale: LossScale) -> LossScale:
        config, outcome = self.config, self.outcome
        if outcome.reason == "nonfinite" or not math.isfinite(outcome.grad_norm or 0.0):
            return scale.after_overflow(
                config.decr_every_n_nan_or_inf, config.decr_ratio, config.min_loss_scaling
            )
        return scale.after_success(
            config.incr_every_n_steps, config.incr_ratio, config.max_loss_scaling
        )

    def state_dict(self) -> dict[str, Any]:
        return {} if self._scale is None else asdict(self._scale)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._scale is not None and state and self.config.use_dynamic_loss_scaling:
            self._scale = LossScale(**state)
