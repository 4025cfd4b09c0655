"""Puts stand-ins in `.grad`, and notices what the script has done there."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Set

import torch

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.parameters.table import Param, ParameterTable
from metaopt.reduce.final_gradient import FinalGradient
from metaopt.reduce.grad_tensor import GradientOwner, GradTensor, Source
from metaopt.reduce.own_gradient import WatchedGradient, was_edited


class GradGuard:
    """Keeps the `.grad` of one table's parameters."""

    def __init__(self, table: ParameterTable) -> None:
        self._table = table
        self.stand_ins: dict[Param, GradTensor] = {}
        """Those that were put in `.grad`. The script may have taken them out since."""
        self.held: dict[Param, torch.Tensor] = {}
        """This rank's own gradients that wait behind stand-ins, and are in no sum yet."""
        self._spare: dict[Param, GradTensor] | None = {}
        """Stand-ins to use again, for as long as the script has never read one."""

    @torch_private.never_compiled
    def __del__(self) -> None:
        self.remove()  # Or they would swallow what a later optimizer is to see.

    def present(self, stamped: Set[Param], may_be_edited: bool) -> list[torch.Tensor]:
        """This rank's own gradients in `.grad`. Autograd has made those of `stamped`."""
        present = []
        for param in self._table.params:
            if param.trainable and (gradient := param.tensor.grad) is not None:
                if isinstance(gradient, GradTensor):
                    gradient = param.tensor.grad = _own_copy(param, gradient)
                elif not may_be_edited and was_edited(gradient, param in stamped):
                    raise MetaoptError(
                        f"The gradient of {param.name} was changed while it was only this rank's "
                        "own, as it is under no_sync(), under create_graph=True, or if two "
                        "composed optimizers hold the parameter. Edit it after an ordinary "
                        "backward pass, or clip with strategy.gradient_clip."
                    )
                if type(gradient) is WatchedGradient:
                    gradient.__class__ = torch.Tensor  # type: ignore[assignment]
                present.append(gradient)
        return present

    def hold(self) -> None:
        """Take this rank's own gradients out of `.grad`."""
        for param in self._table.params:
            if (gradient := param.tensor.grad) is not None:
                self.held[param], param.tensor.grad = gradient, None

    def place(self, params: Iterable[Param], owner: GradientOwner, reuse: bool) -> None:
        spare, window = self._spare if reuse and self._spare is not None else {}, owner.closed
        for param in params:
            tensor, stand_in = param.tensor, spare.get(param)
            if stand_in is None or (param.placement.shards > 1 and stand_in.shape != tensor.shape):
                stand_in = spare[param] = GradTensor.of(Source(param, owner), tensor)
            source = stand_in.source
            source.is_gone = source.is_zeroed = False
            source.window = window
            tensor.grad = self.stand_ins[param] = stand_in

    def keep_only(self, used: Set[Param]) -> None:
        """As in one process, a parameter that no rank has used has no gradient."""
        self._spare = None
        for param in self.stand_ins.keys() - used:
            if self._is_in_place(param):
                param.tensor.grad = None
            del self.stand_ins[param]

    def are_untouched(self) -> bool:
        """The usual case, found in one quick pass: there are no `changes`, and none is `zeroed`."""
        stand_in_of = self.stand_ins.get
        return all(
            (found := param.tensor.grad) is stand_in_of(param)
            and not (found is not None and found.source.is_zeroed)
            for param in self._table.params
        )

    def changes(self, arrived: Param | None) -> dict[Param, torch.Tensor | None]:
        """What the script has put in `.grad` in the place of stand-ins, or beside them.

        Autograd has just added to the `.grad` of `arrived`, so what is there counts as its own.
        """
        changes: dict[Param, torch.Tensor | None] = {}
        for param in self._table.params:
            if param in self.stand_ins:
                if not self._is_in_place(param):
                    changes[param] = None if param is arrived else param.tensor.grad
            elif param.trainable and param is not arrived and param.tensor.grad is not None:
                changes[param] = param.tensor.grad
        return changes

    def zeroed(self) -> set[Param]:
        return {param for param, each in self.stand_ins.items() if each.source.is_zeroed}

    def has_further_gradient(self, stamped: Set[Param]) -> bool:
        """Whether a plain backward pass has left values in `.grad` since stand-ins were placed."""
        for gradient in (param.tensor.grad for param in stamped):
            if isinstance(gradient, GradTensor):
                if gradient.source.incoming is not None:
                    return True
            elif gradient is not None and gradient.any():
                return True
        return False

    @contextlib.contextmanager
    def showing(self, gradients: dict[Param, torch.Tensor]) -> Iterator[None]:
        """Inside, `.grad` has only these, which are taken out of the dict."""
        shown = {param: param.tensor.grad for param in self._table.params}
        for param in shown:
            param.tensor.grad = gradients.pop(param, None)
        yield
        for param, gradient in shown.items():
            param.tensor.grad = gradient

    def clear(self) -> None:
        self.remove()
        for param in self._table.params:
            param.tensor.grad = None

    def remove(self, final: FinalGradient | None = None) -> None:
        """Leave in `.grad` only this rank's own gradients.

        A stand-in that the script still holds gets a copy of its values, if those are known.
        """
        self._take_out()
        sources = [weakref.ref(each.source) for each in self.stand_ins.values()] if final else []
        self.stand_ins, self.held = {}, {}
        for source in filter(None, (reference() for reference in sources)):
            assert final is not None
            source.own, source.is_gone = final.values(source.param).clone(), False

    def _take_out(self) -> None:
        for param, stand_in in self.stand_ins.items():
            source = stand_in.source
            source.is_gone = True
            if param.tensor.grad is stand_in or self._is_in_place(param):
                own = self.held.get(param) if self.held else None
                if source.incoming is not None:
                    own = source.incoming if own is None else own.add_(source.incoming)
                param.tensor.grad, source.incoming = own, None

    def _is_in_place(self, param: Param) -> bool:
        found, stand_in = param.tensor.grad, self.stand_ins[param]
        return found is stand_in or (
            isinstance(found, GradTensor)
            and found.source is stand_in.source
            and found.view_of_source is None
        )


def _own_copy(param: Param, gradient: GradTensor) -> torch.Tensor:
    """Collective where it is partial. For a gradient that the script has kept and put back."""
    if gradient.source.own is None and not gradient.source.is_gone:
        raise MetaoptError(
            f"Another composed optimizer has taken the gradient of {param.name}, and has not had "
            "its step() yet."
        )
    return gradient.clone()
