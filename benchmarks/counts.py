"""What one rank's step launches on an accelerator, beside DDP's and FSDP2's, in a rehearsal.

    python benchmarks/counts.py                 the counts on 8 ranks, and host time on 8 and 1,024
    python benchmarks/counts.py --rounds 0      the counts alone, which need no quiet machine

The model has Llama-7B's list of 291 tensors at a small width, and buckets are scaled to match.
"""

import argparse
import contextlib
import dataclasses
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import tables
import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import FakeWork
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import metaopt
from metaopt.reduce import data_parallel

WIDTH, INNER, VOCABULARY, DEPTH = 64, 172, 500, 32
SCALE = (WIDTH / 4096) ** 2
FEW, MANY = 8, 1024

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "set_", "resize_", "promote_", "_local_scalar")
_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "nonzero"}

Step = Callable[[], object]


class Block(nn.Module):
    """Llama's nine tensors. What it computes from them does not matter here."""

    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, INNER, bias=False) for _ in range(2))
        self.down = nn.Linear(INNER, WIDTH, bias=False)
        self.before, self.after = (nn.Parameter(torch.ones(WIDTH)) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = x * self.before
        x = x + self.o(self.q(h) * self.k(h) * self.v(h))
        h = x * self.after
        return (x + self.down(self.gate(h) * self.up(h))).tanh()


def llama_tensors(depth: int = DEPTH) -> nn.Sequential:
    torch.manual_seed(0)
    ends = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *(Block() for _ in range(depth)), *ends)


def loss_of(model: nn.Module) -> torch.Tensor:
    return model(torch.zeros(2, dtype=torch.long)).float().square().mean()


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


def foreach_adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), foreach=True)


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def plain(model: nn.Module) -> Step:
    optimizer = adamw(model)

    def step() -> None:
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def ddp(model: nn.Module) -> Step:
    options = {"gradient_as_bucket_view": True, "static_graph": True, "bucket_cap_mb": 25 * SCALE}
    wrapped = DistributedDataParallel(model, **options)
    wrapped.register_comm_hook(None, all_reduce)
    return plain(wrapped)


def all_reduce(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP's own needs a future with the result, which the fake group does not give."""
    dist.all_reduce(bucket.buffer())
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def fsdp2(model: nn.Sequential) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model[1:-2], model]:
        fully_shard(module, mesh=mesh)
    return plain(model)


def ours(model: nn.Module, stage: int, inner: Callable = adamw, offload=False, **fields) -> Step:
    buckets = {"bucket_mb": 16 * SCALE}
    fields |= {"sharding": stage > 0, "data_parallel_configs": buckets}
    fields |= {"sharding_configs": {"stage": max(stage, 1), "offload": offload, **buckets}}
    strategy = metaopt.DistributedStrategy(strict=True, **fields)
    with mock.patch.object(data_parallel, "FIRST_BUCKET_BYTES", int(2**20 * SCALE)):
        model, optimizer = metaopt.compose(model, inner(model), strategy)

    def step() -> None:
        optimizer.backward(loss_of(model))
        optimizer.step()
        optimizer.zero_grad()
        assert optimizer.last_step.applied

    return step


MASTERS = {"amp": True, "amp_configs": {"dtype": "bfloat16", "mode": "master"}}
STAGES = ["data parallel", "stage 1", "stage 2", "stage 3"]
BASIC = {"DDP": ddp, "FSDP2": fsdp2}
BASIC |= {f"metaopt {name}": partial(ours, stage=stage) for stage, name in enumerate(STAGES)}
CONTENDERS = BASIC | {
    **{
        f"metaopt {name}, master weights": partial(ours, stage=stage, **MASTERS)
        for stage, name in enumerate(STAGES)
    },
    "metaopt stage 1, clipping": partial(ours, stage=1, gradient_clip=True),
    "metaopt stage 1, foreach AdamW, clipping, no check": partial(
        ours, stage=1, inner=foreach_adamw, gradient_clip=True, skip_nonfinite=False
    ),
    "metaopt stage 1, LARS": partial(ours, stage=1, inner=sgd, lars=True),
    "metaopt stage 1, LAMB": partial(ours, stage=1, lamb=True),
    "metaopt stage 1, offload": partial(ours, stage=1, offload=True, **MASTERS),
}


