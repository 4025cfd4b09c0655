"""The base classes of the tiers that need nothing beyond a meta-optimizer's hooks."""

from metaopt.plugin.base import MetaOptimizer


class ModelTier(MetaOptimizer):
    """Decides how forward runs. Override `transform_model`, and to split it `claim_axis`."""

    tier = "model"
    needs = "elementwise"


class WindowTier(MetaOptimizer):
    """Decides when an update happens.

    `step` runs for each micro-batch, and calls `inner.step()` to close the window. Override
    `closes_window` to match, so that gradients are not sent early.
    """

    tier = "window"
    needs = "elementwise"


class AverageTier(MetaOptimizer):
    """Keeps something beside the weights. Override `step`, `pieces`, and perhaps `averages`."""

    tier = "average"


class PrecisionTier(MetaOptimizer):
    """Decides dtypes. Override `transform_model`, `configure_reducer` or `loss_scale`."""

    tier = "precision"


class GradientTier(MetaOptimizer):
    """Looks at or changes the reduced gradient, and then calls `inner.step()`."""

    tier = "gradient"


class RuleTier(MetaOptimizer):
    """Takes the place of the optimizer's formula: `step` updates each `shard.weight` itself."""

    tier = "rule"
