"""The first choice of `metaopt plan --search`, beside the best of all layouts that really fit.

    python benchmarks/searches.py

Every layout runs briefly with nothing recomputed. Since recomputing only adds time, those that are
then far behind a layout that fits can't win. The others get the least recomputation with which
their measured peak fits, and the fastest of them take turns with the search's choice.
"""

import contextlib
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path

import forecasts
import instruments
import planning_tables
import real_steps

import metaopt
from metaopt.planning.changes import changed
from metaopt.planning.layouts import Layout, all_layouts, recompute_shares

ROWS, LENGTH = 4, 128
LIMIT = 0.75
"""The memory of a rank, as a share of the peak that is forecast for plain data parallelism."""
FAR_BEHIND, FINALISTS, ROUNDS = 1.15, 3, 9
ONE_HOST, TWO_HOSTS = forecasts.PLACES
CASES = [("Mixtral", ONE_HOST), ("Llama", ONE_HOST), ("Llama", TWO_HOSTS)]


def race(task: dict) -> dict:
    """Collective. `task` has the search's `choice`, which is a case of real_steps.py."""
    cluster, choice, config = metaopt.init(), task["choice"], forecasts.MODELS[task["model"]]
    blocks, experts = config["num_hidden_layers"], config.get("num_local_experts", 0)

    def case_of(layout: Layout, share: float = 0.0) -> dict:
        toggles = layout._replace(recompute=share).toggles()
        settings = changed(metaopt.DistributedStrategy(), toggles)[1]
        return choice | {"set": settings, "batch_size": layout.batch_size}

    def briefly(case: dict) -> float:
        return cluster.mean(real_steps.seconds(case, updates=1, warm_up=1))

    def fits(case: dict) -> bool:
        return real_steps.peak(case) <= task["limit"]

    real_steps.hide_imports_from_collector(choice)
    plain = {}
    for layout in all_layouts(cluster.hosts, ROWS, blocks=blocks, experts=experts, length=LENGTH):
        with contextlib.suppress(metaopt.StrategyError):
            plain[layout] = briefly(case_of(layout))
    fitting, best, too_large = [], math.inf, 0
    for layout in sorted(plain, key=plain.get):
        if plain[layout] > FAR_BEHIND * best:
            break
        least, *more = (case_of(layout, share) for share in recompute_shares(blocks))
        if not fits(least):
            too_large += 1
            least = fits(more[-1]) and next(filter(fits, more))
        if least:
            fitting.append((seconds := briefly(least), least))
            best = min(best, seconds)

    fastest = [case for _, case in sorted(fitting, key=lambda pair: pair[0]) if case != choice]
    finalists = [choice, *fastest[:FINALISTS]]
    updaters = list(map(real_steps.updater, finalists))
    rounds = [list(map(instruments.timed, updaters)) for _ in range(1 + ROUNDS)][1:]
    medians = [statistics.median(times) / 1000 for times in zip(*rounds, strict=True)]
    del updaters
    return task | {
        "layouts": len(plain),
        "too_large": too_large,
        "choice": choice["set"],
        "choice_seconds": medians[0],
        "choice_peak": real_steps.peak(choice),
        "best": finalists[medians.index(min(medians))]["set"],
        "best_seconds": min(medians),
    }


def search(model: str, folder: str, place: forecasts.Place, hardware: Path) -> dict:
    """The task for `race`."""
    case = {"model": folder, "set": [], "length": LENGTH, "rows": ROWS}
    limit = LIMIT * place.plan(hardware, case, "--batch-size", ROWS // 2)["peak_memory_per_rank"]
    words = ["--search", "--global-batch-size", ROWS, "--memory-gb", limit / 1e9]
    first = place.plan(hardware, case, *words)["layouts"][0]
    choice = case | {key: first[key] for key in ("set", "batch_size")}
    facts = {"model": model, "place": place.name, "forecast": first["seconds_per_update"]}
    return facts | {"choice": choice, "limit": limit}


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("task", nargs="?", type=Path, help="given only to the ranks that it starts")
    args = parser.parse_args()
    if args.task:
        with contextlib.redirect_stdout(sys.stderr):
            figures = race(json.loads(args.task.read_text()))
        instruments.publish(args, figures, json.dumps)
        return
    forecasts.use_cpus()
    with tempfile.TemporaryDirectory() as folder, forecasts.two_planners() as planners:
        files = {p: p.measure_hardware(Path(folder, f"{p.rate}.yaml")) for p in forecasts.PLACES}
        arguments = [(m, forecasts.model_folder(Path(folder), m), p, files[p]) for m, p in CASES]
        tasks = list(planners.map(search, *zip(*arguments, strict=True)))
        pairs = zip(CASES, tasks, strict=True)
        figures = [place.launch("searches.py", task) for (_, place), task in pairs]
    instruments.publish(args, figures, planning_tables.searches)


if __name__ == "__main__":
    main()
