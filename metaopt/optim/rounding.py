"""Rounding to bfloat16 that is right on average."""

import hashlib

import torch

_PERIOD = 2**16
_STRIDE = 40503  # The period over the golden ratio, so that neighbours get offsets far apart.


def round_stochastically(values: torch.Tensor, seed: str, first: int = 0) -> torch.Tensor:
    """Round a flat tensor up or down, with odds that make the mean of each element exact.

    The draw for an element depends on `seed` and on its index, counted from `first`, and on no
    generator. So ranks agree however they have cut a tensor, and a resumed run repeats itself.
    """
    values = values.float()
    offset = int.from_bytes(hashlib.blake2b(seed.encode(), digest_size=2).digest())
    indices = torch.arange(first, first + min(len(values), _PERIOD), device=values.device)
    period = ((indices * _STRIDE + offset) % _PERIOD).int()
    noise = period.repeat(-(-len(values) // _PERIOD))[: len(values)]
    # bfloat16 is the upper half of a float32.
    cut = noise.add_(values.view(torch.int32)).bitwise_and_(-_PERIOD).view(torch.float32)
    return torch.where(values.isnan(), values, cut).bfloat16()
