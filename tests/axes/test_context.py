"""What is particular to context parallel: kinds of attention, and the memory that it saves."""

import pytest
import torch
from torch import nn

import metaopt
from metaopt.plugin import local_of
from tests.axes.jobs import (
    batch,
    check,
    context,
    gentle_sgd,
    job,
    llama,
    plain,
    squared_error,
    train,
)
from tests.axes.test_mixes import llama4
from tests.axes.test_pipeline import checkpointed, unpacked, with_lora
from tests.support import jobs
from tests.support.spread import on_sizes
from tests.tensor_parallel import models
from tests.zoo import oracle


def eager():
    return llama(attn_implementation="eager", use_cache=True)


def with_sinks_and_windows():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 6, "vocab_size": 12, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 4, "sliding_window": 3}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "eager"}
    config = transformers.GptOssConfig(initializer_range=0.2, **sizes, **heads, **experts)
    return transformers.GptOssForCausalLM(config).double()


@on_sizes(
    ["model"],
    [
        (size, model.__name__, model)
        for size, model in [
            *((2, models.gpt2), (2, models.bert), (3, eager), (3, with_sinks_and_windows)),
            *((3, with_lora), (2, checkpointed)),
        ]
    ],
)
def test_models_of_other_libraries(cluster, model):
    check(cluster, job(context(cluster.world_size), model, batches=unpacked, optimizer=gentle_sgd))


class Encoder(nn.Module):
    """Its own code reads each block's output, between the blocks."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer
        self.layers = nn.ModuleList(layer(4, 2, 6, 0.0, batch_first=True) for _ in range(3))

    def forward(self, x):
        mask, pooled = nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype), 0
        for layer in self.layers:
            x = layer(x, mask)
            pooled = pooled + x.mean(1)
        return pooled


@pytest.mark.ranks(2, 3)
def test_torchs_layers_on_sequences_down_to_one_position(cluster):
    def batches(model, step, data_rank):
        x = torch.randn(3, 7 - 3 * step, 4, generator=torch.Generator().manual_seed(step)).double()
        return x, x[:, 0], squared_error

    check(cluster, job(context(cluster.world_size), lambda: Encoder().double(), batches=batches))


@pytest.mark.ranks(2)
def test_a_rank_keeps_little_more_than_half_of_the_activations(cluster):
    def saved_bytes(strategy):
        model, optimizer = jobs.compose(cluster, job(strategy, lambda: llama(vocab_size=200)))
        ids, sizes = torch.ones(1, 1024, dtype=torch.long), {}
        weights = {p.untyped_storage().data_ptr() for p in model.parameters()}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            optimizer.train_batch({"input_ids": ids, "labels": ids})
        return sum(size for address, size in sizes.items() if address not in weights)

    assert saved_bytes(context()) <= 0.6 * saved_bytes({})


@pytest.mark.ranks(2)
def test_each_rank_drops_other_features_and_recompute_drops_the_same(cluster):
    def trained(more):
        wanted = job(context() | more, lambda: plain(dropout=0.5), steps=2)
        model, optimizer = jobs.compose(cluster, wanted)
        watch = lambda _, __, output: kept.append(local_of(output).ne(0)[0, 0])  # noqa: E731
        model.blocks[0].outer_dropout.register_forward_hook(watch)
        train(wanted, model, optimizer, range(2))
        return jobs.weights(optimizer)

    kept = []
    jobs.assert_close(trained({"recompute": True}), trained({}))
    assert not torch.equal(*cluster.everyone.gather_objects(kept[-1]))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("heads", [2, 4])
def test_the_degree_need_not_divide_the_heads(cluster, heads):
    check(cluster, job(context(3), lambda: llama(num_attention_heads=heads)))


@pytest.mark.ranks(2, 3)
def test_a_convolution_in_bfloat16_sees_the_positions_before_the_cut(cluster):
    inputs, *_ = oracle.batch("causal/lfm2", whole := oracle.build("causal/lfm2"), 0, 0)
    strategy = metaopt.DistributedStrategy(**context(cluster.world_size), amp=True)
    model = oracle.build("causal/lfm2")
    model, optimizer = metaopt.compose(model, jobs.sgd(model), strategy)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = whole(**inputs).logits.float()
    gaps = (model(**inputs).logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert gaps.max() < 2**-6
    assert "gathers the input of" in str(optimizer.plan)


@pytest.mark.ranks(2, 3)
def test_a_scale_that_sets_in_only_at_a_later_and_longer_batch(cluster):
    def growing(model, step, data_rank):
        ids = torch.randint(12, (2, 4 + 6 * step), generator=torch.Generator().manual_seed(step))
        return {"input_ids": ids, "labels": ids}, None, None

    def model():
        return llama4(floor_scale=6, attn_scale=0.5, no_rope_layers=[0, 1], initializer_range=0.3)

    check(cluster, job(context(cluster.world_size), model, batches=growing, optimizer=gentle_sgd))


@pytest.mark.ranks(2, 3)
def test_the_models_own_checkpoints_under_a_hook_that_moves_saved_tensors(cluster):
    wanted = job(context(cluster.world_size), checkpointed, batches=unpacked, optimizer=gentle_sgd)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        check(cluster, wanted)


class WithLoss(nn.Linear):
    def forward(self, x):
        x = super().forward(x).tanh()
        return x, x.mean(1).square().mean()


class Losses(nn.Sequential):
    def forward(self, x):
        total = 0
        for block in self:
            x, loss = block(x)
            total = total + loss
        return x + total


def sequences(model, step, data_rank):
    x = torch.randn(3, 5 + step, 4, generator=torch.Generator().manual_seed(step)).double()
    return x, x.flip(1), squared_error


@pytest.mark.ranks(2, 3)
def test_a_block_that_returns_a_mean_over_each_sequence(cluster):
    def model():
        return Losses(WithLoss(4, 4), WithLoss(4, 4)).double()

    check(cluster, job(context(cluster.world_size), model, batches=sequences))


class StochasticDepth(nn.Linear):
    def forward(self, x):
        return x + super().forward(x) * x.new_empty(len(x), 1, 1).bernoulli_(0.5)


@pytest.mark.ranks(2, 3)
def test_a_row_skips_a_block_at_all_of_its_positions_or_at_none(cluster):
    def blocks():
        return nn.Sequential(StochasticDepth(4, 4), StochasticDepth(4, 4))

    model, _ = jobs.compose(cluster, job(context(cluster.world_size), blocks))
    output = model(torch.ones(64, 6, 4))
    jobs.assert_close(output, output[:, :1].expand_as(output), 1e-6)
    assert len(output[:, 0, 0].mul(1000).round().unique()) == 4


@pytest.mark.ranks(2)
def test_a_kernel_such_as_flash_attention_gets_plain_tensors_with_some_of_the_heads(cluster):
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def kernel(module, query, *args, **kwargs):
        seen.add((type(query), query.shape[1]))
        return sdpa_attention_forward(module, query, *args, **kwargs)

    def model():
        (made := llama()).config._attn_implementation_internal = "like_flash"
        return made

    def dense(model, step, data_rank):
        return batch(model, 3 * step, data_rank)

    seen = set()
    AttentionInterface.register("like_flash", kernel)
    check(cluster, job(context(), model, batches=dense))
    assert seen - {(torch.Tensor, 12)} == {(torch.Tensor, 6)}  # The oracle has all 12.
