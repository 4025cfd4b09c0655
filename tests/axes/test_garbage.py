"""A step frees its tensors as it goes, and leaves none for the garbage collector."""

import gc

import pytest
import torch

from tests.axes.jobs import STAGES, axes, batch, job, mixtral
from tests.support import jobs
from tests.support.jobs import toggle


@pytest.mark.ranks(2)
@pytest.mark.parametrize("axis", ["tensor", "context", "expert", "pipeline", None])
def test_no_tensor_is_left_in_a_reference_cycle(cluster, axis):
    fields = (axes(mixtral, axis) if axis else STAGES["stage3"]) | toggle("recompute")
    model, optimizer = jobs.compose(cluster, job(fields, mixtral))
    inputs, *_ = batch(model, 1, optimizer.topology.data_rank)

    def step():
        optimizer.train_batch(inputs)
        optimizer.step()

    step()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step()
        gc.collect()
        left = [tuple(each.shape) for each in gc.garbage if isinstance(each, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not left
