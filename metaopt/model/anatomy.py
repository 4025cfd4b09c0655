"""The parts of a model that toggles work on: its towers of blocks, embeddings, head and experts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from metaopt.model.blocks import is_ordinary
from metaopt.model.chain import has_own_forward
from metaopt.model.families import peft, plain, transformers
from metaopt.model.forward import entry_points
from metaopt.model.names import labels_of, modules_in


@dataclass(frozen=True, eq=False)
class Tower:
    """A list of blocks that run one after another."""

    name: str
    """That of the list."""
    blocks: list[nn.Module]
    """In their order."""
    is_main: bool
    """False for one that feeds the text, as a vision tower does."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """A linear layer, with the low-rank adapters that PEFT has put beside it."""

    name: str
    """The name that the layer had before it got adapters."""
    layer: nn.Module
    """The base layer."""
    output_dim: int
    """The dimension of its `weight` that has the output features."""
    downs: list[nn.Module]
    """The adapters' first layers, which take the layer's input."""
    ups: list[nn.Module]
    """The adapters' second layers, which add to the layer's output."""


@dataclass(frozen=True, eq=False)
class Anatomy:
    """What is known of a model's structure, with no need to run it or to read its weights.

    It guides where work is divided, and a wrong guess must cost only time.
    """

    towers: list[Tower]
    """In the order in which they are expected to run."""
    embeddings: nn.Module | None
    """The layer that takes the tokens, if the model names it."""
    head: nn.Module | None
    """The layer that gives the logits, if the model names it."""
    experts: list[nn.Module]
    """The modules that hold a layer's experts, in parameters with one row for each."""

    @classmethod
    def of(cls, model: nn.Module) -> Anatomy:
        """Look at a model, which may be on the meta device."""
        modules = modules_in(model)
        declared = {label for m in modules.values() for label in transformers.declared_blocks(m)}
        names = {module: name for name, module in modules.items()}
        towers = {tower.name: tower for tower in _towers([model], names, declared)}
        ordered = [towers[name] for name in plain.in_running_order(list(towers))]
        planned = transformers.planned_experts(modules)
        return cls(
            sorted(ordered, key=lambda tower: tower.is_main),
            transformers.embeddings_of(model, "input"),
            transformers.embeddings_of(model, "output"),
            [module for module in names if module in planned or plain.holds_experts(module)],
        )

    @property
    def blocks(self) -> list[nn.Module]:
        """Those of all towers."""
        return list(dict.fromkeys(block for tower in self.towers for block in tower.blocks))


def find_head(model: nn.Module) -> nn.Linear | None:
    """The plain linear layer that gives the logits: the one that the model names, or its last."""
    anatomy = Anatomy.of(model)
    inside = {module for block in anatomy.blocks for module in block.modules()}
    layers = [matrix.layer for matrix in matrices_in(model)]
    head = anatomy.head or next((m for m in reversed(layers) if m not in inside), None)
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return None
    return head if has_own_forward(head) and is_ordinary(head.weight) else None


def matrices_in(module: nn.Module, prefix: str = "") -> Iterator[Matrix]:
    """The linear layers in a module, in their order. Their names start with `prefix`."""
    base, downs, ups = peft.adapted(module)
    dim = 0 if isinstance(base, nn.Linear) else transformers.output_dim(base)
    if dim is not None:
        yield Matrix(prefix, base, dim, downs, ups)
        return
    for name, child in base.named_children():
        yield from matrices_in(
            child, prefix if name == "_orig_mod" else f"{prefix}.{name}".lstrip(".")
        )


def _towers(
    path: list[nn.Module], names: dict[nn.Module, str], declared: set[str]
) -> Iterator[Tower]:
    """`path` leads from the model to the module in which to look."""
    module, blocks = path[-1], list[nn.Module]()
    if isinstance(module, nn.ModuleList | nn.Sequential):
        # Where a model declares its blocks, a list of single layers is a projector or the like.
        repeated = [m for m in plain.repeated_layers(module) if not declared or [*m.children()]]
        blocks = [m for m in module if m in repeated or declared & labels_of("", type(m))]
    if blocks:
        entries = [entry for block in blocks for entry in entry_points(block)]
        yield Tower(names.get(module, ""), entries, not transformers.is_beside_text(path[0], path))
    for child in module.children():
        if child not in blocks:
            yield from _towers([*path, child], names, declared)
