"""A member of the compression tier, which works at every stage.

metaopt.register(Float8Gradients)
strategy.float8_gradients = True
"""

from dataclasses import dataclass

import torch

from metaopt import plugin


class Float8Gradients(plugin.CompressionTier):
    """Each rank's term of the gradient travels in one byte: a sign, 5 bits of exponent and 2 more.

    The format has inf and NaN, so a window that overflows it is skipped like any other overflow.
    """

    name = "float8_gradients"
    edits_gradient = False

    @dataclass
    class Config:
        scale: float = plugin.option(256.0, "Keeps small values from rounding to 0.", above=0)

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        scale: float = self.config.scale
        return (values * scale).to(torch.float8_e5m2).view(torch.uint8)  # gloo has no float8.

    def decode(self, message: torch.Tensor, numel: int) -> torch.Tensor:
        scale: float = self.config.scale
        return message.view(torch.float8_e5m2).float() / scale
