"""Time to a fixed held-out loss, for a small language model on real text.

    launch/torchrun.sh 2 benchmarks/convergence.py

The text is the language reference that ships with Python, as bytes. The clock stops to evaluate.
"""

import pydoc_data.topics
from collections.abc import Iterator
from functools import partial

import contenders
import instruments
import tables
import torch
from contenders import Contender
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from workloads import Batch, loss_of

import metaopt

CONTEXT, ROWS = 64, 4
"""256 tokens on each rank, as in the other benchmarks."""
LR, BLOCK, MOST_UPDATES = 2e-3, 50, 3000


class ByteModel(nn.Module):
    def __init__(self, width: int = 128, depth: int = 4) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.bytes(text) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, text.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


def corpus() -> tuple[torch.Tensor, torch.Tensor]:
    """Rows to train on, and every 64th to hold out. A paragraph that repeats is taken once."""
    text = "\n\n".join(pydoc_data.topics.topics.values())
    paragraphs = dict.fromkeys(" ".join(each.split()) for each in text.split("\n\n"))
    data = torch.tensor(list("\n".join(paragraphs).encode()))
    rows = data[: len(data) - len(data) % (CONTEXT + 1)].view(-1, CONTEXT + 1)
    held_out = torch.arange(len(rows)) % 64 == 0
    return rows[~held_out], rows[held_out]


def batch_of(rows: torch.Tensor) -> Batch:
    rows = rows.to(metaopt.init().device)
    return rows[:, :-1], rows[:, 1:]


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=LR, fused=True)


def ours(name: str, configs: dict, model: nn.Module) -> Contender:
    fields = {name: True, f"{name}_configs": configs}
    return contenders.composed(model, adamw(model), gradient_clip=True, **fields)


def ddp(model: nn.Module) -> Contender:
    return contenders.plain(
        nn.parallel.DistributedDataParallel(model, **contenders.DDP), adamw(model)
    )


def accumulating_ddp(model: nn.Module) -> Contender:
    return contenders.plain(contenders.accumulating_ddp(model), adamw(model))


def post_local_sgd(model: nn.Module, period: int = BLOCK) -> Contender:
    """With replicas of one rank its DDP hook would do nothing, so there is no DDP to pay for."""
    from torch.distributed.optim import PostLocalSGDOptimizer

    averager = PeriodicModelAverager(period, warmup_steps=period - 1)
    return contenders.plain(model, PostLocalSGDOptimizer(adamw(model), averager))


# Each with its micro-batches in a window, and its updates between two evaluations.
FIELD = {
    "DDP": (ddp, 1, 10),
    "DDP, 8 micro-batches": (accumulating_ddp, 8, 5),
    "post-local SGD": (post_local_sgd, 1, BLOCK),
    "metaopt localsgd": (partial(ours, "localsgd", {"k_steps": BLOCK, "begin_step": 0}), 1, BLOCK),
    "metaopt bmuf": (partial(ours, "bmuf", {"global_sync_iter": BLOCK}), 1, BLOCK),
    "metaopt diloco": (partial(ours, "diloco", {"inner_steps": BLOCK}), 1, BLOCK),
}


def curve(entry: tuple, seed: int, target: float) -> Iterator[tuple[int, float, float]]:
    """Updates, seconds and held-out loss, until that is down to `target`."""
    cluster, (train, held_out) = metaopt.init(), corpus()
    build, micro_batches, stride = entry
    torch.manual_seed(seed)
    model = ByteModel().to(cluster.device)
    contender, seconds = build(model), 0.0
    data = torch.Generator().manual_seed(1000 * seed + cluster.rank)

    def advance() -> None:
        for _ in range(stride):
            picks = torch.randint(len(train), (micro_batches, ROWS), generator=data)
            contender.step([batch_of(rows) for rows in train[picks]])

    for updates in range(stride, MOST_UPDATES + 1, stride):
        seconds += instruments.timed(advance) / 1000
        own = held_out[cluster.rank :: cluster.world_size]
        with torch.no_grad():
            loss = float(cluster.mean(loss_of(model, batch_of(own)), weight=len(own)))
        yield updates, round(seconds, 2), round(loss, 4)
        if loss <= target:
            return


def race(field: dict[str, tuple], seed: int, target: float) -> dict[str, list]:
    """All who have not arrived take a stride in turn."""
    running = {name: curve(entry, seed, target) for name, entry in field.items()}
    points = {name: [] for name in field}
    while running:
        for name in list(running):
            if (point := next(running[name], None)) is None:
                del running[name]
            else:
                points[name].append(point)
    return points


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--target", type=float, default=2.2, help="in nats for each byte")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    runs = [race(FIELD, seed, args.target) for seed in range(args.seeds)]
    instruments.publish(args, {"target": args.target, "runs": runs}, tables.convergence)


if __name__ == "__main__":
    main()
