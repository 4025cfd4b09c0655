"""The `remove_padding` and `shared_prefix` toggles."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from metaopt.meta.skipping.passes import PADDING, PREFIX
from metaopt.meta.skipping.skipper import Skipper, blocks_of
from metaopt.plugin import Context, ModelTier, Refusal, families, is_causal, register


class _Skipping(ModelTier):
    """Where both toggles are on, the outer one does the work of both."""

    automatic = True
    black_list = frozenset({"float8"})
    clash_reason = "A scale for a whole tensor must see the original batch."

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if not blocks_of(context.model):
            return Refusal("it works inside a list of repeated blocks, and there is none.")
        return True

    def setup(self) -> None:
        toggles = [n for n in (PADDING, PREFIX) if any(m.name == n for m in self.context.members)]
        self._skipper = None
        if self.name == toggles[0]:
            self._skipper = Skipper(self.model, toggles, not self.context.optimizer_classes)
            self._replica = self.job.topology.collectives("pipeline", "data", "context", "tensor")

    def step(self) -> None:
        self._settling(self.inner.step, self.inner.closes_window())

    def flush(self) -> None:
        self._settling(self.inner.flush, True)

    def _settling(self, step: Callable[[], None], closes_window: bool) -> None:
        windows = self.windows
        if self._skipper is not None and closes_window:
            self._skipper.settle(self._replica)
        step()
        if self._skipper is not None and self.windows > windows and not closes_window:
            self._skipper.settle(self._replica)

    def stats(self) -> dict[str, float]:
        if (skipper := self._skipper) is None or not skipper.positions:
            return {}
        share, skipper.skipped, skipper.positions = skipper.skipped / skipper.positions, 0, 0
        return {"skipped_positions": share}

    def state_dict(self) -> dict[str, Any]:
        return {} if self._skipper is None else self._skipper.findings.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._skipper is not None:
            self._skipper.findings.load_state_dict(state)


@register
class RemovePadding(_Skipping):
    """Layers that treat each position by itself skip those that `attention_mask` leaves out.

    A padded position that predicts a label is computed. Other outputs there are unspecified. The
    first window runs whole, and shows whether the loss depends on them.

        strategy.remove_padding = True
    """

    name = PADDING
    order = 40

    @classmethod
    def advice(cls, context: Context) -> str | None:
        takes_mask = "attention_mask" in families.input_names(context.model)
        return "the model takes a mask, so batches may have padding" if takes_mask else None


@register
class SharedPrefix(_Skipping):
    """In a causal model, rows of a batch that start with the same tokens compute them once.

    Their masks, positions and other inputs, such as images, must match too. With dropout they
    differ, and every row is computed.

        strategy.shared_prefix = True
    """

    name = PREFIX
    order = 41

    @classmethod
    def advice(cls, context: Context) -> str | None:
        model = context.model
        has_tokens = any(type(module) is nn.Embedding for module in model.modules())
        may_be_causal = is_causal(model) if hasattr(model, "can_generate") else has_tokens
        return "rows of a batch may start with the same prompt" if may_be_causal else None
