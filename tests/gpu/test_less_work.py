"""The toggles that do less work, on a GPU."""

import warnings

import pytest
import torch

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


def waits_in_a_batch(cluster):
    def count(fields):
        own = on_gpu(job(fields, lambda: axes.llama().float()))
        model, optimizer = jobs.compose(cluster, own)
        axes.train(own, model, optimizer, range(2))
        inputs = batches(model, 2, 0)[0]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                optimizer.minimize(model(**inputs).loss)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(each.message) for each in caught), optimizer

    (found, optimizer), (plain, _) = count(LESS_WORK | {"auto": True}), count({"amp": True})
    assert optimizer.stats()["skipped_positions"] > 0.1
    assert found == plain + 1


def test_the_toggles_wait_for_the_gpu_once_in_a_batch():
    on_one_gpu(1, waits_in_a_batch)
