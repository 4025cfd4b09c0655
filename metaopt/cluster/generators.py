"""The states of the global random generators."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_STREAM = 0x6D657461
"""The upper half of a forked stream's seed, which a generator keeps in its state."""


def generator_states(device: torch.device) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    name, keys, *rest = np.random.get_state()
    return {
        **torch_generator_states(device),
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": (name, torch.from_numpy(np.array(keys, dtype=np.int64)), *rest),
    }


def restore_generators(states: dict[str, Any], device: torch.device) -> None:
    restore_torch_generators(states, device)
    version, words, gauss = states["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    name, keys, *rest = states["numpy"]
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))


def torch_generator_states(device: torch.device) -> dict[str, Any]:
    cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {"torch": torch.get_rng_state(), "cuda": cuda}


def restore_torch_generators(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["torch"])
    if device.type == "cuda" and states["cuda"] is not None:
        torch.cuda.set_rng_state(states["cuda"], device)


def is_in_stream() -> bool:
    """Whether torch's generator is in a fork's stream, as it is again in a recomputation."""
    return torch.default_generator.initial_seed() >> 32 == _STREAM


class ForkedGenerators:
    """Gives torch's generators other streams for a while, which follow from their state now.

    Ranks whose generators are alike draw the same numbers under the same key.
    """

    def __init__(self, device: torch.device, notes_draws: bool = True) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index or 0])
        self._states = [generator.get_state() for generator in self._generators]
        self._base = zlib.crc32(self._states[0].numpy().data)
        self._seeded, self._notes_draws = self._states, notes_draws
        self.has_drawn = False
        """Whether anything drew from one of the streams. It needs `notes_draws`."""

    def seed(self, *key: int) -> None:
        """Start the stream of this key."""
        self._note_draws()
        seed = _STREAM << 32 | zlib.crc32(repr(key).encode(), self._base)
        self._seeded = [generator.manual_seed(seed).get_state() for generator in self._generators]

    @contextlib.contextmanager
    def stream(self, *key: int) -> Iterator[None]:
        """Inside, the stream of this key. Afterwards, the generators are as they were."""
        self.seed(*key)
        try:
            yield
        finally:
            self._note_draws()
            for generator, state in zip(self._generators, self._states, strict=True):
                generator.set_state(state)
            self._seeded = self._states

    def advance(self) -> None:
        """So that the next fork has other streams."""
        torch.rand((), device="cpu")

    def _note_draws(self) -> None:
        pairs = zip(self._generators, self._seeded, strict=True)
        if self._notes_draws and not self.has_drawn:
            self.has_drawn = not all(g.get_state().equal(s) for g, s in pairs)
