"""Inside `generating`, modules keep their whole weights ready from one call to the next."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Protocol


class Wholes(Protocol):
    """The whole weights of one module."""

    def is_current(self) -> bool:
        """Whether they still have the values of the shares."""

    def put(self) -> None:
        """Have the module hold them in the place of its parameters."""

    def take_out(self) -> None:
        """Give the module its parameters back."""

    def settle(self) -> None:
        """Write what forward has changed to the shares."""


class Ready:
    """Each module's, by its wrapper, for calls without gradients."""

    def __init__(self) -> None:
        self.wholes: dict[object, Wholes] = {}
        self.in_place: dict[object, Wholes] | None = None
        """Inside `generate`, those that stay in their modules between tokens."""

    @contextlib.contextmanager
    def staying_in_place(self) -> Iterator[None]:
        """Inside, a module's later calls have nothing left to do."""
        if self.in_place is not None:
            yield
            return
        self.in_place = {}
        try:
            yield
        finally:
            self.take_out()
            self.in_place = None

    def take_out(self) -> None:
        """Before anything that needs the parameters themselves."""
        while self.in_place:
            self.in_place.popitem()[1].take_out()

    def forget(self) -> None:
        """The shares have newer values."""
        self.take_out()
        self.wholes.clear()

    def settle(self) -> None:
        self.take_out()
        while self.wholes:
            if (wholes := self.wholes.popitem()[1]).is_current():
                wholes.settle()
