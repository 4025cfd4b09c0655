"""Trains a model of the zoo on two ranks under one layout, and compares it with one process."""

import contextlib
import json
import re
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

import metaopt
from metaopt.parameters.placement import stored_values
from metaopt.plugin import Anatomy
from tests.support import pool
from tests.support.measure import distinct_tokens, linear_operations, saved_in
from tests.zoo import oracle

LAYOUTS = {
    "stage 3": {"sharding": True, "sharding_configs": {"stage": 3}, "recompute": True},
    "tensor": {"tensor_parallel": True},
    "sequence": {"tensor_parallel": True, "tensor_parallel_configs": {"sequence_parallel": True}},
    "pipeline": {"pipeline": True, "pipeline_configs": {"micro_batches": 2}},
    "context": {"context_parallel": True},
    "expert": {"expert_parallel": True},
    "less work": {"fused_loss": True, "remove_padding": True, "shared_prefix": True},
}

MOST_OFF = 2e-3
"""The distance from one process's weights, as a share of how far training moved them."""
MOST_OFF_IN_A_TENSOR = 2e-2

_SCANS = re.compile(
    "Mamba|Recurrent|Rwkv|LSTM|DeltaNet|LinearAttention|LightningAttention|Conv[23]d|Conv1d"
)


class Result(NamedTuple):
    verdict: str
    """right, wrong, refused, raw error, hang, or absent for a model with no experts."""
    share: float | None = None
    """What the fuller rank has of the blocks' weights, their activations or the experts.

    Under `less work`, the operations of its linear layers over those that are needed.
    """
    detail: str = ""
    scans: bool = False
    """Whether a block mixes positions outside attention."""


def run(name, layout):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.json")
        if failure := pool.attempt(2, _trial, {"name": name, "layout": layout, "path": path}):
            last = failure.rpartition("Traceback")[2]
            if ours := re.search(r"^metaopt\.\S+(MetaoptError|MissingValues): (.*)", last, re.M):
                return Result("refused", detail=ours[2])
            return Result("hang" if failure.endswith("hang.") else "raw error", detail=failure)
        return Result(*json.loads(path.read_text()))


def _trial(cluster, name, layout, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The libraries have much to say about such tiny models.
        result = _train(cluster, name, layout)
    if cluster.is_main:
        path.write_text(json.dumps(result))
    cluster.barrier()


def _train_with_less_work(cluster, name):
    """A toggle that does not suit the model is left out."""
    model, ending = oracle.build(name), oracle.ending(name, 2, as_chat=True)
    last = oracle.batch(name, model, oracle.STEPS - 1, cluster.rank, as_chat=True)
    needed = _needed(oracle.build(name), *last) if name.startswith("causal/") else None
    strategy = metaopt.DistributedStrategy(**LAYOUTS["less work"])
    model, optimizer = metaopt.compose(
        model, torch.optim.SGD(model.parameters(), ending.rate), strategy
    )
    for step in range(oracle.STEPS):
        with linear_operations() as done:
            optimizer.train_batch(*oracle.batch(name, model, step, cluster.rank, as_chat=True))
    reasons = [*optimizer.plan.disabled.values(), *(r for _, r in optimizer.plan.fallbacks)]
    problem = compare(metaopt.full_state_dict(model), ending)
    share = needed and _largest(done.total / needed)
    return Result("wrong" if problem else "right", share, problem or "; ".join(reasons))


def _needed(model, inputs, targets, loss_fn):
    """For the distinct tokens, and the labelled logits with the head's forward run twice."""
    with linear_operations() as whole:
        oracle.loss_of(model, inputs, targets, loss_fn)[0].backward()
    ids, labels = inputs["input_ids"], inputs.get("labels", targets)
    head = model.get_output_embeddings()
    for_logits = 2 * head.weight.numel() if hasattr(head, "weight") else 0
    in_blocks = whole.total - 3 * for_logits * ids.numel()
    distinct = (
        distinct_tokens(ids, inputs["attention_mask"]) if ids.shape == labels.shape else ids.numel()
    )
    return in_blocks * distinct / ids.numel() + 4 * for_logits * int(labels.ne(-100).sum())


def _train(cluster, name, layout):
    if layout == "less work":
        return _train_with_less_work(cluster, name)
    model = oracle.build(name)
    if layout == "expert" and not any("Experts" in type(m).__name__ for m in model.modules()):
        return Result("absent")
    # BatchNorm sees one micro-batch, as the manual says.
    in_halves = layout == "pipeline" and name == "encoder/resnet"
    ending = oracle.ending(name, 2 if layout in ("stage 3", "expert") else 1, in_halves)
    anatomy = Anatomy.of(model)
    scans = any(_SCANS.search(type(m).__name__) for b in anatomy.blocks for m in b.modules())
    if layout == "context":
        with saved_in(anatomy.blocks, model) as whole:
            oracle.loss_of(model, *oracle.batch(name, model, 0, 0))
        model = oracle.build(name)
        anatomy = Anatomy.of(model)

    strategy = metaopt.DistributedStrategy(strict=True, **LAYOUTS[layout])
    try:
        optimizer = torch.optim.SGD(model.parameters(), ending.rate)
        model, optimizer = metaopt.compose(model, optimizer, strategy)
    except metaopt.StrategyError as error:
        return Result("refused", detail=str(error).partition(" (This is an error")[0])
    for step in range(oracle.STEPS):
        is_measured = layout == "context" and not step
        with saved_in(anatomy.blocks, model) if is_measured else contextlib.nullcontext() as saved:
            optimizer.train_batch(*oracle.batch(name, model, step, optimizer.topology.data_rank))
        if is_measured:
            share = sum(saved.values()) / max(sum(whole.values()), 1)
    if layout != "context":
        holders = anatomy.experts if layout == "expert" else anatomy.blocks or [model]
        weights = {p for module in holders for p in module.parameters()}
        share = sum(stored_values(p).numel() for p in weights) / sum(p.numel() for p in weights)
    reasons = "; ".join(reason for _, reason in optimizer.plan.fallbacks)
    problem = compare(metaopt.full_state_dict(model), ending)
    return Result("wrong" if problem else "right", _largest(share), problem or reasons, scans)


def _largest(number):
    torch.distributed.all_reduce(number := torch.tensor(number), torch.distributed.ReduceOp.MAX)
    return float(number)


def compare(found, ending):
    names = [name for name in ending.weights if name in found]
    gaps = {name: float((found[name] - ending.weights[name]).norm()) for name in names}
    changes = {name: float((ending.start[name] - ending.weights[name]).norm()) for name in names}
    gap, change = (torch.tensor(list(each.values())).norm() for each in (gaps, changes))
    worst = max(names, key=lambda name: gaps[name] / (changes[name] + 1e-3 * change))
    is_close = gaps[worst] <= MOST_OFF_IN_A_TENSOR * (changes[worst] + 1e-3 * change)
    if gap <= MOST_OFF * change and is_close:
        return ""
    return f"{gap / change:.2%} off, and {worst} by {gaps[worst] / (changes[worst] + 1e-12):.2%}"
