"""What is particular to context parallel: kinds of attention, and the memory that it saves."""

import pytest
import torch
from torch import nn

from tests.axes.jobs import check, context, gentle_sgd, job, llama, plain, squared_error, train
from tests.axes.test_pipeline import checkpointed, unpacked, with_lora
from tests.support import jobs
from tests.support.spread import on_sizes
from tests.tensor_parallel import models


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
        watch = lambda _, __, output: kept.append(output.ne(0)[0, 0])  # noqa: E731
        model.blocks[0].outer_dropout.register_forward_hook(watch)
        train(wanted, model, optimizer, range(2))
        return jobs.weights(optimizer)

    kept = []
    jobs.assert_close(trained({"recompute": True}), trained({}))
    assert not torch.equal(*cluster.everyone.gather_objects(kept[-1]))


class RoundsAsTheSwitchSays(nn.Linear):
    """Under TF32, a GPU's kernels round differently for a whole sequence and for a part."""

    def forward(self, x):
        noise = 2**-11 * x.shape[1] if torch.backends.cuda.matmul.fp32_precision == "tf32" else 0
        return super().forward(x) * (1 + noise)


@pytest.mark.ranks(2)
def test_the_check_runs_without_tf32_and_training_with_it(cluster):
    def model():
        return nn.Sequential(*(RoundsAsTheSwitchSays(4, 4) for _ in range(2)))

    _, optimizer = jobs.compose(cluster, job(context(), model))
    x = torch.linspace(-1, 1, 48).view(2, 6, 4)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        optimizer.train_batch(x, x, squared_error)
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert optimizer.last_step.applied
