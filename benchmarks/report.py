"""Writes the tables and plots of the manual from the benchmarks' figures.

    python benchmarks/report.py

In a page, it replaces what stands between `<!-- NAME -->` and `<!-- end -->`.
"""

import collections
import json
import re
from collections.abc import Callable
from pathlib import Path

import planning_tables
import tables
from goals import LARGE_PARTS, OURS, fine_tuning_races, goals_table, races_with_ddp
from published.table import published_runs

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results.json"
PAGES = [ROOT / "README.md", ROOT / "docs/performance.md"]

NOT_RUN = "This has not been run here."


def load() -> dict:
    return json.loads(RESULTS.read_text(encoding="utf-8"))


def save(results: dict) -> None:
    lines = [f"{json.dumps(name)}: {json.dumps(part)}" for name, part in results.items()]
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def headline(results: dict) -> str:
    times = results["peers"]["ms"]["loopback"]
    pairs = [(1, "DDP"), (1, "DeepSpeed ZeRO-1"), (3, "FSDP2 stage 3")]
    shared, over_tcp = (
        [f"{tables.ratio(times[OURS[stage] + way], times[peer]):.2f}" for stage, peer in pairs]
        for way in ("", " over TCP")
    )
    return (
        "With shared memory, a step at stage 1 takes {} of tuned DDP's time and {} of DeepSpeed "
        "ZeRO-1's, and one at stage 3 takes {} of FSDP2's.\n"
        "Over TCP, which the peers use and several hosts get, those figures are {}, {} and {}.\n"
        "Both were measured on two ranks of one machine: {}."
    ).format(*shared, *over_tcp, results["machines"]["peers"])


def less_work(results: dict) -> str:
    rows = [
        [tables.JOBS[job], peer, f"{own / theirs:.2f}"]
        for job, peer, own, theirs, _ in fine_tuning_races(results["fine_tuning"])
        if job != "dense"
    ]
    return tables.table(["With `auto=True`", "Against", "Our share of its time"], rows, 2)


def machines(results: dict) -> str:
    parts = collections.defaultdict(list)
    for part, machine in results["machines"].items():
        parts[machine].append(f"`{part}`")
    rows = [[machine, ", ".join(names)] for machine, names in parts.items()]
    return tables.table(["Measured on", "Parts"], rows, 2)


SECTIONS: dict[str, Callable[[dict], str]] = {
    "machines": machines,
    "headline": headline,
    "less_work": less_work,
    "profiles": lambda results: tables.profiles(results["fine_tuning"]),
    "goals": goals_table,
    "links": lambda results: tables.links(races_with_ddp(results)),
    "release": lambda results: tables.revisions(results["release"]),
    "large_model": lambda results: tables.large_model([results[name] for name in LARGE_PARTS]),
    "published_runs": lambda results: published_runs(results["published_runs"]),
    "forecasts": lambda results: planning_tables.forecasts(results["forecasts"]),
    "searches": lambda results: planning_tables.searches(results["searches"]),
    "search_time": lambda results: planning_tables.search_time(results["search_time"]),
    "watching": lambda results: planning_tables.watching(results["watching"]),
}


def filled(page: str, results: dict) -> str:
    def fill(match: re.Match) -> str:
        name = match[1]
        try:
            if name in SECTIONS:
                text = SECTIONS[name](results)
            else:  # One part, which is a race unless it has a table of its own.
                text = getattr(tables, name, tables.steps)(results[name])
        except KeyError:
            text = NOT_RUN
        return f"<!-- {name} -->\n{text}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", fill, page, flags=re.DOTALL)


def write(results: dict) -> None:
    import plots

    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    drawn = {
        "peers": plots.steps,
        "convergence": plots.convergence,
        "fine_tuning": plots.fine_tuning,
    }
    for name, plot in drawn.items():
        if name in results:
            plot(results[name], ROOT / f"docs/{plot.__name__}.png")


if __name__ == "__main__":
    write(load())
