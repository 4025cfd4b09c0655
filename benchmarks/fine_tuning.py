"""Whole fine-tuning jobs under `auto=True`, beside tuned DDP and TRL's stock trainers.

    launch/torchrun.sh 2 benchmarks/fine_tuning.py
    launch/torchrun.sh 2 benchmarks/fine_tuning.py --jobs sft

All contenders get the same batches and fused AdamW, and send over TCP. They run in bfloat16
autocast where the hardware has it. The first update, in which `auto` makes its trial, is timed
apart. The last one is not timed: it is profiled, and its operations are counted.
"""

import contextlib
import importlib.util
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import contenders
import docstrings
import instruments
import tables
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import metaopt

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support.measure import distinct_tokens

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
os.environ["METAOPT_SHARED_MEMORY"] = "0"

ROWS = 8
"""Of one rank's batch: chats, answers to one prompt, or both halves of four pairs."""
RATE = 2e-5
OURS = "metaopt"


class Watch:
    """Times each update of one contender, and counts the operations of the last."""

    def __init__(self, model_name: str, updates: int) -> None:
        self.model_name, self.updates, self._begun = model_name, updates, 0
        self.ms: list[float] = []
        self.calls: list[dict] = []
        self.start: dict[str, torch.Tensor] = {}
        self.operations = self.profile = None

    @contextlib.contextmanager
    def update(self, model: nn.Module) -> Iterator[None]:
        self.start = self.start or trained_weights(model)
        instruments.settle()
        self._begun += 1
        if self._begun == self.updates:
            with self._examining(model):
                yield
            return
        start = time.perf_counter()
        yield
        instruments.settle()
        self.ms.append(round(1000 * (time.perf_counter() - start), 1))

    @contextlib.contextmanager
    def _examining(self, model: nn.Module) -> Iterator[None]:
        hook = model.register_forward_pre_hook(self._note_call, with_kwargs=True)
        activities = [torch.profiler.ProfilerActivity.CPU]
        with hook, torch.profiler.profile(activities=activities, with_flops=True) as profile:
            start = time.perf_counter()
            yield
            instruments.settle()
            ms = 1000 * (time.perf_counter() - start)
        events = profile.key_averages()
        self.operations = sum(e.flops for e in events if e.key in ("aten::mm", "aten::addmm"))
        self.profile = instruments.shares_of(events, ms)

    def _note_call(self, _: nn.Module, args: tuple, kwargs: dict) -> None:
        self.calls.append(kwargs | {"trains": torch.is_grad_enabled()})

    def needed(self, model: nn.Module) -> int:
        """For the distinct tokens and the labelled logits, with a trained head run twice."""
        head, total = model.get_output_embeddings(), 0
        weights = [m.weight for m in model.modules() if type(m) is nn.Linear and m is not head]
        has_adapters = not all(weight.requires_grad for weight in weights)
        for call in self.calls:
            tokens = distinct_tokens(call["input_ids"], call["attention_mask"])
            logits = int(call["labels"][:, 1:].ne(-100).sum())
            if call["trains"]:
                total += tokens * sum(w.numel() * (2 + w.requires_grad) for w in weights)
                total += logits * head.weight.numel() * (2 + 2 * head.weight.requires_grad)
            else:
                frozen = (w for w in weights if not (has_adapters and w.requires_grad))
                total += tokens * sum(w.numel() for w in frozen) + logits * head.weight.numel()
        return 2 * total


# A loop of the user's own


def padded(rows: list[tuple[list[int], list[int]]]) -> dict[str, torch.Tensor]:
    def pad(lists: list[list[int]], value: int) -> torch.Tensor:
        tensors = [torch.tensor(each) for each in lists]
        return nn.utils.rnn.pad_sequence(tensors, True, value).to(metaopt.init().device)

    return {
        "input_ids": pad([prompt + answer for prompt, answer in rows], 0),
        "attention_mask": pad([[1] * len(prompt + answer) for prompt, answer in rows], 0),
        "labels": pad([[-100] * len(prompt) + answer for prompt, answer in rows], -100),
    }


def chats(pairs: list[docstrings.Pair], indices: list[int]) -> dict[str, torch.Tensor]:
    return padded([(pairs[i].prompt_ids, pairs[i].answer_ids) for i in indices])


