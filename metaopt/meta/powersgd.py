"""Low-rank gradients."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from metaopt.plugin import (
    FeedbackCompressor,
    Param,
    average_tensors,
    option,
    register,
)


@register
class PowerSgd(FeedbackCompressor):
    """Sends two thin factors of each gradient matrix, and adds what they miss to the next one.

        M = g + e                           g as its first dimension by the rest
        P = mean(M·Q), made orthonormal     means are over ranks
        Q ← mean(Mᵀ·P)
        g ← P·Qᵀ,  and  e ← M − P·Qᵀ

    Vectors, and matrices that would not shrink by half, go as they are. Any optimizer will do.

        strategy.powersgd = True
        strategy.powersgd_configs = {"rank": 4, "start_step": 100}

    Vogels, Karimireddy and Jaggi, "PowerSGD: Practical Low-Rank Gradient Compression for
    Distributed Optimization".
    """

    name = "powersgd"
    order = 1

    @dataclass
    class Config:
        rank: int = option(1, "Columns of each factor.", at_least=1)
        start_step: int = option(1000, "Updates before compression begins.", at_least=0)

    config: Config

    def is_active(self) -> bool:
        return self.job.updates >= self.config.start_step

    def compress(
        self, gradients: Mapping[Param, torch.Tensor]
    ) -> dict[Param, dict[str, torch.Tensor]]:
        group = self.job.topology.collectives("data")
        matrices = {
            param: g.flatten(1) + self.memory.get(param.name, {}).get("error", 0.0)
            for param, g in gradients.items()
            if _shrinks(param.shape, self.config.rank) and not g.is_complex()
        }
        lefts = [m @ self._right_factor(param, m) for param, m in matrices.items()]
        average_tensors(group, lefts + [g for s, g in gradients.items() if s not in matrices])
        lefts = [torch.linalg.qr(p).Q for p in lefts]
        rights = [m.T @ p for m, p in zip(matrices.values(), lefts, strict=True)]
        average_tensors(group, rights)

        memory = {}
        for (param, m), p, q in zip(matrices.items(), lefts, rights, strict=True):
            product = p @ q.T
            gradients[param].copy_(product.view(param.shape))
            memory[param] = {"error": m.sub_(product), "right": q}
        return memory

    def _right_factor(self, param: Param, matrix: torch.Tensor) -> torch.Tensor:
        shape, last = (matrix.shape[1], self.config.rank), self.memory.get(param.name)
        if last is not None and last["right"].shape == shape:
            return last["right"]
        generator = torch.Generator().manual_seed(zlib.crc32(param.name.encode()))
        return torch.randn(shape, generator=generator, device="cpu").to(matrix)


def _shrinks(shape: torch.Size, rank: int) -> bool:
    return len(shape) > 1 and 2 * rank * (shape[0] + shape[1:].numel()) < shape.numel()
