"""Fake quantisation against torchao's own recipe, and the model that comes of it."""

import copy

import pytest
import torch
from torch import nn

import metaopt
from tests.axes import jobs as axes
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, toggle

COMPILE = toggle("compile", backend="eager")


def mlp():
    return jobs.mlp().float()


def test_it_computes_what_torchaos_layers_do():
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    model, x = mlp(), torch.randn(6, 5)
    inputs = IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    weights = IntxFakeQuantizeConfig(torch.int4, "per_channel")
    theirs, plain = copy.deepcopy(model), model(x)
    quantize_(theirs, QATConfig(activation_config=inputs, weight_config=weights, step="prepare"))
    strategy = metaopt.DistributedStrategy(**toggle("qat", weight_bits=4))
    metaopt.compose(model, jobs.sgd(model), strategy)
    assert torch.equal(model(x), theirs(x))
    assert not torch.allclose(model(x), plain, atol=1e-3)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("engine", ["stage1", "stage3"])
@pytest.mark.parametrize("activation_bits", [8, None])
def test_the_quantised_copy_computes_what_was_trained(cluster, engine, activation_bits):
    jobs.reset_compiler()
    fields = toggle("qat", weight_bits=4, activation_bits=activation_bits, exclude=["4"])
    job = Job(fields | ENGINES[engine] | {"recompute": True} | COMPILE, mlp)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(2))
    quantised, x = metaopt.quantize(model), jobs.batch(0, 0)[0].float()
    jobs.assert_close(quantised(x), model(x), 1e-6)
    assert -8 <= quantised[0].weight.qdata.min() < quantised[0].weight.qdata.max() <= 7
    assert type(quantised[4].weight) is nn.Parameter
    assert not any("forward" in vars(module) for module in quantised.modules())
    jobs.train(cluster, job, model, optimizer, range(1))


def llama():
    return axes.llama().float()


@pytest.mark.ranks(2)
def test_a_pipeline_in_half_precision_gives_a_whole_model(cluster):
    fields = axes.axes(axes.llama, "pipeline") | toggle("qat") | toggle("amp", mode="master")
    model, _ = jobs.compose(cluster, axes.job(fields, llama))
    torch.manual_seed(0)
    tokens, plain = torch.arange(8)[None], llama()
    found, expected = (m(tokens).logits for m in (metaopt.quantize(model), plain))
    assert 0 < (found - expected).norm() < 0.05 * expected.norm()


def test_quantize_needs_the_toggle():
    with pytest.raises(metaopt.MetaoptError, match=r"strategy\.qat = True"):
        metaopt.quantize(mlp())
