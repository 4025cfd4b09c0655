"""`metaopt doctor --save` on GPUs."""

from unittest import mock

import pytest

from metaopt.launch import measuring
from tests.gpu.ranks import on_own_gpus
from tests.launch.test_doctor import measuring_briefly


def measures_its_gpu(cluster):
    with measuring_briefly(), mock.patch("torch.cuda.get_device_name", return_value="NVIDIA H100"):
        hardware = measuring.measure_hardware(cluster)
    assert (hardware.device, hardware.peak_tflops["half"]) == ("cuda", 989)
    assert 0 < hardware.tflops["half"] < 989
    assert hardware.host_gbps > 0
    assert (hardware.link_gbps > 0) == (cluster.world_size > 1)


@pytest.mark.parametrize("size", [1, 2])
def test_gpus_are_measured_and_their_peak_is_the_data_sheets(size):
    on_own_gpus(size, measures_its_gpu)
