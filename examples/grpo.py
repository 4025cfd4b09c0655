"""Teach a small language model by GRPO to answer a sum with its result, and nothing else.

    launch/torchrun.sh 2 examples/grpo.py --output tuned

A rule gives the reward. It is TRL's own trainer, and no rank loads the whole model.
It needs metaopt's extra `huggingface`, and trl.
"""

import argparse
import re
import tempfile

import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

import metaopt
from metaopt.integrations.huggingface import with_metaopt


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", help="where to export the result")
    parser.add_argument("--steps", type=int, default=12, help="updates")
    parser.add_argument("--lr", type=float, default=2e-5)
    return parser.parse_args()


def sums() -> Dataset:
    return Dataset.from_list(
        [
            {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "result": str(a + b)}
            for a in range(10)
            for b in range(10)
        ]
    )


def reward(completions: list[list[dict]], result: list[str], **_: object) -> list[float]:
    """Half for the right result as the last number, and half for how much of the text that is."""

    def score(text: str, expected: str) -> float:
        is_right = re.findall(r"\d+", text)[-1:] == [expected]
        return (1 + len(expected) / len(text.strip())) / 2 if is_right else 0.0

    return [score(turns[0]["content"], r) for turns, r in zip(completions, result, strict=True)]


class Progress(PrinterCallback):
    def on_log(self, args, state, control, logs, **_) -> None:
        if "reward" in logs:
            metaopt.init().print(f"update {state.global_step}: reward {logs['reward']:.3f}")


def main() -> None:
    args, cluster = parse_arguments(), metaopt.init()
    config = AutoConfig.from_pretrained(args.model)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    with tempfile.TemporaryDirectory() as scratch:
        settings = GRPOConfig(
            scratch,
            per_device_train_batch_size=16,
            num_generations=8,
            max_completion_length=16,
            learning_rate=args.lr,
            max_steps=args.steps,
            use_cpu=cluster.device.type == "cpu",
            bf16=False,  # The strategy's `auto` chooses the precision that suits the device.
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = with_metaopt(GRPOTrainer)(
            model,
            reward,
            settings,
            train_dataset=sums(),
            processing_class=AutoTokenizer.from_pretrained(args.model),
            strategy=metaopt.DistributedStrategy(
                auto=True, sharding=cluster.world_size > 1, sharding_configs={"stage": 3}
            ),
            weights=args.model,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(Progress())
        trainer.train()
        if args.output:
            trainer.save_model(args.output)


if __name__ == "__main__":
    main()
