"""A tiny language model, its data, and the plain loop that both trainers must follow.

The loop runs in one process, takes each window as one batch, and has no use of metaopt.
"""

from unittest import mock

import torch
import torch.nn.functional as F

import metaopt

VOCABULARY, LENGTH, RATE = 17, 6, 0.02
EPSILON = 1e-3
"""Attention's key bias has a gradient of 0, whose rounding errors a small one would blow up."""


def rows(count):
    """They have from no labels to all, so ranks and micro-batches differ in tokens."""
    generator = torch.Generator().manual_seed(count)
    tokens = torch.randint(VOCABULARY, (count, LENGTH), generator=generator)
    kept = torch.randint(2, LENGTH + 1, (count, 1), generator=generator)
    kept[2:4] = 0
    labels = tokens.masked_fill(torch.arange(LENGTH) >= kept, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def stacked(some):
    return torch.utils.data.default_collate(some)


def token_loss(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


def windows(data, size, epochs=1):
    return [stacked(data[at : at + size]) for at in range(0, len(data), size)] * epochs


def follow(model, loss_of, batches, rate_at, max_norm=None, lamb=True):
    """Train by LAMB or by SGD. Returns each update's loss, gradient norm and learning rate."""
    weights, history = list(model.parameters()), []
    moments = [(torch.zeros_like(w), torch.zeros_like(w)) for w in weights]
    for n, batch in enumerate(batches, 1):
        loss, rate = loss_of(model, batch), rate_at(n - 1)
        gradients = torch.autograd.grad(loss, weights)
        norm = torch.cat([g.flatten() for g in gradients]).norm().item()
        history.append((loss.item(), norm, rate))
        with torch.no_grad():
            for w, g, (m, v) in zip(weights, gradients, moments, strict=True):
                u = g = g * min(1, max_norm / (norm + 1e-6)) if max_norm else g
                if lamb:
                    m.lerp_(g, 0.1)
                    v.lerp_(g * g, 0.001)
                    u = m / (1 - 0.9**n) / ((v / (1 - 0.999**n)).sqrt() + EPSILON) + 0.01 * w
                    u = u * (w.norm() / u.norm() if w.norm() else 1)
                w -= rate * u
    return history


MASTER = {"amp": True, "amp_configs": {"mode": "master", "dtype": "bfloat16"}}


def strategy(stage=None, **fields):
    if stage:
        fields |= {"sharding": True, "sharding_configs": {"stage": stage}}
    return metaopt.DistributedStrategy(strict=True, **fields)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-6)


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_same_on_all_ranks(cluster, state):
    everyones = cluster.gather(torch.cat([v.flatten() for v in state.values()])[None])
    assert (everyones == everyones[0]).all()


def assert_timeout_reaches_init(integration, start):
    """`start(seconds)` sets a trainer up, with no timeout of its own if `seconds` is `None`."""
    timeouts = []

    def init(backend=None, timeout=None):
        timeouts.append(timeout)
        return metaopt.init(backend)  # Other tests use these ranks, with the timeout they have.

    with mock.patch(f"metaopt.integrations.{integration}.init", init):
        start(None)
        start(777)
    assert timeouts == [None, 777]
