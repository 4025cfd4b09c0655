import pytest
import torch
from torch import nn

import metaopt
from tests.checkpoint.test_resume import check_stops
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, toggle


def stateful():
    def block():
        linear = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))
        return nn.Sequential(linear, nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Tanh())

    return nn.Sequential(block(), block(), block(), nn.Linear(5, 3)).double()


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2))


def ending(cluster, job):
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(3))
    return metaopt.full_state_dict(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("checkpoints", [[], ["1"], [nn.BatchNorm1d], [""]], ids=str)
@pytest.mark.parametrize("engine", ["data_parallel", "stage3"])
def test_weights_and_statistics_are_identical_with_dropout(cluster, engine, checkpoints):
    fields = ENGINES[engine] | toggle("recompute", checkpoints=checkpoints)
    found = ending(cluster, Job(fields, stateful))
    jobs.assert_close(found, ending(cluster, Job(ENGINES[engine], stateful)), 0)
    assert found["1.1.num_batches_tracked"] == 3


@pytest.mark.ranks(2)
def test_a_hugging_face_model_that_would_fill_a_cache(cluster):
    def loss(model, step, rank):
        tokens = torch.randint(9, (2, 6))
        return model(tokens, labels=tokens).loss, 1

    ends = [ending(cluster, Job({"recompute": on}, gpt2, loss=loss)) for on in (True, False)]
    jobs.assert_close(*ends, 0)


@pytest.mark.ranks(1)
def test_it_saves_far_fewer_activations(cluster):
    def transformer():
        layers = [nn.TransformerEncoderLayer(24, 6, 96, 0.0, batch_first=True) for _ in range(6)]
        return nn.Sequential(nn.Embedding(256, 24), *layers, nn.Linear(24, 256))

    def saved_bytes(recompute):
        model, _ = jobs.compose(cluster, Job({"recompute": recompute}, transformer))
        saved = {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = model(torch.zeros(2, 128, dtype=torch.long)).log_softmax(-1)
        assert output.requires_grad
        weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
        return sum(size for address, size in saved.items() if address not in weights)

    assert 0 < saved_bytes(True) < saved_bytes(False) / 2


@pytest.mark.ranks(2)
def test_it_resumes_bit_for_bit(cluster, tmp_path):
    check_stops(cluster, Job({"recompute": True}, stateful, steps=4), tmp_path, [2])


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("checkpoints", "reason"), [([], "no repeated blocks"), (["Liner"], "Did you mean 'Linear'")]
)
def test_with_nothing_to_recompute_it_is_left_out(cluster, checkpoints, reason):
    with pytest.warns(metaopt.StrategyWarning, match=reason):
        jobs.compose(
            cluster, Job(toggle("recompute", checkpoints=checkpoints), lambda: nn.Linear(2, 2))
        )
