"""Ways in which a model adds to its gradient inside backward, where no loss is in sight."""

import torch


class Rider(torch.autograd.Function):
    """A side loss rides on an activation, and gets a gradient of 1, as routers' losses do."""

    @staticmethod
    def forward(context, activation, side_loss):
        context.save_for_backward(side_loss)
        return activation.view_as(activation)

    @staticmethod
    def backward(context, gradient):
        return gradient, torch.ones_like(context.saved_tensors[0])


class Penalty(torch.autograd.Function):
    """Adds the gradient of 0.01 Σ x² to the one that passes through."""

    @staticmethod
    def forward(context, activation):
        context.save_for_backward(activation)
        return activation.view_as(activation)

    @staticmethod
    def backward(context, gradient):
        return gradient + 0.02 * context.saved_tensors[0]


class PenaltyInPlace(Penalty):
    @staticmethod
    def backward(context, gradient):
        return (0.02 * context.saved_tensors[0]).add_(gradient)


def side_loss(activation):
    return 0.01 * activation.square().sum()


def by_hook(activation):
    if activation.requires_grad:
        values = activation.detach()
        activation.register_hook(lambda gradient: gradient + 0.02 * values)
    return activation


INJECTIONS = {
    "rider": lambda activation: Rider.apply(activation, side_loss(activation)),
    "penalty": lambda activation: Penalty.apply(activation),
    "penalty in place": lambda activation: PenaltyInPlace.apply(activation),
    "hook": by_hook,
}
"""Each has the effect of adding `side_loss(activation)` to the loss."""