def answers(pairs: list[docstrings.Pair], indices: list[int]) -> dict[str, torch.Tensor]:
    """One function's source, with its own docstring and with those of others."""
    return padded([(pairs[indices[0]].prompt_ids, pairs[i].answer_ids) for i in indices])


def dense(pairs: list[docstrings.Pair], indices: list[int]) -> dict[str, torch.Tensor]:
    """Packed text, in which every position is real and has a label."""
    ids = [token for pair in pairs[indices[0] :] + pairs for token in pair.prompt_ids]
    length = docstrings.MOST_TOKENS // 3
    return padded([([], ids[row * length :][:length]) for row in range(ROWS)])


def own_loss(model: nn.Module, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, int]:
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    labels = batch["labels"][:, 1:].flatten()
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels), int(labels.ne(-100).sum())


def with_ddp(model: nn.Module) -> Callable[[dict], None]:
    wrapped, cluster = DistributedDataParallel(model, **contenders.DDP), metaopt.init()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def update(batch: dict) -> None:
        with torch.autocast(cluster.device.type, torch.bfloat16, instruments.has_bfloat16()):
            loss, count = own_loss(wrapped, batch)
        torch.distributed.all_reduce(total := torch.tensor(count, device=cluster.device))
        (loss * count * cluster.world_size / total).backward()
        nn.utils.clip_grad_norm_(model.parameters(), contenders.MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()

    return update


def with_auto(model: nn.Module, **fields: object) -> Callable[[dict], None]:
    fields |= {"amp": instruments.has_bfloat16(), "gradient_clip": True}
    strategy = metaopt.DistributedStrategy(auto=True, **fields)
    inner = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    model, optimizer = metaopt.compose(model, inner, strategy)
    return lambda batch: optimizer.minimize(*own_loss(model, batch))


def own_loop(collate: Callable, build: Callable, watch: Watch, is_even: bool = False) -> nn.Module:
    cluster = metaopt.init()
    model = docstrings.model_named(watch.model_name).to(cluster.device).train()
    pairs = docstrings.pairs(watch.model_name, watch.updates * ROWS * cluster.world_size)
    update = build(model)
    costs = [len(pair.prompt_ids) + len(pair.answer_ids) for pair in pairs]
    plain = torch.utils.data.BatchSampler(cluster.sampler(pairs), ROWS, drop_last=False)
    for indices in cluster.batch_sampler(costs, ROWS) if is_even else plain:
        batch = collate(pairs, indices)
        with watch.update(model):
            update(batch)
    return model


# TRL's trainers


def trainer_job(
    kind: str, lora: bool, watch: Watch, is_ours: bool = False, **more: object
) -> nn.Module:
    import datasets
    import peft
    import transformers
    import trl

    from metaopt.integrations.huggingface import with_metaopt
    from metaopt.model.families.trl import scoring_only_labels

    cluster, name = metaopt.init(), watch.model_name
    pairs = docstrings.pairs(name, watch.updates * ROWS * cluster.world_size)
    cls, config = (getattr(trl, kind + suffix) for suffix in ("Trainer", "Config"))
    parts, rows = {}, ROWS // (1 + (kind == "DPO"))
    data = {"prompt": [pair.prompt for pair in pairs]}
    if kind == "SFT":
        data["completion"] = [pair.answer for pair in pairs]
    elif kind == "DPO":
        data["chosen"] = [pair.answer for pair in pairs]
        data["rejected"] = data["chosen"][1:] + data["chosen"][:1]
    else:
        more |= {"num_generations": ROWS, "max_completion_length": docstrings.MOST_TOKENS}
        parts = {"rollout_func": partial(scripted, pairs), "reward_funcs": brevity}
    if lora:
        parts["peft_config"] = peft.LoraConfig(r=16, target_modules="all-linear")
    if is_ours:
        cls, parts["strategy"] = with_metaopt(cls), metaopt.DistributedStrategy(auto=True)

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, model: nn.Module, **__: object) -> None:
            self.update = watch.update(model)
            self.update.__enter__()

        def on_step_end(self, *_: object, **__: object) -> None:
            self.update.__exit__(None, None, None)

    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder, scoring_only_labels():
        arguments = {"per_device_train_batch_size": rows, "max_steps": watch.updates}
        arguments |= {"use_cpu": cluster.device.type == "cpu", "bf16": instruments.has_bfloat16()}
        arguments |= {"learning_rate": RATE, "save_strategy": "no"}
        arguments |= {"report_to": "none", "disable_tqdm": True}
        trainer = cls(
            docstrings.model_named(name),
            args=config(folder, **arguments, **more),
            train_dataset=datasets.Dataset.from_dict(data),
            processing_class=docstrings.tokenizer_for(name),
            callbacks=[Timer()],
            **parts,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return trainer.model


def scripted(pairs: list[docstrings.Pair], prompts: list[str], _: object) -> dict:
    """Docstrings take the place of generated answers, so that only the update is timed."""
    first = next(index for index, pair in enumerate(pairs) if pair.prompt == prompts[0])
    ids = [pairs[(first + row) % len(pairs)].answer_ids for row in range(len(prompts))]
    prompt_ids = [pairs[first].prompt_ids] * len(prompts)
    return {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": None}


def brevity(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [-float(len(ids)) for ids in completion_ids]


TUNED = {"gradient_checkpointing": False, "ddp_find_unused_parameters": False}


def of_trainer(kind: str, lora: bool) -> dict[str, Callable[[Watch], nn.Module]]:
    job = partial(trainer_job, kind, lora)
    race = {OURS: partial(job, is_ours=True), "TRL, tuned": partial(job, **TUNED)}
    if kind == "SFT":
        race["TRL, tuned, padding_free"] = partial(job, **TUNED, padding_free=True, max_length=None)
        race["TRL, defaults"] = job
    return race


def of_loop(collate: Callable) -> dict[str, Callable[[Watch], nn.Module]]:
    return {
        OURS: partial(own_loop, collate, with_auto),
        "DDP": partial(own_loop, collate, with_ddp),
    }


WITHOUT = dict.fromkeys(["fused_loss", "remove_padding", "shared_prefix", "recompute"], False)
JOBS = {
    "chats": of_loop(chats)
    | {f"{OURS}, batch_sampler": partial(own_loop, chats, with_auto, is_even=True)},
    "answers": of_loop(answers),
    "dense": {
        OURS: partial(own_loop, dense, with_auto),
        "without the toggles": partial(own_loop, dense, partial(with_auto, **WITHOUT)),
    },
    "sft": of_trainer("SFT", lora=False),
    "sft_lora": of_trainer("SFT", lora=True),
    "dpo": of_trainer("DPO", lora=True),
    "grpo": of_trainer("GRPO", lora=False),
}
OWN_LOOPS = ("chats", "answers", "dense")


def race(job: str, args: object) -> dict[str, dict]:
    """`apart` is the distance of a contender's weights from ours, over how far ours have moved."""
    figures, ours = {}, {}
    for name, run in JOBS[job].items():
        watch = Watch(args.model, args.updates + 2)
        model = run(watch)
        moves = {key: value - watch.start[key] for key, value in trained_weights(model).items()}
        ours = ours or moves
        apart = norm(moves[key] - ours[key] for key in ours) / norm(ours.values())
        figures[name] = {"first": watch.ms[0], "ms": watch.ms[1:], "apart": round(apart, 4)}
        if job not in OWN_LOOPS and "padding_free" not in name:
            both = metaopt.init().gather(torch.tensor([[watch.operations, watch.needed(model)]]))
            figures[name]["operations"] = round(float(both[:, 0].sum() / both[:, 1].sum()), 3)
        figures[name]["profile"] = watch.profile
        del model, moves, watch
        instruments.release_memory()
    return figures


def trained_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    return {name: p.detach().clone() for name, p in trained}


def norm(tensors: object) -> float:
    return float(torch.stack([tensor.norm() for tensor in tensors]).norm())


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--model", choices=docstrings.MODELS, default=docstrings.PRETRAINED)
    parser.add_argument("--updates", type=int, default=4, help="that are timed, after the first")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    has_trl = importlib.util.find_spec("trl") is not None
    jobs = [job for job in args.jobs if has_trl or job in OWN_LOOPS]
    figures = {}
    for job in jobs:  # So that a run which is cut short has shown what it had.
        figures[job] = race(job, args)
        metaopt.init().print(tables.fine_tuning({job: figures[job]}), flush=True)
    instruments.publish(args, figures, tables.profiles)


if __name__ == "__main__":
    main()
