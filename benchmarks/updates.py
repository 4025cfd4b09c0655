"""The time of one LARS, LAMB or Lion update of the benchmark's transformer, beside timm's.

    launch/python.sh benchmarks/updates.py

It needs `pip install --no-deps timm`. LARS and LAMB are timed through `compose`, whose step also
checks for inf and NaN, and as plain optimizers.
"""

import random
import time
from collections.abc import Callable, Iterator

import contenders
import instruments
import tables
import torch
from instruments import WARM_UP
from torch import nn
from workloads import TRANSFORMER

import metaopt

Builder = Callable[[nn.Module], torch.optim.Optimizer]


def composed(rule: str, inner: type, **settings: object) -> Builder:
    strategy = metaopt.DistributedStrategy(strict=True, **{rule: True})
    return lambda m: metaopt.compose(m, inner(m.parameters(), **settings), strategy)[1]


def plain(kind: type, **settings: object) -> Builder:
    return lambda model: kind(model.parameters(), **settings)


def races() -> Iterator[dict[str, Builder]]:
    """Those in one race compute the same. The last is the peer."""
    lars, lamb, lion = map(contenders.timm_optimizer, ["Lars", "Lamb", "Lion"])
    yield {
        "metaopt LARS": composed("lars", torch.optim.SGD, lr=2.0, momentum=0.9),
        "metaopt plain LARS": plain(metaopt.optim.Lars, lr=2.0),
        "timm LARS": plain(lars, lr=2.0, momentum=0.9, weight_decay=0.0005),
    }
    yield {
        "metaopt LAMB": composed("lamb", torch.optim.AdamW, lr=0.006, eps=1e-6),
        "metaopt plain LAMB": plain(metaopt.optim.Lamb, lr=0.006),
        "timm LAMB": plain(lamb, lr=0.006, max_grad_norm=None),  # Ours doesn't clip either.
    }
    yield {
        "metaopt Lion": plain(metaopt.optim.Lion, lr=1e-4, weight_decay=0.1),
        "timm Lion": plain(lion, lr=1e-4, weight_decay=0.1),
    }


def measure(rounds: int) -> dict[str, list[float]]:
    """The milliseconds of each contender's `rounds` updates, which are taken in turn."""
    device, order = metaopt.init().device, random.Random(0)
    settle = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    times: dict[str, list[float]] = {}
    for race in races():
        times |= {name: [] for name in race}
        models = {name: TRANSFORMER.model(device) for name in race}
        optimizers = {name: build(models[name]) for name, build in race.items()}
        *_, peer = models.values()
        for _ in range(WARM_UP + rounds):
            drawn = [torch.randn_like(p) for p in peer.parameters()]
            for name in order.sample(list(race), len(race)):
                # The gradients outlive the step, so that no one pays for freeing them.
                gradients = [gradient.clone() for gradient in drawn]
                for p, gradient in zip(models[name].parameters(), gradients, strict=True):
                    p.grad = gradient
                settle()
                start = time.perf_counter()
                optimizers[name].step()
                settle()
                times[name].append(round(1000 * (time.perf_counter() - start), 2))
        for model in models.values():
            for mine, theirs in zip(model.parameters(), peer.parameters(), strict=True):
                # timm's float32 norms are off by about 1e-4, and its steps with them.
                assert (mine - theirs).norm() <= 5e-4 * theirs.norm()
    return {name: values[WARM_UP:] for name, values in times.items()}


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    torch.set_num_threads(1)
    instruments.publish(args, measure(args.rounds), tables.updates)


if __name__ == "__main__":
    main()
