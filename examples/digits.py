"""Train a small network on scikit-learn's handwritten digits.

python examples/digits.py --strategy lars
launch/torchrun.sh 4 examples/digits.py --strategy all_five
launch/mpirun.sh 4 examples/digits.py --strategy all_five
"""

import argparse
import math
from contextlib import nullcontext

import resuming
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import metaopt


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--strategy", metavar="FILE_OR_PRESET", help="default: the launcher's, or lars"
    )
    parser.add_argument("--epochs", type=positive, default=60)
    parser.add_argument("--batch", type=positive, default=128, help="images in a window, all ranks")
    parser.add_argument("--lr", type=float, help="default: 2.0 with lars, 0.02 with lamb, else 0.1")
    parser.add_argument("--seed", type=int, default=0)
    resuming.add_argument(parser)
    return parser.parse_args(words)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, but is {text}")
    return int(text)


def load_data() -> tuple[TensorDataset, TensorDataset]:
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images / 16, labels, test_size=0.25, random_state=0, stratify=labels)
    train_x, test_x, train_y, test_y = map(torch.tensor, parts)
    return TensorDataset(train_x.float(), train_y), TensorDataset(test_x.float(), test_y)


def optimizer_for(
    model: nn.Module, strategy: metaopt.DistributedStrategy, lr: float | None
) -> torch.optim.Optimizer:
    if lr is None:
        lr = 2.0 if strategy.lars else 0.02 if strategy.lamb else 0.1
    if strategy.lamb:
        return torch.optim.AdamW(model.parameters(), lr=lr)
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)


def fit(strategy: metaopt.DistributedStrategy, args: argparse.Namespace) -> float | None:
    """Returns the held-out accuracy, or `None` if a signal has stopped the run."""
    checkpoints = resuming.checkpoints_in(args.checkpoints)
    cluster = metaopt.init(handle_signals=checkpoints is not None)
    train, held_out = load_data()

    torch.manual_seed(args.seed)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(cluster.device)
    model, optimizer = metaopt.compose(model, optimizer_for(model, strategy, args.lr), strategy)
    cluster.print(optimizer.plan)

    k_steps = strategy.gradient_accumulation_configs["k_steps"]
    k_steps = k_steps if strategy.gradient_accumulation else 1
    micro_batch = max(1, args.batch // (cluster.world_size * k_steps))
    sampler = cluster.sampler(train, seed=args.seed)
    loader = DataLoader(train, micro_batch, sampler=sampler)
    windows = args.epochs * math.ceil(len(train) / (micro_batch * cluster.world_size * k_steps))
    decay = torch.optim.lr_scheduler.PolynomialLR(optimizer, total_iters=windows)
    scheduler = optimizer.wrap_scheduler(decay)

    if checkpoints:
        checkpoints.resume(model, optimizer)
    if optimizer.windows:
        cluster.print(f"resuming after {optimizer.windows} windows")

    epochs = tqdm(
        range(sampler.epoch, args.epochs),
        unit="epoch",
        disable=not cluster.is_main,
        mininterval=0.5,
    )
    for _ in epochs:
        for x, y in cluster.iterate(loader):
            loss = F.cross_entropy(model(x.to(cluster.device)), y.to(cluster.device))
            optimizer.backward(loss, weight=len(y))
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            epochs.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            if optimizer.should_stop:
                checkpoints.save(model, optimizer)
                cluster.print(f"stopped and saved after {optimizer.windows} windows")
                return None
        optimizer.flush()
        if checkpoints:
            checkpoints.save(model, optimizer, blocking=False)
    optimizer.synchronize()

    x, y = (t.to(cluster.device) for t in held_out[list(cluster.sampler(held_out, shuffle=False))])
    with torch.no_grad(), optimizer.averaged_weights() if strategy.ema else nullcontext():
        hits = (metaopt.quantize(model) if strategy.qat else model)(x).argmax(dim=1) == y
    return float(cluster.mean(hits.float().mean(), weight=len(y)))


def main() -> None:
    args = parse_arguments()
    if args.strategy is None:
        strategy = metaopt.DistributedStrategy.from_env("lars")
    else:
        strategy = metaopt.DistributedStrategy.load(args.strategy)
    if (accuracy := fit(strategy, args)) is not None:
        metaopt.init().print(f"held-out accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    try:
        main()
    except (metaopt.StrategyError, metaopt.CheckpointError) as error:
        raise SystemExit(f"error: {error}") from None
