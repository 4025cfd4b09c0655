"""A member of the model tier, which adds parameters before the model is sharded.

metaopt.register(WeightNorm)
strategy.weight_norm = True
"""

from typing import Any

from torch import nn

from metaopt import plugin


class WeightNorm(plugin.ModelTier):
    """Weight normalization (Salimans and Kingma, 2016). A `Linear`'s row w acts as gain·w/‖w‖.

    `gain` is a new parameter that starts as ‖w‖, so at first the model computes what it did before.
    That needs the weights' values, which a model on the meta device lacks at stage 3.
    """

    name = "weight_norm"
    black_list = frozenset({"tensor_parallel"})
    clash_reason = "the norm of a row needs the whole row"

    @classmethod
    def transform_model(
        cls, model: nn.Module, topology: plugin.Topology, context: plugin.Context
    ) -> None:
        for module in model.modules():
            if type(module) is not nn.Linear:
                continue
            if not hasattr(module, "gain"):  # It has one if the model was composed before.
                norms = module.weight.detach().norm(dim=1, keepdim=True)
                module.gain = nn.Parameter(norms, module.weight.requires_grad)
            Normalized(module)


class Normalized(plugin.WrappedForward):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        linear: Any = self.module
        weight = linear.gain * nn.functional.normalize(linear.weight, dim=1)
        with plugin.substituted(linear, {"weight": weight}):
            return self.__wrapped__(*args, **kwargs)
