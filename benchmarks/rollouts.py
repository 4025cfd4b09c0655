"""Whole GRPO steps at stage 3, with their rollouts, beside TRL's stock trainer.

    launch/torchrun.sh 2 benchmarks/rollouts.py
    launch/torchrun.sh 2 benchmarks/rollouts.py --tokens 128 --peers deepspeed

Each rank samples `ROWS` completions of a prompt of its own, all of the same length, and trains on
them. All contenders get the same prompts and fused AdamW, recompute nothing, and send over TCP.
Where the hardware has bfloat16, all compute on weights in it, and update float32 masters. The peers
gather their weights once for a rollout, and their head scores only the completions, as it does on
a GPU. The first step, in which `auto` makes its trial, is timed apart.
"""

import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "METAOPT_SHARED_MEMORY": "0"}

import datasets
import docstrings
import instruments
import tables
import transformers
import trl
from accelerate import DistributedType, PartialState

import metaopt
from metaopt.integrations.huggingface import with_metaopt
from metaopt.model.families.trl import scoring_only_labels

ROWS = 8
OURS = "metaopt"


def ours(config: Callable) -> tuple[Callable, trl.GRPOConfig]:
    fields = {"sharding": True, "sharding_configs": {"stage": 3}}
    fields |= {"amp": instruments.has_bfloat16(), "amp_configs": {"mode": "master"}}
    strategy = metaopt.DistributedStrategy(auto=True, **fields)
    return partial(with_metaopt(trl.GRPOTrainer), strategy=strategy), config()


def deepspeed(config: Callable) -> tuple[Callable, trl.GRPOConfig]:
    if metaopt.init().device.type == "cpu":
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # ninja
    own = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3}}
    sizes = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
    return trl.GRPOTrainer, config(deepspeed=own | dict.fromkeys(sizes, "auto"))


def fsdp2(config: Callable) -> tuple[Callable, trl.GRPOConfig]:
    """Blocks stay gathered from a forward pass until backward, and so through a rollout."""
    args = config(fsdp=True, fsdp_config={"version": 2, "reshard_after_forward": False})
    if args.device.type == "cpu":  # Accelerate turns FSDP on only among what it takes for GPUs.
        PartialState().distributed_type = DistributedType.MULTI_GPU
    return trl.GRPOTrainer, args


CONTENDERS = {OURS: ours, "deepspeed": deepspeed, "fsdp2": fsdp2}


class Timer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ms: list[float] = []
        self.rollout_ms: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        instruments.settle()
        self._start = time.perf_counter()

    def reward(self, completion_ids: list[list[int]], **_: object) -> list[float]:
        """The share of distinct tokens. It is asked for as the rollout has ended."""
        self.rollout_ms.append(self._elapsed())
        return [len(set(ids)) / len(ids) for ids in completion_ids]

    def on_step_end(self, *_: object, **__: object) -> None:
        instruments.settle()
        self.ms.append(self._elapsed())

    def _elapsed(self) -> float:
        return round(1000 * (time.perf_counter() - self._start), 1)


def measure(name: str, args: object) -> dict:
    cluster, timer, steps = metaopt.init(), Timer(), args.steps + 1
    prompts = [pair.prompt for pair in docstrings.pairs(args.model, steps * cluster.world_size)]
    with (
        tempfile.TemporaryDirectory() as folder,
        scoring_only_labels(),
        mock.patch.dict(os.environ),
    ):
        settings = {
            "per_device_train_batch_size": ROWS,
            "num_generations": ROWS,
            "max_completion_length": args.tokens,
            "generation_kwargs": {"min_new_tokens": args.tokens},
            "max_steps": steps,
            "gradient_checkpointing": False,
            "use_cpu": cluster.device.type == "cpu",
            "bf16": instruments.has_bfloat16(),
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        cls, config = CONTENDERS[name](partial(trl.GRPOConfig, folder, **settings))
        trainer = cls(
            docstrings.model_named(args.model),
            timer.reward,
            config,
            train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
            processing_class=docstrings.tokenizer_for(args.model),
            callbacks=[timer],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    engines = {"deepspeed": trainer.is_deepspeed_enabled, "fsdp2": trainer.is_fsdp_enabled}
    assert all(is_on == (name == engine) for engine, is_on in engines.items()), engines
    return {"first": timer.ms[0], "ms": timer.ms[1:], "rollout_ms": timer.rollout_ms[1:]}


def main() -> None:
    parser, peers = instruments.parser_for(__doc__), list(CONTENDERS)[1:]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--model", choices=docstrings.MODELS, default=docstrings.PRETRAINED)
    parser.add_argument("--tokens", type=int, default=64, help="in each completion")
    parser.add_argument("--steps", type=int, default=3, help="that are timed, after the first")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    figures = {}
    for name in (OURS, *args.peers):
        figures[name] = measure(name, args)
        instruments.release_memory()
    instruments.publish(args, figures, tables.rollouts)


if __name__ == "__main__":
    main()
