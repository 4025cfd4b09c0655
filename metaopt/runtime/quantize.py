"""`quantize`: from a model that trained under `qat` to the one that it was trained to be."""

from __future__ import annotations

import copy
from typing import TypeVar

from torch import nn

from metaopt.errors import MetaoptError
from metaopt.meta.qat import FakeQuantized
from metaopt.model.chain import wrappers_of
from metaopt.model.checks import require_module
from metaopt.runtime.state_dict import WholeState

Model = TypeVar("Model", bound=nn.Module)


def quantize(model: Model) -> Model:
    """Collective. After `qat`, a plain copy of the model whose layers have torchao's integers.

    Every rank gets the whole copy, in evaluation mode. `model` stays as it is, and can train on.
    Statistics, and the weights of replicas, are their mean.
    """
    require_module(model, "quantize")
    forms = {
        name: wrapper.quantized_form()
        for name, module in model.named_modules()
        for wrapper in wrappers_of(module)
        if isinstance(wrapper, FakeQuantized)
    }
    if not forms:
        raise MetaoptError("quantize needs a model that was composed with strategy.qat = True.")
    from torchao.quantization import quantize_

    plain = _plain_copy(model)
    for name, form in forms.items():
        quantize_(plain.get_submodule(name), form)
    return plain.eval()


def _plain_copy(model: Model) -> Model:
    """Collective. With whole weights in full precision, and nothing that `compose` has added."""
    state = WholeState(model, mean=True)
    copies: dict[int, object] = {id(b): state.whole(b) for b in model.buffers()}
    copies |= {id(p): nn.Parameter(state.whole(p), False) for p in model.parameters()}
    wrapped = [
        (name, method, wrappers[-1])
        for name, module in model.named_modules()
        for method in vars(module)
        if (wrappers := wrappers_of(module, method))
    ]
    copies |= {id(vars(innermost.module)[method]): None for _, method, innermost in wrapped}
    plain = copy.deepcopy(model, copies)
    for name, method, innermost in wrapped:
        delattr(twin := plain.get_submodule(name), method)
        if innermost.was_attribute:
            setattr(twin, method, copy.deepcopy(innermost.__wrapped__, copies))
    return plain
