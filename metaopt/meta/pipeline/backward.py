"""Backward in two halves: first for a stage's inputs, and later for its weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

Tensors = Sequence[torch.Tensor]


def backward_for_inputs(
    roots: Tensors, gradients: Tensors, inputs: Tensors
) -> Callable[[], None] | None:
    """Give `inputs` their gradients, and return the call that gives all other leaves theirs.

    It does nothing, and returns `None`, if a weight is used twice: the second half would then
    count a part of its gradient twice.
    """
    whole = functools.partial(torch.autograd.backward, roots, gradients)
    if not (inputs and roots):
        return whole
    if (forks := _find_forks(roots, inputs)) is None:
        return None
    arrived: dict[Any, Any] = {}
    hooks = [node.register_prehook(functools.partial(arrived.__setitem__, node)) for node in forks]
    whole(inputs=inputs, retain_graph=True)
    for hook in hooks:
        hook.remove()

    def finish() -> None:
        while arrived:
            node, given = arrived.popitem()
            places = [place for place, gradient in enumerate(given) if gradient is not None]
            node.register_prehook(lambda _, given=given: given)  # Tensors' hooks have run once.
            edges = [GradientEdge(node, place) for place in places]
            torch.autograd.backward(edges, [given[place] for place in places], inputs=forks[node])

    return finish


def _find_forks(roots: Tensors, inputs: Tensors) -> dict[Any, list[torch.Tensor]] | None:
    """The nodes on the way to the inputs at which other leaves branch off, with those leaves."""
    starts = [get_gradient_edge(root).node for root in roots]
    users: dict[Any, list[Any]] = {node: [] for node in starts}
    for node in (nodes := list(users)):
        for following, _ in node.next_functions:
            if following is not None:
                if following not in users:
                    nodes.append(following)
                users.setdefault(following, []).append(node)

    on_the_way = _reached(users.__getitem__, [get_gradient_edge(x).node for x in inputs], users)
    if not on_the_way.issuperset(starts):
        return None
    forks, taken = {}, set[Any]()
    for node in filter(on_the_way.__contains__, nodes):
        aside = [each for each in _following(node) if each not in on_the_way]
        branch = _reached(_following, aside, users)
        if not taken.isdisjoint(branch):
            return None
        taken |= branch
        if leaves := [each.variable for each in branch if hasattr(each, "variable")]:
            forks[node] = leaves
    return forks


def _following(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def _reached(neighbours: Callable[[Any], list[Any]], starts: list[Any], graph: Any) -> set[Any]:
    seen = {node for node in starts if node in graph}
    for node in (nodes := list(seen)):
        new = set(neighbours(node)) - seen
        seen |= new
        nodes += new
    return seen
