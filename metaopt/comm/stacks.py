"""Where a rank's main thread stands, in the few frames that help to find the line."""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

_METAOPT = f"{Path(__file__).parents[1]}{os.sep}"
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_PYTHON = f"{sysconfig.get_path('stdlib')}{os.sep}"
_C10D = os.path.join(_TORCH, "distributed", "distributed_c10d.py")
_C10D_WRAPPER = os.path.join(_TORCH, "distributed", "c10d_logger.py")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f'File "{self.file}", line {self.line}, in {self.function}'

    @property
    def is_installed(self) -> bool:
        return f"-packages{os.sep}" in self.file  # In site-packages or dist-packages.

    @property
    def is_of_python(self) -> bool:
        return self.file.startswith(("<frozen", _PYTHON)) and not self.is_installed

    @property
    def is_of_program(self) -> bool:
        """Whether it is of the script, or of a library that is built on torch."""
        return not (self.is_of_python or self.file.startswith((_METAOPT, _TORCH)))


def main_stack() -> list[Frame]:
    """From the outermost frame in. Backward on a GPU goes on in a thread of autograd's."""
    frames = sys._current_frames()
    main = frames.get(threading.main_thread().ident or 0)
    stack = _stack_of(main)
    if main is not None and main.f_globals.get("__name__") == "torch.autograd.graph":
        others = (_stack_of(frame) for frame in frames.values() if frame is not main)
        # A thread that Python has started begins in the module `threading`.
        stack += next((each for each in others if each[0].file != threading.__file__), [])
    return stack


def recorded_stack(frames: Iterable[Mapping[str, Any]]) -> list[Frame]:
    """From the frames of an entry in torch's flight recorder."""
    return [Frame(each["filename"], each["line"], each["name"]) for each in frames][::-1]


def shortened(stack: Sequence[Frame]) -> list[str]:
    """The last frames of the script and of its libraries, and the innermost outside Python's."""
    places = [place for place, frame in enumerate(stack) if not frame.is_of_python]
    of_program = [place for place in places if stack[place].is_of_program]
    of_script = [place for place in of_program if not stack[place].is_installed]
    return [
        str(stack[place]) for place in sorted({*of_script[-3:], *of_program[-2:], *places[-1:]})
    ]


def ends_in_own_collective(stack: Sequence[Frame]) -> bool:
    """Whether the program has called `torch.distributed` itself, and not through metaopt."""
    return (
        (caller := _caller(stack)) is not None and caller.is_of_program and stack[-1].file == _C10D
    )


def ends_in_metaopt(stack: Sequence[Frame]) -> bool:
    """Whether it ends in metaopt's code, or in a call of `torch.distributed` from there."""
    return (caller := _caller(stack)) is not None and caller.file.startswith(_METAOPT)


def _caller(stack: Sequence[Frame]) -> Frame | None:
    return next((each for each in reversed(stack) if each.file not in (_C10D, _C10D_WRAPPER)), None)


def _stack_of(frame: FrameType | None) -> list[Frame]:
    stack = []
    while frame is not None:
        stack.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_qualname))
        frame = frame.f_back
    return stack[::-1]
