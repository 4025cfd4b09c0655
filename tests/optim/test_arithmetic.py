import contextlib

import pytest
import torch

from metaopt import torch_private
from metaopt.optim.lars import momentum_step
from metaopt.optim.norms import squared_norms
from metaopt.optim.on_device import scale_each
from tests.support.measure import on_accelerator_path


@pytest.mark.parametrize("size", [0, 5, 4096 * 5, 10_000_019])
def test_a_float32_norm_is_accurate_at_any_size(size):
    tensor = torch.randn(size, generator=torch.Generator().manual_seed(0))
    exact = tensor.double().square().sum().item()
    assert squared_norms([tensor], tensor.device).item() == pytest.approx(exact, rel=2e-6)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1.0, 1e6, 1e15])
def test_every_form_of_the_momentum_step_follows_the_formula(foreach, dtype, size):
    torch.manual_seed(0)
    w, g, v = torch.randn(3, 3, 37, dtype=dtype)
    rates, momenta, decays = torch.tensor([[0.1, 0.2, 0.3], [0.9, 0, 0.5], [0.25, 0, 0.5]]).double()
    g, rates = g * size, rates / size
    velocity = momenta[:, None] * v + rates[:, None] * (g + decays[:, None] * w)
    weight = w - velocity
    lists = list(w), list(g), list(v)
    with on_accelerator_path() if foreach else contextlib.nullcontext():
        momentum_step(*lists, rates=rates, momenta=momenta.tolist(), decays=decays.tolist())
    torch.testing.assert_close((w, v), (weight.to(dtype), velocity.to(dtype)))


def test_the_norms_that_a_gpu_uses():
    assert torch_private.norms([torch.tensor([3.0, 4.0]), torch.zeros(0)]) == [5, 0]


def test_each_tensor_is_scaled_by_its_own_factor():
    tensors = [torch.randn(3, 4).t(), torch.randn(2**21), torch.randn(0), torch.randn(5).double()]
    tensors += [torch.randn(()), torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)]
    factors = torch.arange(2.0, 8.0, dtype=torch.float64)
    expected = [tensor * factor for tensor, factor in zip(tensors, factors.tolist(), strict=True)]
    scale_each(tensors, factors)
    assert all(map(torch.equal, tensors, expected))
