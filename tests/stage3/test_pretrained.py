"""Real libraries' models at stage 3: generation, adapters and quantised weights."""

import copy
import warnings

import pytest
import torch
from torch import nn

import metaopt
from metaopt.parameters.placement import inner_tensors, stored_values
from tests.reduce.test_stage3 import stage3
from tests.scripts import plain
from tests.support import jobs
from tests.support.jobs import Job

SIZES = {"vocab_size": 37, "pad_token_id": 0, "eos_token_id": 1}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, **sizes, **SIZES))


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 2}
    config = T5Config(dropout_rate=0, decoder_start_token_id=0, **sizes, **SIZES)
    return T5ForConditionalGeneration(config)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    return get_peft_model(model, config)


def tokens(step, rank):
    generator = torch.Generator().manual_seed(10 * step + rank)
    return torch.randint(2, 37, (2, 5 + rank), generator=generator)


def token_loss(model, step, rank):
    ids = tokens(step, rank)
    return model(input_ids=ids, labels=ids).loss, ids.numel()


def trained(cluster, job):
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(job.steps))
    whole, plain_optimizer = plain.build(job)
    plain.train(cluster, job, whole, plain_optimizer, range(job.steps))
    return model, optimizer, whole


@pytest.mark.ranks(3)
@pytest.mark.parametrize("make", [t5, lambda: with_lora(llama())], ids=["t5", "lora"])
def test_generate_ends_at_another_length_on_each_rank(cluster, make):
    model, _, whole = trained(cluster, Job(stage3(), make, loss=token_loss, steps=3))
    length = 2 + 3 * cluster.rank
    for beams in (1, 2):
        actual, expected = (
            each.eval().generate(
                input_ids=tokens(9, cluster.rank),
                min_new_tokens=length,
                max_new_tokens=length,
                num_beams=beams,
            )
            for each in (model, whole)
        )
        assert torch.equal(actual, expected)
        cluster.barrier()


@pytest.mark.ranks(2)
def test_a_chunked_loss_and_training_through_a_cache(cluster):
    def loss(model, step, rank):
        ids = tokens(step, rank)
        cache = model.model(ids[:, :2], use_cache=True).past_key_values
        hidden = model.model(ids[:, 2:], past_key_values=cache).last_hidden_state
        chunks = zip(hidden.unbind(1), ids[:, 2:].unbind(1), strict=True)
        terms = [nn.functional.cross_entropy(h @ model.lm_head.weight.T, y) for h, y in chunks]
        return sum(terms) / len(terms), len(terms)

    model, _, whole = trained(cluster, Job(stage3(), llama, loss=loss, steps=4))
    plain.assert_same_weights(model, whole, 1e-6)


@pytest.mark.ranks(2)
def test_merging_works_and_saving_and_resizing_name_a_remedy(cluster, tmp_path):
    job = Job(stage3(), lambda: with_lora(llama()), loss=token_loss, steps=2)
    model, _, whole = trained(cluster, job)
    with pytest.raises(metaopt.MetaoptError, match=r"metaopt\.save_pretrained"):
        model.save_pretrained(tmp_path)
    model, whole = model.merge_and_unload(), whole.merge_and_unload()
    jobs.assert_close(model(tokens(0, 0)).logits, whole(tokens(0, 0)).logits, 1e-5)
    with metaopt.gathered(model):
        model.save_pretrained(tmp_path)
    loaded = type(whole).from_pretrained(tmp_path)
    jobs.assert_close(loaded.state_dict(), whole.state_dict(), 1e-6)
    with pytest.raises(metaopt.MetaoptError, match=r"metaopt\.save_pretrained"):
        model.resize_token_embeddings(40)


def with_bitsandbytes(model):
    import bitsandbytes as bnb

    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                sizes = child.in_features, child.out_features
                layer = bnb.nn.Linear4bit(*sizes, bias=False, quant_type="nf4")
                layer.load_state_dict(child.state_dict())
                setattr(parent, name, layer.to("cpu"))
    model.is_loaded_in_4bit = True
    return model


def with_torchao(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model.model.layers, Int8WeightOnlyConfig())
    return model


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("quantised", [with_bitsandbytes, with_torchao])
def test_integer_weights_under_an_adapter_are_sharded(cluster, quantised):
    def make():
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):  # PEFT could not merge this adapter.
            return with_lora(quantised(llama()))

    model, _, whole = trained(cluster, Job(stage3(), make, loss=token_loss, steps=4))
    with torch.no_grad():
        jobs.assert_close(model(tokens(0, 0)).logits, whole(tokens(0, 0)).logits, 1e-5)
    tensors = [t for p in model.parameters() for t in inner_tensors(p).values() or [p]]
    integers = [tensor for tensor in tensors if not tensor.is_floating_point()]
    assert len(integers) >= 21
    assert (
        sum(len(stored_values(t)) for t in integers)
        < 1.05 * sum(t.numel() for t in integers) / cluster.world_size
    )
    with metaopt.gathered(model), torch.no_grad():
        copied = copy.deepcopy(model)
    jobs.assert_close(copied(tokens(0, 0)).logits, whole(tokens(0, 0)).logits, 1e-5)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))

    def forward(self, x):
        return self.layers(x)

    def encode(self, x):
        return self.layers(x), self.layers[0].weight.T @ x.T


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["autocast", "master"])
@pytest.mark.parametrize("engine", [{}, stage3()], ids=["stage0", "stage3"])
def test_amp_covers_a_models_own_methods(cluster, mode, engine):
    job = Job(engine | jobs.toggle("amp", mode=mode, dtype="bfloat16"), Encoder)
    model, whole, x = jobs.compose(cluster, job)[0], plain.build(job)[0], torch.rand(2, 5)
    with torch.autocast("cpu", torch.bfloat16):
        expected = [each.float() for each in whole.encode(x)]
    jobs.assert_close(model.encode(x), expected, 0)
