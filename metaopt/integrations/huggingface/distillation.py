"""TRL's `DistillationTrainer`, which goes around a model's forward to its backbone."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from metaopt.integrations.huggingface.mixin import Mixin
from metaopt.model.chain import wrappers_of
from metaopt.model.families.peft import base_model
from metaopt.runtime.replaced import replaced


class Distilling(Mixin):
    """Has the backbone run inside the model's wrappers, which gather, cast and split for it."""

    known_by = ("_get_last_hidden_state", "_generate_and_score_completions")

    def _get_last_hidden_state(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        stand_in = nn.Module()  # TRL calls nothing but its `base_model`.
        vars(stand_in)["base_model"] = lambda **inputs: _without_head(model, inputs)
        return super()._get_last_hidden_state(stand_in, *args, **kwargs)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, _forward_redirection=_call_directly), self._with_every_teacher():
            return super().compute_loss(*args, **kwargs)

    def _with_every_teacher(self) -> contextlib.AbstractContextManager[None]:
        """A rank skips a teacher for which it has no rows, unless it takes it for sharded."""
        if len(getattr(self, "teacher_models", ())) < 2:
            return contextlib.nullcontext()
        return replaced(self.args, deepspeed_plugin=types.SimpleNamespace(zero_stage=3))


def _call_directly(_: Any, __: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """TRL would put `method` in the place of the model's forward, and so of its wrappers."""
    return method(*args, **kwargs)


def _without_head(model: nn.Module, inputs: dict[str, Any]) -> Any:
    """Call the model, with its backbone in the place of its own forward."""
    causal = base_model(model)

    def backbone(**passed: Any) -> Any:
        return causal.base_model(**{name: passed[name] for name in inputs})  # PEFT adds others.

    chain = wrappers_of(causal)
    holder, name = (chain[-1], "__wrapped__") if chain else (causal, "forward")
    with replaced(holder, **{name: backbone}):
        return model(**inputs)
