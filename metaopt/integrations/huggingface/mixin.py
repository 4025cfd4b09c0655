"""The base of what `with_metaopt` puts around a library's trainer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    _Trainer = Any  # At run time, the library's class and then ours follow it among the bases.
else:
    _Trainer = object


class Mixin(_Trainer):  # type: ignore[misc]
    """It comes before the library's class, and so can wrap methods that call no base class."""

    known_by: ClassVar[tuple[str, ...]]
    """Methods that only the trainers which need it have."""

    @classmethod
    def suits(cls, trainer: type) -> bool:
        return all(hasattr(trainer, name) for name in cls.known_by)
