"""Decides for each forward pass what its layers skip."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.meta.skipping.findings import ALL, Findings, Form, Verdict
from metaopt.meta.skipping.inputs import Positions, read_positions
from metaopt.meta.skipping.layers import SkippingBlock, draws, keep_with_graph
from metaopt.meta.skipping.passes import PADDING, PREFIX, Pass
from metaopt.plugin import (
    Anatomy,
    Group,
    Readback,
    WrappedForward,
    entry_points,
    families,
    is_causal,
    is_rehearsal,
    modules_in,
    note_fallback,
    tensors_in,
)

_LEAST_GAIN = 1 / 16
"""The share of positions below which moving the others costs more than skipping saves."""

_FAILED = {
    PADDING: "computes padding, on which the result depends",
    PREFIX: "computes each row, since equal tokens give it other values",
}
_CHANGED = {
    PADDING: "The loss now depends on positions that the attention mask leaves out",
    PREFIX: "Rows that start with the same tokens now differ there",
}


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Those whose positions the model's tokens and its attention mask describe."""
    towers = [tower for tower in Anatomy.of(model).towers if tower.is_main]
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return list(
        dict.fromkeys(b for tower in towers[: 1 if has_decoder else None] for b in tower.blocks)
    )


class Skipper:
    """Collective to make. A frozen model has no trials, and follows a trained one like it."""

    _trained: ClassVar[weakref.WeakValueDictionary[object, Findings]] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self, model: nn.Module, toggles: Collection[str], is_frozen: bool) -> None:
        self.toggle, self.findings = " and ".join(toggles), Findings()
        self._model, self._toggles, self._is_frozen = model, toggles, is_frozen
        self._modules = modules_in(model)
        self._kind = families.attention_kernel(model), *map(type, self._modules.values())
        if not is_frozen:
            self._trained[self._kind] = self.findings
        self._running: Pass | None = None
        self._earlier = weakref.WeakSet[Pass]()
        self._gaps: dict[str, torch.Tensor] = {}
        self._dropouts = [m for m in model.modules() if "Dropout" in type(m).__name__]
        names, blocks = {m: name for name, m in self._modules.items()}, blocks_of(model)
        for index, block in enumerate(blocks):
            SkippingBlock(block, names, self, index)
        for entry in entry_points(model):
            _Entry(entry, self)
        self.skipped = self.positions = 0

    # A forward pass

    def run(self, entry: _Entry, args: Any, kwargs: Any) -> Any:
        is_nested = self._running is not None or torch_private.position_in_backward() is not None
        running = None if is_nested else self._plan(entry, args, kwargs)
        if running is None:
            return torch_private.resuming_compiler(entry.__wrapped__, args, kwargs)
        self._running = running
        self._earlier.add(running)
        watches_buffers = running.layers is None and PADDING in running.forms
        buffers = self._buffers() if watches_buffers else None
        try:
            output = torch_private.resuming_compiler(entry.__wrapped__, args, kwargs)
        finally:
            self._running, running.stop = None, torch_private.graph_position()
            if watches_buffers and buffers != self._buffers():  # They may count the padding too.
                self.findings.fail(running.forms[PADDING], ALL)
        if not torch.is_grad_enabled() and running.compares_twins:
            self._refuse(self._take_changed())
        keep_with_graph(running, output)
        return output

    def current(self, in_backward: bool = False) -> Pass | None:
        """The pass that is under way or, for a checkpoint's second run, the one that it repeats."""
        if self._running is not None or (position := torch_private.position_in_backward()) is None:
            return None if in_backward else self._running
        return next((each for each in self._earlier if each.start <= position < each.stop), None)

    def _plan(self, entry: _Entry, args: Any, kwargs: Any) -> Pass | None:
        inputs, module = entry.named(args, kwargs), entry.module
        trains = torch.is_grad_enabled() and not self._is_frozen
        # With no gradient, nothing would show that a new kind of loss reads the padding.
        is_known = trains or self._is_frozen or module.training or "labels" in inputs
        if not is_known or any(map(families.is_cache, inputs.values())):
            return None
        if torch_private.is_transforming() or is_rehearsal():
            return None
        shares = PREFIX in self._toggles and not self._draws()
        positions = read_positions(module, inputs, PADDING in self._toggles, shares)
        if positions is None:
            return None
        names = " ".join(sorted(name for name, value in inputs.items() if _has_rows(value)))
        forms = {
            toggle: Form(toggle, " ".join([names, kinds]), module.training)
            for toggle, kinds in _worth_skipping(positions).items()
        }
        found = {toggle: self._layers_for(form) for toggle, form in forms.items()}
        self.positions += positions.real.size
        start = torch_private.graph_position()
        # In a square batch, nothing would show that the rows are a tensor's first dimension.
        if trains and None in found.values() and len(set(positions.real.shape)) == 2:
            return Pass(positions, {t: forms[t] for t in forms if found[t] is None}, None, start)
        if not (allowed := {toggle: layers for toggle, layers in found.items() if layers}):
            return None
        layers = frozenset.intersection(*allowed.values())
        # A later batch may attend ahead, as a prefix does, though the trial's did not.
        compares = PREFIX in allowed and (not is_causal(module) or "token_type" in names)
        forms = {toggle: forms[toggle] for toggle in allowed}
        running = Pass(positions, forms, layers, start, compares)
        self.skipped += positions.real.size - len(running.selection(running.area).kept)
        return running

    def _layers_for(self, form: Form) -> frozenset[str] | None:
        findings = self._trained.get(self._kind) if self._is_frozen else self.findings
        known = {} if findings is None else findings.layers
        return known.get(form, known.get(form._replace(is_training=True)))

    def _draws(self) -> bool:
        if found := next(filter(draws, self._dropouts), None):
            note_fallback(self._model, PREFIX, "computes each row, since it has dropout")
        return found is not None

    def _buffers(self) -> dict[torch.Tensor, int]:
        buffers = (buffer for block in blocks_of(self._model) for buffer in block.buffers())
        return {buffer: torch_private.version(buffer) for buffer in buffers}

    # What a trial can't foresee

    def guard(self, toggle: str, gap: torch.Tensor) -> None:
        gap = gap.float().nan_to_num(0, 0)
        self._gaps[toggle] = torch.maximum(self._gaps.get(toggle, gap), gap)

    def _take_changed(self) -> list[str]:
        gaps, self._gaps = self._gaps, {}
        return [toggle for toggle, gap in gaps.items() if Readback(gap).wait() > 0]

    def settle(self, replica: Group) -> None:
        """Collective, before an update. End the trials, and refuse a gradient that is wrong."""
        seen, changed = self.findings.take_seen(), self._take_changed()
        has_seen, *flags = replica.largest([bool(seen), *(t in changed for t in _CHANGED)])
        ended = self.findings.conclude(replica.gather_objects(seen)) if has_seen else {}
        for form, layers in ended.items():
            failed = [name for name, verdict in layers.items() if verdict is Verdict.FAILS]
            for name in [ALL] if ALL in failed else failed:
                note_fallback(
                    self._modules.get(name, self._model), form.toggle, _FAILED[form.toggle]
                )
        self._refuse([toggle for toggle, flag in zip(_CHANGED, flags, strict=True) if flag])

    def _refuse(self, toggles: list[str]) -> None:
        for toggle in toggles:
            raise MetaoptError(
                f"{_CHANGED[toggle]}, which was not so in the first batches of this form. "
                f"{toggle} has skipped those positions, so the result is wrong, and no weight has "
                f"been changed by it. Set strategy.{toggle} = False."
            )


