"""TRL's trainers under `auto`, against the stock classes in one process."""

import functools
import warnings

import pytest

import metaopt
from tests.integrations import test_with_metaopt as trainers
from tests.integrations.plain import assert_close

trl = trainers.trl


def with_long_prompts(job):
    def longer(load):
        cls, config, data, *rest = job(load)
        return cls, config, data | {"prompt": [2 * text for text in data["prompt"]]}, *rest

    return longer


def grpo(load):
    """Its answers are scripted, and follow from the prompt."""

    def rollout(prompts, trainer):
        ids = trainer.processing_class(prompts).input_ids
        answers = [(row[::-1] * 9)[: 1 + 4 * (index % 3)] for index, row in enumerate(ids)]
        return {"prompt_ids": ids, "completion_ids": answers, "logprobs": None}

    def reward(completion_ids, **_):
        return [float(len(ids)) for ids in completion_ids]

    warnings.filterwarnings("ignore", "You are using `rollout_func`")
    data = {"prompt": [2 * text for text in trainers.texts(0)]}
    parts = {"model": load(trainers.llama), "rollout_func": rollout, "reward_funcs": reward}
    return trl.GRPOTrainer, trl.GRPOConfig, data, parts, {"num_generations": 3, "max_steps": 4}


JOBS = {
    "sft": trainers.sft,
    "dpo": with_long_prompts(trainers.dpo),
    "dpo with lora": with_long_prompts(trainers.dpo_from_an_adapter),
    "grpo": grpo,
}


def trained(job, folder, ranks=1, stage=None):
    trainer = trainers.trainer_of(job, folder, ranks, stage)
    trainer.train()
    return trainer


def follows(cluster, job, folder, stage, expected):
    auto = functools.partial(metaopt.DistributedStrategy, auto=True, amp=False, fused_loss=True)
    sharding = {"sharding": bool(stage), "sharding_configs": {"stage": stage or 1}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainers, "strategy", lambda _: auto(**sharding))
        trainer = trained(job, folder, cluster.world_size, stage)
    assert_close(metaopt.full_state_dict(trainer.model), expected)
    assert trainer.optimizer.optimizer.stats()["skipped_positions"] > 0.1
    assert not trainer.model.is_gradient_checkpointing


@pytest.mark.parametrize(
    ("name", "size", "stage"),
    [("sft", 3, 3), ("dpo", 2, 3), ("dpo with lora", 3, 1), ("grpo", 2, 0)],
)
def test_auto_gives_the_weights_of_the_stock_class(on_ranks, tmp_path, name, size, stage):
    expected = trained(JOBS[name], tmp_path / "stock").model.state_dict()
    on_ranks(size, follows, job=JOBS[name], folder=tmp_path, stage=stage, expected=expected)