@dataclasses.dataclass
class Counts:
    operations: int = 0
    """Those that stand for a kernel launch: no views, allocations or collectives."""
    collectives: int = 0
    early_reads: int = 0
    """Reads by the host of what this step computed, before its last update kernel was queued."""


class Counter(TorchDispatchMode):
    """There is no device here. So what this step computes from the weights counts as on it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.counts, self.reads = Counts(), 0
        # The storages are held, so that none is mistaken for an earlier one.
        self._on_device = {id(s): s for s in _storages(list(model.parameters()))}

    def is_on_device(self, things: object) -> bool:
        return any(id(storage) in self._on_device for storage in _storages(things))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and kind is not nn.Parameter for kind in types):
            return NotImplemented  # A subclass comes back with its plain tensors.
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        if function.namespace in ("c10d", "_c10d_functional"):
            self.counts.collectives += name != "wait_tensor"
        elif function.namespace != "profiler" and not function.is_view:
            per_tensor = name == "_foreach_mul_" and _has_scalar_tensors(args[1])
            launches = len(args[0]) if per_tensor else 1
            self.counts.operations += 0 if name.startswith(_NO_KERNEL) else launches
        if self.is_on_device((args, kwargs)):
            written = args[:1] if name.endswith("_") else kwargs or {}
            self._on_device |= {id(s): s for s in _storages((result, written))}
        if name.startswith(("_fused_", "_foreach_addcdiv_")):
            self.counts.early_reads = self.reads
        return result


class Reads(TorchFunctionMode):
    def __init__(self, counter: Counter) -> None:
        super().__init__()
        self._counter = counter

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in _READS:
            self._counter.reads += self._counter.is_on_device(args[0])
        return function(*args, **kwargs or {})


def _has_scalar_tensors(factors: object) -> bool:
    """Then a foreach operation falls back to a launch for each."""
    return isinstance(factors, list) and getattr(factors[0], "ndim", None) == 0


def _storages(things: object) -> list[torch.UntypedStorage]:
    tensors = (getattr(leaf, "_local_tensor", leaf) for leaf in tree_leaves(things))
    return [t.untyped_storage() for t in tensors if type(t) in (torch.Tensor, nn.Parameter)]


@contextlib.contextmanager
def rehearsal(ranks: int) -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def warmed_up(build: Callable[[nn.Module], Step], model: nn.Module) -> Step:
    step = build(model)
    for _ in range(3):  # DDP makes its buckets anew in the third.
        step()
    return step


def count(build: Callable[[nn.Module], Step], ranks: int = FEW, depth: int = DEPTH) -> Counts:
    with rehearsal(ranks):
        step = warmed_up(build, model := llama_tensors(depth))
        with Counter(model) as counter, Reads(counter):
            step()
    return counter.counts


def host_time(build: Callable[[nn.Module], Step], ranks: int, rounds: int) -> list[float]:
    """Milliseconds of each step."""
    with rehearsal(ranks):
        step, times = warmed_up(build, llama_tensors()), []
        with free_collectives():
            for _ in range(rounds):
                start = time.perf_counter()
                step()
                times.append(round(1000 * (time.perf_counter() - start), 2))
    return times


@contextlib.contextmanager
def free_collectives() -> Iterator[None]:
    """The fake group's gathers and scatters make a view for each rank. Inside, they do nothing."""
    names = [name for name in vars(dist.ProcessGroup) if "gather" in name or "scatter" in name]
    with mock.patch.multiple(
        dist.ProcessGroup, **dict.fromkeys(names, lambda *_, **__: FakeWork())
    ):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of contenders' names")
    parser.add_argument("--rounds", type=int, default=9, help="steps to time on each size")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Weights that were never gathered may hold any bits.

    alone, figures = count(plain).operations, {}
    for name, build in CONTENDERS.items():
        if any(part in name for part in args.only):
            counts = count(build)
            figures[name] = dataclasses.asdict(counts) | {"operations": counts.operations - alone}
            if args.rounds and name in BASIC:
                times = (host_time(build, ranks, args.rounds) for ranks in (FEW, MANY))
                figures[name]["ms"] = list(map(statistics.median, times))
    if args.json:
        args.json.write_text(json.dumps(figures))
    print(tables.counts(figures))


if __name__ == "__main__":
    main()
