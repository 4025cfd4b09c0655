"""Under a pipeline, each rank keeps its own layers of the cache, and tokens are one process's."""

import copy

import pytest
import torch

import metaopt
from metaopt.comm.meter import meter
from metaopt.plugin import Placeholder
from tests.generation.layouts import Pair, llama, positions_seen, t5
from tests.support.jobs import toggle

PIPELINE = {"axes": ["pipeline"]}
SEARCHES = {
    "greedy": {},
    "beams": {"num_beams": 3},
    "static": {"cache_implementation": "static"},
    "lookup": {"prompt_lookup_num_tokens": 2},
}


def from_the_zoo(name):
    from tests.zoo import catalogue

    model = catalogue.build(f"causal/{name}").eval()
    model.generation_config.update(use_cache=True, eos_token_id=None)
    return model


def sliding():
    import transformers

    sizes = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 4, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
    config = transformers.MistralConfig(**sizes, **heads, sliding_window=4, eos_token_id=None)
    return transformers.MistralForCausalLM(config).double()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("search", ["greedy", "beams", "static"])
@pytest.mark.parametrize("make", [llama, sliding, t5])
def test_each_token_runs_one_position(cluster, make, search):
    pair = Pair(cluster, make, PIPELINE)
    with positions_seen(pair.model) as lengths:
        pair.assert_generates_alike(max_new_tokens=5, **SEARCHES[search])
    assert lengths[1:] == [1] * 4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["jamba", "gemma3n_text"])
def test_recurrent_states_and_keys_that_layers_share(cluster, name):
    Pair(cluster, lambda: from_the_zoo(name), PIPELINE).assert_generates_alike(1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["llava", "blip"])
def test_a_prompt_with_images(cluster, name):
    from tests.zoo import catalogue

    name = f"vision-language/{name}"
    pair = Pair(cluster, lambda: catalogue.build(name).eval(), PIPELINE)
    inputs = catalogue.batch(name, pair.plain, 0)[0]
    del inputs["labels"]
    inputs |= {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    found, expected = (m.generate(**copy.deepcopy(inputs)) for m in (pair.model, pair.plain))
    torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("search", ["greedy", "static"])
def test_a_rank_has_several_stages(cluster, search):
    layout = toggle("pipeline", schedule_mode="Interleaved1F1B", virtual_stages=2)
    Pair(cluster, llama, layout).assert_generates_alike(**SEARCHES[search])


@pytest.mark.ranks(2, 3)
def test_sampling_and_guessed_tokens_that_are_taken_back(cluster):
    pair, found = Pair(cluster, llama, PIPELINE), []
    for model in (pair.model, pair.plain):
        torch.manual_seed(1)
        found.append(pair.generate(model, do_sample=True, max_new_tokens=6).tolist())
        ids = torch.tensor([[3, 4, 5, 3, 4, 5, 3]])
        found.append(model.generate(ids, max_new_tokens=6, **SEARCHES["lookup"]).tolist())
    assert found[:2] == found[2:]


@pytest.mark.ranks(2)
def test_a_loop_of_ones_own_passes_a_cache_of_which_a_rank_holds_its_layers(cluster):
    import transformers

    pair, cache = Pair(cluster, llama, PIPELINE), transformers.DynamicCache()
    ids = pair.ids(0)
    with torch.no_grad():
        assert pair.model(ids[:, :-1], past_key_values=cache).past_key_values is cache
        found = pair.model(ids[:, -1:], past_key_values=cache).logits
        torch.testing.assert_close(found, pair.plain(ids).logits[:, -1:], rtol=0, atol=1e-5)
    are_remote = [isinstance(layer.keys, Placeholder) for layer in cache.layers]
    assert are_remote == [layer // 2 != cluster.rank for layer in range(4)]


def llama_that_reads_the_first_layers_keys():
    def add_keys(block, args, kwargs, output):
        cache = next(each for each in kwargs.values() if hasattr(each, "get_seq_length"))
        return output + cache.layers[0].keys.mean()

    model = llama()
    model.model.layers[-1].register_forward_hook(add_keys, with_kwargs=True)
    return model


@pytest.mark.ranks(2, 3)
def test_a_later_stage_gets_the_keys_that_it_reads(cluster):
    Pair(cluster, llama_that_reads_the_first_layers_keys, PIPELINE).assert_generates_alike()


@pytest.mark.ranks(2)
def test_a_tied_head_travels_once_for_all_tokens(cluster):
    pair = Pair(cluster, lambda: llama(vocab_size=4096, hidden_size=96), PIPELINE)
    pair.generate(pair.model, max_new_tokens=1)
    before = meter.bytes_sent
    with metaopt.generating(pair.model):
        pair.generate(pair.model, max_new_tokens=6)
    head = 4096 * 96 * 8
    assert (head if cluster.rank == 0 else 0) < meter.bytes_sent - before < 1.5 * head
