"""Trains a model of the zoo in one plain process. It uses nothing of metaopt."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tests.zoo import batches, catalogue

STEPS = 2
FIRST_CHANGE = 0.05
"""The norm of the first update, from which each model gets its learning rate."""


class Ending(NamedTuple):
    start: dict
    weights: dict
    rate: float


def build(name):
    torch.manual_seed(0)
    return catalogue.build(name)


def batch(name, model, step, data_rank, as_chat=False):
    inputs, targets, loss_fn = catalogue.batch(name, model, seed=step + 3 * data_rank)
    if as_chat and name.startswith("causal/"):
        batches.share_prompt(inputs, inputs.get("labels", targets))
    if loss_fn is None and "labels" not in inputs:  # It predicts actions, and has a loss for them.
        return inputs, inputs["actions"], lambda output, actions: (output.loss, len(actions))
    return inputs, targets, loss_fn


class _CountLabels(TorchFunctionMode):
    count = None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (F.cross_entropy, F.nll_loss) and self.count is None:
            self.count = int(args[1].ne(-100).sum())
        return func(*args, **kwargs or {})


def loss_of(model, inputs, targets, loss_fn):
    """The mean loss, and the number of items in it."""
    if loss_fn is not None:
        return loss_fn(model(**inputs), targets)
    with _CountLabels() as labels:
        loss = model(**inputs).loss
    return loss, labels.count or len(inputs["labels"])


def _halves(inputs, targets, loss_fn):
    for rows in (slice(2), slice(2, None)):
        yield {key: value[rows] for key, value in inputs.items()}, targets, loss_fn


@functools.lru_cache(maxsize=3)
def ending(name, data_ranks, in_halves=False, as_chat=False):
    model = build(name)
    parameters = dict(model.named_parameters())
    start, rate = {key: p.detach().clone() for key, p in parameters.items()}, None
    for step in range(STEPS):
        parts = [batch(name, model, step, data_rank, as_chat) for data_rank in range(data_ranks)]
        parts = [half for each in parts for half in _halves(*each)] if in_halves else parts
        losses = [loss_of(model, *each) for each in parts]
        (sum(loss * n for loss, n in losses) / sum(n for _, n in losses)).backward()
        trained = [p for p in parameters.values() if p.grad is not None]
        rate = rate or FIRST_CHANGE / float(torch.cat([p.grad.flatten() for p in trained]).norm())
        for parameter in trained:
            parameter.data -= rate * parameter.grad
            parameter.grad = None
    return Ending(start, {key: p.detach() for key, p in parameters.items()}, rate)
