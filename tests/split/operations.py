"""Operations that keep a tensor's shape, as people write them. Many mix what a rank has a part of.

Each takes a tensor of shape (rows, positions, features), and a dimension to work along.
"""

import math

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.injections import INJECTIONS


def heads(x, count=6):
    return x.view(len(x), x.shape[1], count, -1).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).flatten(2)


def attention(x, _):
    h = heads(x.contiguous())
    return merged(F.scaled_dot_product_attention(h, h.tanh(), h, is_causal=True))


def grouped_attention(x, _):
    h, mask = heads(x.contiguous()), x.new_ones(x.shape[1], x.shape[1]).tril(1).bool()
    return merged(F.scaled_dot_product_attention(h, h[:, :2], h[:, 4:], mask, enable_gqa=True))


def eager_attention(x, _):
    h, places = heads(x.contiguous(), 3), torch.arange(x.shape[1], device=x.device)
    scores = (
        h @ h.mT / 4
        - (places[:, None] - places).abs() * torch.arange(3, device=x.device)[:, None, None]
    )
    return merged(torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1).to(h.dtype), h))


def fused_projections(x, _):
    q, k, v = x.reshape(*x.shape[:2], 3, 2, -1).unbind(2)
    return torch.stack([q * k, k + v, v], 2).flatten(2)


def thirds(x, dim):
    first, *others = x.chunk(3, dim)
    return torch.cat([*others, first.tanh()], dim)


def unequal_parts(x, dim):
    first, second = x.split([1, x.shape[dim] - 1], dim)
    return torch.cat([second * first, first], dim)


def shifted(x, dim):
    return x + F.pad(x.narrow(dim, 0, x.shape[dim] - 1), (0, 0) * (2 - dim) + (1, 0))


def interleaved(x, _):
    return torch.stack([x[..., 1::2], -x[..., ::2]], -1).flatten(-2)


def rotated(x, _):
    pairs = torch.view_as_complex(x.double().reshape(*x.shape[:2], -1, 2).contiguous())
    angles = torch.arange(x.shape[1], device=x.device).double()[:, None]
    return torch.view_as_real(pairs * torch.polar(angles + 1, angles) / 9).flatten(2).to(x.dtype)


def convolved(x, _):
    kernel = torch.linspace(-0.3, 0.3, 3 * 12 * 12, dtype=x.dtype, device=x.device).view(12, 12, 3)
    return F.conv1d(x.transpose(1, 2), kernel, padding=1).transpose(1, 2)


def edited_through_a_view(x, dim):
    y = x.clone()
    y.narrow(dim, 1, 1).mul_(0.5)
    y.select(dim, 0).add_(1)
    y[..., 2:9] *= 2
    return y


def read_through_an_older_view(x, dim):
    y = x.clone()
    first, flat = y.select(dim, 0), y.flatten()
    y.mul_(0.5)
    flat[::5] = 0.25
    return y + first.unsqueeze(dim)


def filled_by_index(x, dim):
    order = torch.arange(x.shape[dim], device=x.device).flip(0)
    return torch.zeros_like(x).index_add_(dim, order, x).masked_fill_(x.isnan(), 0)


def routed(x, _):
    tokens = x.reshape(-1, x.shape[2])
    weights, indices = (tokens * 0.01 + torch.arange(x.shape[2], device=x.device)).topk(3)
    picked = torch.zeros_like(weights[:, :1].expand(tokens.shape)).scatter(1, indices, weights / 9)
    return (tokens + picked * tokens.gather(1, indices[:, :1])).view_as(x).to(x.dtype)


def with_stochastic_depth(x, _):
    generator = torch.Generator(x.device).manual_seed(1)
    kept = x.new_empty(len(x), 1, 1).bernoulli_(0.5, generator=generator)
    return x * (kept + 0.5)


def only_when_long(x, dim):
    return x.cumsum(dim) / 4 if x.shape[1] > 8 else x


def by_its_values(x, _):
    return x * 0.5 if x.abs().sum() > 1 else x


class ClampedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.flip(1)

    @staticmethod
    def backward(context, gradient):
        return (gradient * 50).tanh().flip(1) / 50


def with_a_hook(x, dim):
    (y := x * 1).register_hook(lambda gradient: (gradient.roll(1, dim) * 50).tanh() / 50)
    return y


def with_its_own_gradient(x, dim):
    whole = getattr(x, "full_tensor", lambda: x)()
    (gradient,) = torch.autograd.grad(whole.cumsum(dim).sin().sum(), whole, create_graph=True)
    return x + gradient / 8


OPERATIONS = {
    "elementwise": lambda x, _: F.silu(x) * 2 - x.square().clamp(max=1),
    "softmax": lambda x, dim: x.softmax(dim) * 4,
    "mean": lambda x, dim: x - x.mean(dim, keepdim=True),
    "total": lambda x, _: x / (1 + x.square().mean()),
    "layer_norm": lambda x, dim: F.layer_norm(x, x.shape[max(dim, 1) :]),
    "normalize": lambda x, dim: F.normalize(x, dim=dim) * 2,
    "cumsum": lambda x, dim: x.cumsum(dim) / 3,
    "flip": lambda x, dim: x.flip(dim),
    "roll": lambda x, dim: torch.roll(x, 1, dim),
    "glu": lambda x, dim: F.glu(torch.cat([x, x.flip(dim)], dim), dim),
    "gate": lambda x, _: F.glu(x, -1).repeat(1, 1, 2),
    "interleave": lambda x, _: x[..., :4].repeat_interleave(3, -1),
    "size": lambda x, dim: x * math.log(x.size(dim) + 1),
    "positions": lambda x, _: (
        x * torch.arange(1, x.shape[1] + 1, device=x.device).sqrt()[:, None].to(x.dtype) / 2
    ),
    "scramble": lambda x, dim: x.transpose(dim, dim - 1).reshape(x.shape),
    "gram": lambda x, _: torch.bmm(x @ x.transpose(1, 2), x).tanh(),
    "covariance": lambda x, _: (x @ (x.mT @ x) / 9).tanh(),
    "fourier": lambda x, dim: torch.fft.fft(x.double(), dim=dim).real.to(x.dtype) / 3,
    "last": lambda x, _: x + x[:, -1:] + x[0],
    "where": lambda x, _: torch.where(
        torch.arange(x.shape[1], device=x.device)[:, None] % 2 == 0, x, -x
    ),
    "function": lambda x, _: ClampedGradient.apply(x),
    "checkpoint": lambda x, dim: checkpoint(torch.softmax, x, dim, use_reentrant=False),
    "reentrant checkpoint": lambda x, dim: checkpoint(torch.softmax, x, dim, use_reentrant=True),
    **{name: lambda x, _, inject=inject: inject(x * 1) for name, inject in INJECTIONS.items()},
    **{
        function.__name__: function
        for function in (
            *(attention, grouped_attention, eager_attention, fused_projections, thirds, shifted),
            *(unequal_parts, interleaved, rotated, convolved, edited_through_a_view, routed),
            *(read_through_an_older_view, filled_by_index, with_stochastic_depth, only_when_long),
            *(by_its_values, with_a_hook, with_its_own_gradient),
        )
    },
}
