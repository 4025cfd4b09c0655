"""Accelerate keeps its settings for the whole process, which here runs many tests."""

import contextlib
import os
from unittest import mock

from accelerate.state import AcceleratorState, GradientState, PartialState

from metaopt.integrations.accelerate import Accelerator
from tests.integrations.plain import strategy


def reset():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@contextlib.contextmanager
def fresh_state():
    reset()
    with mock.patch.dict(os.environ), mock.patch.object(PartialState, "destroy_process_group"):
        try:
            yield
        finally:
            reset()


def accelerator_for(ours=None, **arguments):
    """One of ours, under `fresh_state`."""
    reset()
    return Accelerator(strategy=ours or strategy(), **arguments)
