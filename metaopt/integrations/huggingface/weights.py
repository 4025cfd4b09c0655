"""Says which of a trainer's models starts from which name in `weights=`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from torch import nn

from metaopt.errors import StrategyError
from metaopt.integrations.huggingface.meta_device import is_on_meta

Name: TypeAlias = str | os.PathLike[str]
Weights: TypeAlias = Name | Mapping[str, Name | Mapping[str, Name]] | None

_ARGUMENTS = ("model", "ref_model", "teacher_model")


class StartingWeights:
    """The names in `weights=`. `teachers` is the trainer's `teacher_model`: a model, or a dict."""

    def __init__(self, weights: Weights, teachers: Any = None) -> None:
        names: dict[str, Any] = {}
        if weights is not None:
            names = dict(weights) if isinstance(weights, Mapping) else {"model": weights}
        if unknown := [key for key in names if key not in _ARGUMENTS]:
            raise StrategyError(
                f"weights= has the key {unknown[0]!r}, but its keys are the trainer's arguments "
                f"{', '.join(map(repr, _ARGUMENTS))}."
            )
        self.of_model = _checked("model", names.get("model"))
        self._of_reference = _checked("ref_model", names.get("ref_model"))
        self._of_teachers = _by_teacher(names.get("teacher_model"), teachers)
        self._unclaimed = {key for key in _ARGUMENTS[1:] if names.get(key) is not None}

    @property
    def cover_reference(self) -> bool:
        return (self._of_reference or self.of_model) is not None

    def for_reference(self, reference: nn.Module) -> Name | None:
        """One that has values keeps them, unless it is named."""
        self._unclaimed.discard("ref_model")
        if not is_on_meta(reference):
            return self._of_reference
        if not self.cover_reference:
            raise StrategyError(
                "The reference model is on the meta device, where it has no values. Give the "
                "trainer weights=, which it then starts from as the trained model does."
            )
        return self._of_reference or self.of_model

    def for_other(self, model: nn.Module) -> Name | None:
        """For a teacher or a reward model."""
        if model in self._of_teachers:
            self._unclaimed.discard("teacher_model")
        elif is_on_meta(model):
            raise StrategyError(
                f"The {type(model).__name__} that is to serve as a teacher or a reward model is on "
                "the meta device, and weights= has no name for it. Name a teacher's with "
                "weights={'model': ..., 'teacher_model': ...}. Load a reward model with "
                "from_pretrained, or with metaopt.compose(model, None, strategy, weights=...)."
            )
        return self._of_teachers.get(model)

    def require_claimed(self) -> None:
        """Once the trainer is built, every name has found its model."""
        if self._unclaimed:
            raise StrategyError(
                f"weights= has a name for {min(self._unclaimed)!r}, but this trainer has no such "
                "model to load it into. TRL keeps no reference beside an adapter or at beta=0, and "
                "a model that you have composed keeps its weights."
            )


def argument(trainer: type, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What the constructor of `trainer` gets for `name`, by keyword or by position."""
    if name in kwargs:
        return kwargs[name]
    for base in trainer.__mro__[:-1]:
        parameters = list(inspect.signature(base.__init__).parameters)[1:]  # type: ignore[misc]
        if name in parameters:
            return args[index] if (index := parameters.index(name)) < len(args) else None
    return None


def _checked(key: str, name: Any) -> Name | None:
    if not (name is None or isinstance(name, str | os.PathLike)):
        raise StrategyError(
            f"weights= needs a file, a folder or a name on the hub for {key!r}, but got "
            f"{name!r:.80}."
        )
    return name


def _by_teacher(names: Any, teachers: Any) -> dict[nn.Module, Name | None]:
    """Several teachers come as a dict, and their names as one with the same keys."""
    if names is None:
        return {}
    pairs: list[tuple[Any, Any]] = [(teachers, names)]
    if isinstance(names, Mapping) and isinstance(teachers, Mapping):
        pairs = [(teachers.get(key), name) for key, name in names.items()]
    if not all(isinstance(teacher, nn.Module) for teacher, _ in pairs):
        raise StrategyError(
            "weights= has a name for 'teacher_model', so that argument must be a model, which may "
            "be on the meta device. For a dict of teachers, give a dict of names with their keys."
        )
    return {teacher: _checked("teacher_model", name) for teacher, name in pairs}
