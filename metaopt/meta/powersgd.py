"""Low-rank gradients."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from metaopt.comm.tensors import average_tensors
from metaopt.options.typed import option
from metaopt.parameters.table import Slot
from metaopt.plugin.context import Context
from metaopt.plugin.footprint import Footprint
from metaopt.plugin.registry import register
from metaopt.plugin.tiers.compression import FeedbackCompressor, Memory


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

    @classmethod
    def estimate(cls, footprint: Footprint, context: Context) -> None:
        rank, shapes = cls.config_in(context).rank, context.parameter_shapes.values()
        factored = [shape for shape in shapes if _shrinks(shape, rank)]
        whole = sum(shape.numel() for shape in factored)
        factors = sum(rank * (shape[0] + shape[1:].numel()) for shape in factored)
        footprint.compress(kept=whole, summed=footprint.elements - whole + factors)

    def is_active(self) -> bool:
        return self._run.updates >= self.config.start_step

    def compress(self, gradients: Mapping[Slot, torch.Tensor]) -> dict[Slot, Memory]:
        matrices = {
            slot: g.flatten(1) + self.memory.get(slot.name, {}).get("error", 0.0)
            for slot, g in gradients.items()
            if _shrinks(slot.shape, self.config.rank) and not g.is_complex()
        }
        lefts = [m @ self._right_factor(slot, m) for slot, m in matrices.items()]
        average_tensors(self.group, lefts + [g for s, g in gradients.items() if s not in matrices])
        lefts = [torch.linalg.qr(p).Q for p in lefts]
        rights = [m.T @ p for m, p in zip(matrices.values(), lefts, strict=True)]
        average_tensors(self.group, rights)

        memory = {}
        for (slot, m), p, q in zip(matrices.items(), lefts, rights, strict=True):
            product = p @ q.T
            gradients[slot].copy_(product.view(slot.shape))
            memory[slot] = {"error": m.sub_(product), "right": q}
        return memory

    def _right_factor(self, slot: Slot, matrix: torch.Tensor) -> torch.Tensor:
        shape, last = (matrix.shape[1], self.config.rank), self.memory.get(slot.name)
        if last is not None and last["right"].shape == shape:
            return last["right"]
        generator = torch.Generator().manual_seed(zlib.crc32(slot.name.encode()))
        return torch.randn(shape, generator=generator, device="cpu").to(matrix)


def _shrinks(shape: torch.Size, rank: int) -> bool:
    return len(shape) > 1 and 2 * rank * (shape[0] + shape[1:].numel()) < shape.numel()
