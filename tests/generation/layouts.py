"""Tiny language models, the layouts that they run under, and one process that follows them."""

import contextlib
import warnings

import torch

import metaopt
from tests.axes import jobs as axes
from tests.support.jobs import toggle
from tests.tensor_parallel.models import VOCABULARY

DEEPSPEED = {"engine": "deepspeed"}


def stage(number, **configs):
    return toggle("sharding", stage=number, **configs)


def llama(**changes):
    sizes = {"hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 6}
    return axes.llama(**sizes | {"use_cache": True, "eos_token_id": None} | changes)


def mixtral():
    return axes.mixtral(output_router_logits=False, eos_token_id=None)


def t5():
    import transformers

    sizes = {"d_model": 12, "d_ff": 12, "d_kv": 2, "num_heads": 6, "num_layers": 2}
    tokens = {"vocab_size": VOCABULARY, "decoder_start_token_id": 0, "eos_token_id": None}
    config = transformers.T5Config(dropout_rate=0, **sizes, **tokens)
    return transformers.T5ForConditionalGeneration(config).double()


def with_lora(model, **settings):
    import peft

    defaults = {"target_modules": ["q_proj", "down_proj"], "r": 2, "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))


def lora():
    return with_lora(llama(), task_type="CAUSAL_LM")


def along(axis, cluster):
    """One of the model's axes, over all ranks or, of four, over two."""
    degree = 2 if cluster.world_size == 4 else cluster.world_size
    more = {"micro_batches": 1} if axis == "pipeline" else {}
    return toggle(f"{axis}_parallel".replace("pipeline_parallel", axis), degree=degree, **more)


def strategy_of(cluster, layout):
    """A layout is toggles, among which `"axes"` names axes of the model."""
    toggles = {key: value for key, value in layout.items() if key != "axes"}
    for axis in layout.get("axes", ()):
        toggles |= along(axis, cluster)
    return metaopt.DistributedStrategy(**toggles)


class Pair:
    """A composed model, and the same model in one process that accumulates all ranks' batches."""

    def __init__(self, cluster, make, layout, frozen=False):
        def build():
            torch.manual_seed(0)
            with warnings.catch_warnings(action="ignore"):
                model = make()
            model = model.float() if "engine" in layout or "amp" in layout else model
            return model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.02)

        self.plain, self.plain_optimizer = build()
        model, optimizer = build()
        self.model, self.optimizer = metaopt.compose(
            model, None if frozen else optimizer, strategy_of(cluster, layout)
        )
        self.rank, self.ranks, self.steps = cluster.rank, cluster.world_size, 0
        if self.optimizer is not None:
            assert not self.optimizer.plan.disabled
            topology = self.optimizer.topology
            self.rank, self.ranks = topology.data_rank, topology.data_size

    def train(self):
        self.steps += 1
        batches = [dict.fromkeys(["input_ids", "labels"], self.ids(r)) for r in range(self.ranks)]
        self.optimizer.train_batch(batches[self.rank])
        for batch in batches:
            (self.plain(**batch).loss / self.ranks).backward()
        self.plain_optimizer.step()
        self.plain_optimizer.zero_grad()

    def ids(self, rank):
        generator = torch.Generator().manual_seed(100 * self.steps + rank)
        return torch.randint(2, VOCABULARY, (2, 6), generator=generator)

    def generate(self, model, **settings):
        """From a padded prompt of this data rank's own, and to a length of its own."""
        ids, mask = self.ids(self.rank), torch.ones(2, 6, dtype=torch.long)
        mask[0, :2] = 0
        defaults = {"max_new_tokens": 3 + 2 * self.rank, "do_sample": False, "pad_token_id": 0}
        return model.generate(input_ids=ids, attention_mask=mask, **defaults | settings)

    def assert_generates_alike(self, tolerance=1e-5, **settings):
        """The logits are compared too, since a tiny model's tokens hide small errors."""
        settings |= {"return_dict_in_generate": True, "output_logits": True}
        found, expected = (self.generate(each, **settings) for each in (self.model, self.plain))
        assert found.sequences.equal(expected.sequences)
        torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=tolerance)


def assert_same_weights(pair):
    found, expected = metaopt.full_state_dict(pair.model), dict(pair.plain.state_dict())
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-6)


@contextlib.contextmanager
def positions_seen(model):
    """Yields the number of positions in each forward pass, of the decoder if there are two."""
    lengths = []

    def note(module, args, kwargs):
        lengths.append(kwargs.get("decoder_input_ids", kwargs.get("input_ids")).shape[1])

    base = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    with base.register_forward_pre_hook(note, with_kwargs=True):
        yield lengths
