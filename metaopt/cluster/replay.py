"""A rank that has run out of data repeats a batch, so that it joins the others' collectives."""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import nn

from metaopt.cluster.generators import restore_torch_generators, torch_generator_states


class Replay:
    """Knows whether a batch is being repeated, and undoes its effect on buffers and generators."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.models: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        """Each with whether its forward draws from generators of its own."""
        self.active = False
        self._saved: list[tuple[nn.Module, str, torch.Tensor, torch.Tensor]] = []

    def begin(self) -> None:
        self.active = True
        self._generators = torch_generator_states(self._device)
        self._saved = [
            (module, name, buffer, buffer.clone())
            for model in self.models
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def end(self) -> None:
        with torch.inference_mode():  # The one mode that may write to a tensor of any origin.
            for module, name, buffer, value in self._saved:
                # A buffer of another shape is a cache that grew, and its owner knows its length.
                if getattr(getattr(module, name), "shape", None) == value.shape:
                    # Through `.data`, since a graph that saved the buffer may not have run yet.
                    buffer.data.copy_(value)
                    setattr(module, name, buffer)
        # What dropout draws depends on the batch, and a resumed rank may repeat another one.
        # Python's and NumPy's generators go on, since ranks may rely on drawing alike from them.
        # So do torch's, if the ranks have them in common and the model draws from others.
        if not any(self.models.values()):
            restore_torch_generators(self._generators, self._device)
        self.active, self._saved = False, []

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, buffers are as they were before the repeat, and changes to them are kept."""
        was_active = self.active
        if was_active:
            self.end()
        try:
            yield
        finally:
            if was_active:
                self.begin()
