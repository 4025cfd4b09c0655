"""Builds TRL's trainers that generate, as the stock class or under `with_metaopt`."""

import warnings

import pytest
import torch

import metaopt
from tests.integrations import plain
from tests.integrations import test_with_metaopt as offline

trl = pytest.importorskip("trl", "1.21")

from metaopt.integrations.huggingface import with_metaopt  # noqa: E402

WINDOW, GROUP = 12, 4
"""Rows in an update, and completions of a prompt. On two data ranks, a group spans both."""


def layout(stage=0, *axes, **fields):
    return plain.strategy(stage, **dict.fromkeys(axes, True), **fields)


def data_ranks(strategy):
    shared = (strategy.tensor_parallel, strategy.context_parallel, strategy.pipeline)
    return metaopt.init().world_size // 2 ** sum(map(bool, shared))


def answer(prompt, index):
    """Its tokens follow from the prompt, and its length also from its place in the group."""
    return [*(prompt[::-1] * 9)[index : 2 * index + 1 + prompt[0] % 3], 1]


def scripted(cls):
    class Scripted(cls):
        def _generate_single_turn(self, prompts, *_):
            is_ours = isinstance(self, offline.Trainer)
            first = len(prompts) * self._grid.data_rank(self._cluster.rank) if is_ours else 0
            answers = [answer(ids, row % GROUP) for row, ids in enumerate(prompts, first)]
            if issubclass(cls, trl.DistillationTrainer):
                return [answer(ids, len(ids) % GROUP) for ids in prompts]
            return (answers, None, None) if issubclass(cls, trl.GRPOTrainer) else answers

    return Scripted


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def tied_llama():
    config = offline.llama().config
    config.tie_word_embeddings = True
    return offline.transformers.LlamaForCausalLM(config)


def saved_models(folder, make):
    """Two models that differ, for the policy and for its teacher."""
    for seed, name in enumerate(["start", "teacher"]):
        torch.manual_seed(seed)
        make().save_pretrained(folder / name)
    return folder


def loaded(path, on_meta=False):
    auto = offline.transformers.AutoModelForCausalLM
    if not on_meta:
        return auto.from_pretrained(path)
    config = offline.transformers.AutoConfig.from_pretrained(path)
    config.name_or_path = ""  # So nothing but `weights=` leads to the values.
    with torch.device("meta"):
        return auto.from_config(config)


def trainer_of(
    kind, models, folder, strategy=None, on_meta=False, change=scripted, parts=(), **arguments
):
    """With no `strategy`, the stock class, which takes each window as one batch."""
    readers, steps = (data_ranks(strategy), 2) if strategy else (1, 1)
    own = {"model": loaded(models / "start", on_meta)}
    settings = {
        "use_cpu": True,
        "bf16": False,
        "per_device_train_batch_size": WINDOW // (readers * steps),
        "gradient_accumulation_steps": steps,
        "per_device_eval_batch_size": WINDOW // readers,
        "max_completion_length": 12,
        "learning_rate": plain.RATE,
        "adam_epsilon": plain.EPSILON,
        "max_steps": 4,
        "logging_steps": 1,
        "save_steps": 2,
        "disable_tqdm": True,
        "report_to": "none",
    }
    weights = models / "start"
    if kind == "Distillation":
        own["teacher_model"] = loaded(models / "teacher", on_meta)
        weights = {"model": weights, "teacher_model": models / "teacher"}
        settings["per_device_eval_batch_size"] = 1  # Its evaluation is a mean of batches' means.
    else:
        own["reward_funcs"] = reward
        settings |= {"num_generations": GROUP, "beta": 0.1, "router_aux_loss_coef": 0.0}
    cls = change(getattr(trl, f"{kind}Trainer"))
    if strategy:
        cls = with_metaopt(cls)
        own |= {"strategy": strategy, "weights": weights if on_meta else None}
    warnings.filterwarnings("ignore", "mtime may not be reliable")  # Saves come within a second.
    data = offline.datasets.Dataset.from_dict({"prompt": offline.texts(0)})
    trainer = cls(
        args=getattr(trl, f"{kind}Config")(str(folder), **settings | arguments),
        processing_class=offline.tokenizer(),
        **{"train_dataset": data, "eval_dataset": data.select(range(WINDOW))} | own | dict(parts),
    )
    trainer.remove_callback(offline.transformers.PrinterCallback)
    return trainer


LOGGED = ("loss", "grad_norm", "reward", "reward_std", "num_tokens", "completions/mean_length")


def run(trainer, checkpoint=None):
    trainer.train(checkpoint)
    logs = [log for log in trainer.state.log_history if "loss" in log]
    is_ours = isinstance(trainer, offline.Trainer)
    return {
        "logs": [{key: float(log[key]) for key in LOGGED if key in log} for log in logs],
        "weights": metaopt.full_state_dict(trainer.model)
        if is_ours
        else trainer.model.state_dict(),
    }
