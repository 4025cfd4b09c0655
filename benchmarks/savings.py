"""What the toggles that save bytes or activations save, on the benchmark's transformer.

launch/torchrun.sh 2 benchmarks/savings.py
"""

import contenders
import instruments
import tables
import torch
from workloads import TRANSFORMER, loss_of, tokens

import metaopt

# Each with its configs, and the updates over which to count.
SENDERS = {
    "data_parallel": ({}, 4),
    "fp16_allreduce": ({}, 4),
    "amp": ({"mode": "master"}, 4),
    "powersgd": ({"start_step": 0}, 4),
    "dgc": ({"sparsity": [0.999]}, 4),
    "bmuf": ({"global_sync_iter": 50}, 50),
    "diloco": ({"inner_steps": 500}, 500),
}


def traffic(name: str, configs: dict, updates: int) -> float:
    """Megabytes for an update. They don't depend on the batch, so that is tiny."""
    cluster = metaopt.init()
    model = TRANSFORMER.model(cluster.device)
    sgd = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    fields = {name: True, f"{name}_configs": configs}
    contender = contenders.composed(model, sgd, over_tcp=True, **fields)
    drawn = tokens(torch.Generator().manual_seed(cluster.rank), rows=1, length=1)
    batch = tuple(tensor.to(cluster.device) for tensor in drawn)
    contender.step([batch])
    return instruments.bytes_sent(lambda: contender.step([batch] * updates)) / updates / 1e6


def activations(recompute: bool) -> float:
    """Megabytes that a forward pass leaves held."""
    device = metaopt.init().device
    model, batch = TRANSFORMER.model(device), TRANSFORMER.batch(torch.Generator(), device)
    contender = contenders.ours(model, recompute=recompute)
    contender.step([batch])
    before, _ = instruments.held_and_peak()
    loss = loss_of(model, batch)
    after, _ = instruments.held_and_peak()
    contender.optimizer.minimize(loss)
    return instruments.most_of_any_rank(after - before)[0]


def main() -> None:
    args = instruments.parser_for(__doc__).parse_args()
    sent = {
        name: {"configs": configs, "sent": traffic(name, configs, updates)}
        for name, (configs, updates) in SENDERS.items()
    }
    instruments.return_freed_memory_at_once()
    held = {"plain": activations(False), "recompute": activations(True)}
    instruments.publish(args, {"traffic": sent, "activations": held}, tables.savings)


if __name__ == "__main__":
    main()
