"""Tells from a module's code whether it treats each position by itself, as an MLP does."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.fx
from torch import nn

from metaopt import torch_private
from metaopt.model.chain import has_own_forward
from metaopt.model.families import peft, transformers
from metaopt.model.split.elementwise import ELEMENTWISE, KEEP_VALUES

_KNOWN = {
    kind.forward
    for kind in (
        *(nn.Linear, nn.Identity, nn.Dropout, nn.Sequential),
        *(nn.GELU, nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Mish, nn.Tanh, nn.Sigmoid),
    )
}
_ANY_DIM = {*ELEMENTWISE, *KEEP_VALUES.split(), "type_as", "truediv", "getitem", "getattr"}
_LAST_DIM = {"mean", "sum", "var", "chunk"}
_NAMESPACES = {"torch", "F", "nn", "functional", "math", "pi", "dtype", "float32", "T", "__name__"}
_WITH_WEIGHTS = {"linear", "matmul", "layer_norm", "rms_norm"}


def is_positionwise(module: nn.Module) -> bool:
    """Whether, called with one tensor, it maps each vector along the last dimension by itself.

    It may have `nn.Dropout` layers. A doubt counts as no.
    """
    if not has_own_forward(module):
        return False
    if (parts := peft.parts_of_plain_lora(module)) is not None:
        return all(map(is_positionwise, parts))
    if transformers.output_dim(module) or type(module).__name__ == "Linear4bit":
        return True
    if not all(map(is_positionwise, module.children())):
        return False
    if type(module).forward in (nn.LayerNorm.forward, nn.RMSNorm.forward):
        return len(module.normalized_shape) == 1  # type: ignore[arg-type]
    return type(module).forward in _KNOWN or (_is_pure(module, "forward") and _traces(module))


def _is_pure(module: nn.Module, method: str) -> bool:
    """Whether the code names only its own attributes and known operations, and stores nothing.

    So tracing it leaves no trace.
    """
    function = getattr(type(module), method)
    if not inspect.isfunction(function) or function.__closure__:
        return False
    stores = {each.opname for each in dis.get_instructions(function) if "STORE" in each.opname}
    if any("FAST" not in name for name in stores):
        return False
    for name in set(function.__code__.co_names) - _NAMESPACES - _WITH_WEIGHTS:
        if inspect.isfunction(getattr(type(module), name, None)):
            if name != method and name not in _ANY_DIM and not _is_pure(module, name):
                return False
        elif name not in _ANY_DIM | _LAST_DIM | {"shape"}:
            value = getattr(module, name, _is_pure)
            is_torchs = (getattr(value, "__module__", None) or "").startswith("torch.")
            if callable(value) and not (isinstance(value, nn.Module) or is_torchs):
                return False
    return True


class _Tracer(torch.fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _traces(module: nn.Module) -> bool:
    twin = torch_private.copy_with_children(module, lambda child: child)
    try:
        graph = _Tracer().trace(twin)
    except Exception:  # Its code branches on a value, or does what a trace can't follow.
        return False
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    activations = set(inputs)
    for node in graph.nodes:
        if not activations.isdisjoint(node.all_input_nodes):
            if node.op != "output" and not _keeps_positions_apart(node, activations, module):
                return False
            activations.add(node)
    (result,) = graph.output_node().args
    return len(inputs) == 1 and isinstance(result, torch.fx.Node) and result in activations


def _keeps_positions_apart(node: Any, activations: set[Any], module: nn.Module) -> bool:
    name, first = getattr(node.target, "__name__", node.target), next(iter(node.args), None)
    others = [each for each in node.all_input_nodes if each not in activations]
    if node.op == "call_module":
        return len(node.args) == 1 and not node.kwargs
    if name in _WITH_WEIGHTS:
        ranks = [weight.ndim for each in others for weight in _weights_behind(each, module)]
        is_alone = first in activations and len(others) == len(node.all_input_nodes) - 1
        return is_alone and max(ranks, default=0) in ((1,) if "norm" in name else (2,))
    if any(weight.ndim > 1 for each in others for weight in _weights_behind(each, module)):
        return False
    if name in _LAST_DIM:
        dims = node.args[1 + (name == "chunk") :]
        dim = node.kwargs.get("dim", next(iter(dims), None))
        return dim == -1 and (name == "chunk" or bool(node.kwargs.get("keepdim")))
    if name == "getattr":
        return bool(node.args[1] == "dtype")
    if name == "getitem":
        return "chunk" in str(first.target)  # type: ignore[union-attr]
    return name in _ANY_DIM and (name != "where" or len(node.args) == 3)


def _weights_behind(node: Any, module: nn.Module) -> Iterator[torch.Tensor]:
    if node.op == "get_attr":  # A constant of the trace is on the twin, and counts as large.
        yield getattr(module, node.target, torch.empty(0, 0, 0))
    for each in node.all_input_nodes:
        yield from _weights_behind(each, module)
