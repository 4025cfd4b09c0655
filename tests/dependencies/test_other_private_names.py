"""Private names that metaopt looks for on the user's objects, or overrides in a trainer.

If one of these were renamed, nothing would raise: the lookup would just find nothing.
"""

import inspect

import peft
import pytest
import torch
import transformers
from torch import nn

from metaopt.integrations import huggingface
from metaopt.integrations.lightning.root import MEMBER_TABLES
from metaopt.plugin import recorded_outputs
from tests.axes.jobs import llama, mixtral

IDS = torch.tensor([[1, 2, 3]])


def test_those_of_torch():
    model = nn.Linear(1, 1)
    assert torch.compile(model, backend="eager")._orig_mod is model
    assert set(MEMBER_TABLES) <= vars(model).keys()
    assert callable(nn.MultiheadAttention._reset_parameters)
    assert model.weight[0]._is_view()


def test_a_model_of_transformers_names_its_blocks_its_experts_and_its_adapter():
    model = mixtral()
    assert "MixtralDecoderLayer" in model._no_split_modules
    assert "grouped_gemm" in model.model._ep_plan.values()
    assert not model._hf_peft_config_loaded
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert model._hf_peft_config_loaded


def test_a_block_of_transformers_checkpoints_itself_through_its_own_attribute():
    (model := llama()).gradient_checkpointing_enable()
    calls, block = [], vars(model.model.layers[0])
    original = block["_gradient_checkpointing_func"]
    block["_gradient_checkpointing_func"] = lambda *a, **k: calls.append(1) or original(*a, **k)
    model.train()(IDS)
    assert calls == [1]


def test_a_config_keeps_the_implementation_of_attention_in_one_attribute():
    config = llama(attn_implementation="eager").config
    vars(config)["_attn_implementation_internal"] = "sdpa"
    assert config._attn_implementation == "sdpa"


def test_what_a_model_records_can_be_read_during_its_forward():
    model, counts = mixtral(), []
    model.model.layers[2].register_forward_pre_hook(
        lambda *_: counts.append(len(recorded_outputs()["router_logits"]))
    )
    model(IDS)
    assert counts == [2]


@pytest.mark.parametrize(
    "name",
    [
        "_get_num_items_in_batch",
        "_load_best_model",
        "_load_from_checkpoint",
        "_load_optimizer_and_scheduler",
        "_move_model_to_device",
        "_save_optimizer_and_scheduler",
    ],
)
def test_the_trainer_still_calls_each_method_that_ours_overrides(name):
    assert getattr(huggingface.Trainer, name) is not getattr(transformers.Trainer, name)
    assert f"self.{name}(" in inspect.getsource(transformers.Trainer)
