"""Times real updates under given strategies. forecasts.py launches it.

    launch/torchrun.sh 2 benchmarks/real_steps.py CASES.json

A case has a `model` folder, what to `set` in an empty strategy, a `batch_size`, a `length` and the
`rows` of an update.
"""

import contextlib
import gc
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import instruments
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import metaopt
from metaopt.launch.handover import apply_settings

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support.measure import over_sockets, tensor_bytes, tensor_peak


def updater(case: dict) -> Callable[[], None]:
    """Collective. What makes one update, with the optimizer that `metaopt plan` assumes."""
    torch.manual_seed(0)
    cluster, config = metaopt.init(), AutoConfig.from_pretrained(case["model"])
    model = AutoModelForCausalLM.from_config(config).to(cluster.device)
    apply_settings(strategy := metaopt.DistributedStrategy(), case["set"])
    # At this rate a router stays as even as it starts, as a balancing loss would keep it.
    _, optimizer = metaopt.compose(model, torch.optim.AdamW(model.parameters(), 1e-6), strategy)
    generator = torch.Generator().manual_seed(cluster.data_rank)
    shape = (case["batch_size"], case["length"])
    micro_batches = case["rows"] // shape[0] // cluster.data_size  # A later compose changes that.

    def update() -> None:
        for _ in range(micro_batches):
            ids = torch.randint(config.vocab_size, shape, generator=generator).to(cluster.device)
            optimizer.train_batch({"input_ids": ids, "labels": ids})

    return update


def hide_imports_from_collector(case: dict) -> None:
    """Collective. Each case collects garbage, which takes long among the imports' objects."""
    updater(case)()
    gc.collect()
    gc.freeze()


def seconds(case: dict, updates: int, warm_up: int = 2) -> float:
    """Collective. The median."""
    instruments.release_memory()
    update = updater(case)
    times = [instruments.timed(update) for _ in range(warm_up + updates)]
    return statistics.median(times[warm_up:]) / 1000


def peak(case: dict) -> float:
    """Collective. The most bytes of tensors on any rank. Shared memory would hide some."""
    before = tensor_bytes()
    with over_sockets():
        update = updater(case)
    update()
    return instruments.most_of_any_rank(tensor_bytes() - before + tensor_peak(update))[0]


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--updates", type=int, default=5, help="timed for each case")
    args = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        cases = json.loads(args.cases.read_text())
        hide_imports_from_collector(cases[0])
        figures = [seconds(case, args.updates) for case in cases]
    instruments.publish(args, figures, lambda _: f"Ran {len(figures)} cases.")


if __name__ == "__main__":
    main()
