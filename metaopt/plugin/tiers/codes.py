"""A block's change in 8 or 4 bits, with a scale for each 256 values of a whole tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F

from metaopt.parameters.placement import Placement
from metaopt.parameters.shard import Piece
from metaopt.parameters.table import Param

BLOCK = 256
BITS = {"int8": 8, "int4": 4}

_SIZES = (0, *(2.0**-k for k in range(6, -1, -1)))
"""What three bits can say, as shares of the scale. The fourth is the sign."""


def encode(shares: torch.Tensor, bits: int) -> torch.Tensor:
    """Bytes, for values from -1 to 1. Each goes to the nearest code."""
    if bits == 8:
        return (shares * 127).round_().to(torch.int8).view(torch.uint8)
    sizes = shares.new_tensor(_SIZES)
    codes = torch.bucketize(shares.abs(), (sizes[1:] + sizes[:-1]) / 2, out_int32=True)
    low, high = F.pad(codes.add_(shares < 0, alpha=8).byte(), (0, len(codes) % 2)).view(2, -1)
    return torch.add(low, high, alpha=16)


def decode(codes: torch.Tensor, bits: int, like: torch.Tensor) -> torch.Tensor:
    if bits == 8:
        return codes.view(torch.int8).to(like.dtype).div_(127)
    values = like.new_tensor([*_SIZES, *(-size for size in _SIZES)])
    return values.index_select(0, torch.cat([codes & 15, codes >> 4])[: len(like)].int())


def first_blocks(params: Sequence[Param]) -> tuple[dict[str, int], int]:
    """Each parameter's place in a table with an entry for every block, and the table's length."""
    places, length = {}, 1  # Entry 0 is for padding.
    for param in params:
        places[param.name], length = length, length + -(-param.shape.numel() // BLOCK)
    return places, length


class Runs:
    """A flat share of some parameters, as runs of elements that lie in one block."""

    def __init__(
        self,
        share: torch.Tensor,
        pieces: Sequence[Piece],
        placements: Mapping[str, Placement],
        first_blocks: Mapping[str, int],
    ) -> None:
        blocks = [_blocks_of(placements[p.name], p.part) + first_blocks[p.name] for p in pieces]
        blocks.append(
            torch.zeros(len(share) - sum(map(len, blocks)), dtype=torch.long, device="cpu")
        )
        runs = torch.cat(blocks).unique_consecutive(return_counts=True)
        self.blocks, self._lengths = (each.to(share.device) for each in runs)
        self._size = len(share)

    def note_largest(self, share: torch.Tensor, table: torch.Tensor) -> None:
        if len(share):
            largest = torch.segment_reduce(share.abs().float(), "max", lengths=self._lengths)
            table.scatter_reduce_(0, self.blocks, largest, "amax")

    def for_elements(self, values: torch.Tensor) -> torch.Tensor:
        return values.repeat_interleave(self._lengths, output_size=self._size)


def _blocks_of(placement: Placement, part: range) -> torch.Tensor:
    """Blocks run through a whole tensor in the order of its memory."""
    if placement.split is None:
        return torch.arange(part.start, part.stop, device="cpu") // BLOCK
    whole = torch.arange(placement.shape.numel(), device="cpu").view(placement.shape)
    return placement.cut(whole, part) // BLOCK
