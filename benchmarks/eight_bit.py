"""AdamW with 8-bit state, beside float32: its memory, and its held-out loss on real text.

launch/torchrun.sh 2 benchmarks/eight_bit.py
"""

import contenders
import convergence
import instruments
import tables
import torch
from workloads import loss_of

import metaopt

UPDATES, SEEDS = 600, 2


def run(state_dtype: torch.dtype, seed: int) -> dict[str, float]:
    cluster, (train, held_out) = metaopt.init(), convergence.corpus()
    torch.manual_seed(seed)
    model = convergence.ByteModel().to(cluster.device)
    inner = metaopt.optim.AdamW(model.parameters(), convergence.LR, state_dtype=state_dtype)
    contender = contenders.composed(model, inner, gradient_clip=True, sharding=True)
    decay = torch.optim.lr_scheduler.PolynomialLR(contender.optimizer, UPDATES)
    data = torch.Generator().manual_seed(1000 * seed + cluster.rank)
    for picks in torch.randint(len(train), (UPDATES, convergence.ROWS), generator=data):
        contender.step([convergence.batch_of(train[picks])])
        decay.step()
    values = [value for state in inner.state.values() for value in state.values()]
    own = sum(value.nbytes for value in values if isinstance(value, torch.Tensor))
    with torch.no_grad():
        loss = loss_of(model, convergence.batch_of(held_out)).item()
    return {"bytes": int(cluster.gather(torch.tensor(own)).sum()), "loss": round(loss, 4)}


def main() -> None:
    args = instruments.parser_for(__doc__).parse_args()
    torch.set_num_threads(1)
    figures = {
        name: [run(getattr(torch, name), seed) for seed in range(SEEDS)]
        for name in ("int8", "float32")
    }
    instruments.publish(args, figures, tables.eight_bit)


if __name__ == "__main__":
    main()
