"""What TRL's trainers hand over to vLLM, and ask of it. A plain model stands in for the engine."""

import contextlib
import types
from unittest import mock

import pytest
import safetensors.torch
import torch

import metaopt
from tests.integrations import online
from tests.integrations import test_with_metaopt as offline
from tests.integrations.online import GROUP, WINDOW, layout, loaded, run, trainer_of
from tests.integrations.plain import assert_close
from tests.integrations.test_online import CONTEXT, EXPERT, TENSOR, lora, models, named, unchanged

vllm_generation = pytest.importorskip("trl.generation.vllm_generation")

from metaopt.integrations.huggingface.vllm import hand_over_whole_weights  # noqa: E402

__all__ = ["models"]


class Engine:
    """Both vLLM's server and its engine. It records what it is sent."""

    def __init__(self, serves_adapters):
        self.updates, self.prompts, self.serves_adapters = [], [], serves_adapters

    def client(self, **_):
        client = mock.Mock(generate=self.serve)
        client.update_named_params = self.update
        client.load_lora_adapter = lambda _, folder: self.load(
            safetensors.torch.load_file(f"{folder}/adapter_model.safetensors").items()
        )
        adapters = {"max_lora_rank": 8, "max_loras": 2} if self.serves_adapters else None
        client.get_server_info.return_value = {
            "lora_config": adapters,
            "parallel_config": {"data_parallel_size": 1},
        }
        return client

    def llm(self, **_):
        llm = mock.Mock(generate=self.complete)
        runner = llm.llm_engine.model_executor.driver_worker.model_runner
        runner.reload_weights = lambda weights_iterator, **_: self.load(weights_iterator)
        return llm

    def update(self, metadata, weights):
        self.load(weights)
        sent = {name: list(tensor.shape) for name, tensor in self.updates[-1].items()}
        assert {name: shape for name, _, shape in metadata} == sent

    def load(self, weights):
        self.updates.append({name: tensor.detach().clone() for name, tensor in weights})
        assert all(type(tensor) is torch.Tensor for tensor in self.updates[-1].values())

    def serve(self, prompts, n, **_):
        self.prompts += [prompt for prompt in prompts for _ in range(n)]
        answers = [online.answer(prompt, index) for prompt in prompts for index in range(n)]
        logprobs = [[[0.0]] * len(answer) for answer in answers]
        return {"prompt_ids": prompts, "completion_ids": answers, "logprobs": logprobs}

    def complete(self, requests, **_):
        prompts = [request["prompt_token_ids"] for request in requests]
        self.prompts += prompts
        answers = (online.answer(prompt, len(prompt) % GROUP) for prompt in prompts)
        outputs = ([types.SimpleNamespace(token_ids=each, logprobs=None)] for each in answers)
        return [
            types.SimpleNamespace(prompt_token_ids=prompt, outputs=output)
            for prompt, output in zip(prompts, outputs, strict=True)
        ]


@contextlib.contextmanager
def engine(serves_adapters=False):
    own = Engine(serves_adapters)
    parts = {"VLLMClient": own.client, "LLM": own.llm, "SamplingParams": dict}
    parts["is_vllm_available"] = is_installed = lambda min_version=None: min_version is None
    with (
        mock.patch.multiple(vllm_generation, create=True, **parts),
        mock.patch("trl.trainer.distillation_trainer.is_vllm_available", is_installed),
        mock.patch.dict("os.environ"),
    ):
        yield own


def trained(kind, mode, adapter, start, folder, strategy=None):
    arguments = {"use_vllm": True, "vllm_mode": mode, "max_steps": 3, "save_strategy": "no"}
    if kind == "GRPO":
        arguments["vllm_importance_sampling_correction"] = False
    parts = lora() if adapter else {}
    with engine(serves_adapters=adapter == "served") as own:
        trainer = trainer_of(kind, start, folder, strategy, False, unchanged, parts, **arguments)
        return run(trainer), own.updates, own.prompts


def hand_over(cluster, case, folder, axes, expected):
    found, updates, prompts = trained(*case, folder, layout(*axes))
    assert_close(found, expected[0])
    if cluster.is_main or case[1] == "colocate":
        assert_close(updates, expected[1])
    asked = [prompt for each in cluster.everyone.gather_objects(prompts) for prompt in each]
    assert sorted(asked) == sorted(expected[2])


@pytest.mark.parametrize(
    ("kind", "mode", "adapter", "size", "axes"),
    [
        ("GRPO", "server", None, 3, (3,)),
        ("GRPO", "server", "merged", 4, (3, TENSOR)),
        ("GRPO", "server", "served", 2, (0, TENSOR)),
        ("RLOO", "server", "served", 3, (3,)),
        ("RLOO", "server", None, 4, (1, CONTEXT)),
        ("RLOO", "server", None, 2, (2, EXPERT)),
        ("Distillation", "colocate", None, 4, (0, TENSOR)),
        ("Distillation", "colocate", "merged", 2, (3, CONTEXT)),
    ],
    ids=named,
)
def test_vllm_gets_the_weights_and_the_prompts_that_one_process_sends(
    on_ranks, models, tmp_path, kind, mode, adapter, size, axes
):
    case = kind, mode, adapter, models(axes)
    _, updates, prompts = expected = trained(*case, tmp_path / "stock")
    assert (len(updates), len(prompts)) == (3, 3 * WINDOW)
    assert any(not torch.equal(updates[0][name], updates[2][name]) for name in updates[0])
    on_ranks(size, hand_over, case=case, folder=tmp_path, axes=axes, expected=expected)


def sync_from_a_pipeline(cluster, start):
    model = loaded(start)
    metaopt.compose(model, torch.optim.SGD(model.parameters(), 0.1), layout(0, "pipeline"))
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    with engine() as own:
        generation = vllm_generation.VLLMGeneration(model, accelerator, offline.tokenizer())
        hand_over_whole_weights(generation)
        generation.sync_weights()
    assert_close(own.updates, [safetensors.torch.load_file(start / "model.safetensors")])


def test_trl_s_iterator_gives_whole_tensors_under_a_pipeline(on_ranks, models):
    on_ranks(2, sync_from_a_pipeline, start=models() / "start")
