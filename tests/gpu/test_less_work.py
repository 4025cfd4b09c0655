"""The toggles that do less work, on a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.axes import jobs as axes
from tests.gpu.ranks import on_gpu, on_one_gpu
from tests.gpu.test_axes import check
from tests.less_work.jobs import LESS_WORK, batches, job
from tests.support import jobs
from tests.support.jobs import toggle

pytest.importorskip("transformers")

CASES = {
    "stage 3": axes.STAGES["stage3"] | toggle("recompute", slices=2),
    "offload": toggle("recompute", offload=True),
    "selective offload": toggle("recompute", offload=True, policy="selective"),
    "context": axes.context(),
    "auto": {"auto": True, "amp": False, "memory_gb": 0.001},
}


@pytest.mark.parametrize("name", CASES)
def test_less_work_equals_the_oracle(name):
    on_one_gpu(2, check, job=job(LESS_WORK | CASES[name]))


class Waits(TorchDispatchMode):
    """Lists the operations that wait until the GPU has nothing to do."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return operation(*args, **kwargs or {})
        except RuntimeError as error:
            if "synchroniz" not in str(error):
                raise
            self.operations.append(operation)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return operation(*args, **kwargs or {})


def waits_in_a_batch(cluster):
    def count(fields):
        own = on_gpu(job(fields, lambda: axes.llama().float()))
        model, optimizer = jobs.compose(cluster, own)
        axes.train(own, model, optimizer, range(2))
        inputs = batches(model, 2, 0)[0]
        with Waits() as waits:
            optimizer.minimize(model(**inputs).loss)
        return waits.operations, optimizer

    (found, optimizer), (plain, _) = count(LESS_WORK | {"auto": True}), count({"amp": True})
    assert optimizer.stats()["skipped_positions"] > 0.1
    assert len(found) == len(plain) + 1, (found, plain)


def test_the_toggles_wait_for_the_gpu_once_in_a_batch():
    on_one_gpu(1, waits_in_a_batch)