def _worth_skipping(positions: Positions) -> Mapping[str, str]:
    """The toggles that gain from this batch, each with what sets its form apart."""
    least, gains = _LEAST_GAIN * positions.real.size, {}
    if positions.padding.sum() >= least:
        gains[PADDING] = positions.kinds_of_padding
    if positions.copies.size - len(np.unique(positions.copies)) >= least:
        gains[PREFIX] = ""
    return gains


def _has_rows(value: object) -> bool:
    return any(tensor.ndim for tensor in tensors_in(value))


class _Entry(WrappedForward):
    def __init__(self, module: nn.Module, skipper: Skipper) -> None:
        self.toggle, self.skipper = skipper.toggle, skipper
        super().__init__(module)
        self.parameters: list[str] = []
        with contextlib.suppress(ValueError):  # A scripted module has no signature.
            kinds = inspect.signature(self.__wrapped__).parameters.values()
            self.parameters = [p.name for p in kinds if p.kind is p.POSITIONAL_OR_KEYWORD]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.without("skipper")

    def named(self, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = [*self.parameters, *map(str, range(len(args)))]
        given = dict(zip(names, args, strict=False)) | dict(kwargs)
        return {name: value for name, value in given.items() if value is not None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and torch_private.forbids_graph_breaks():
            return self.__wrapped__(*args, **kwargs)
        return self._run(args, kwargs)

    torch_private.starts_no_graph(__call__, recursive=False)

    @torch_private.pausing_compiler
    def _run(self, args: Any, kwargs: Any) -> Any:
        return self.skipper.run(self, args, kwargs)
