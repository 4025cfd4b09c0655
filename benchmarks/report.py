"""Writes the tables and plots of the manual from the benchmarks' figures.

    python benchmarks/report.py

In a page, it replaces what stands between `<!-- NAME -->` and `<!-- end -->`.
"""

import collections
import contextlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import tables

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results.json"
PAGES = [ROOT / "README.md", ROOT / "docs/performance.md"]

NOT_RUN = "This has not been run here."
MODELS = ("transformer", "large", "resnet", "tensors")
TWO_BUCKETS = 2 * 16 * 2**20 / 1e6
OURS = ["metaopt data parallel", *(f"metaopt stage {stage}" for stage in (1, 2, 3))]
PEERS = [
    ["DDP", "Accelerate"],
    ["ZeroRedundancyOptimizer", "DeepSpeed ZeRO-1"],
    ["FSDP2 stage 2", "DeepSpeed ZeRO-2"],
    ["FSDP2 stage 3", "DeepSpeed ZeRO-3"],
]
TENSOR_PARTS = {"tensor": "Tensor parallel", "tensor_sharded": "Tensor parallel and stage 3"}
LARGE_PARTS = {"large_on_3": 3, "large_on_4": 4}

Goal = tuple[str, str, list[float], list[float], float]
"""Ours, the peer, each one's figures by round, and the most that their ratio should be."""


def load() -> dict:
    return json.loads(RESULTS.read_text(encoding="utf-8"))


def save(results: dict) -> None:
    lines = [f"{json.dumps(name)}: {json.dumps(part)}" for name, part in results.items()]
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def short(name: str) -> str:
    return name.removeprefix("metaopt ").capitalize()


def races_with_ddp(results: dict) -> list[dict]:
    names = [f"{model}-{place}" for model in MODELS for place in ("loopback", "apart")]
    return [results[name] for name in names if name in results]


def goals(results: dict) -> Iterator[Goal]:
    """Those whose parts have been run."""
    with contextlib.suppress(KeyError):
        times, facts = results["peers"]["ms"]["loopback"], results["peers"]["facts"]
        fastest = min(PEERS[3], key=lambda name: median(times[name]))
        for stage, peer, limit in [
            (1, "DeepSpeed ZeRO-1", 0.7),
            (2, "DeepSpeed ZeRO-2", 0.7),
            (2, "FSDP2 stage 2", 0.7),
            (3, fastest, 0.8),
            (1, "DDP", 1.0),
            (1, "no communication", 1.12),
        ]:
            yield f"Stage {stage}, step", peer, times[OURS[stage]], times[peer], limit
        for stage in (1, 2):
            sizes = ([facts[name]["sent"]] for name in (f"{OURS[stage]} over TCP", "DDP"))
            yield f"Stage {stage}, bytes over TCP", "DDP", *sizes, 1.02
    if races := [(r["model"], *each) for r in races_with_ddp(results) for each in r["ms"].items()]:
        model, link, times = max(races, key=lambda race: tables.ratio(*race[2].values()))
        yield f"Data parallel, step at its worst ({model}, {link})", "DDP", *times.values(), 1.03
    with contextlib.suppress(KeyError):
        overlapped, _, ddp, sharded, fsdp = results["hosts"]["ms"]["1gbit"].values()
        yield "Stage 1 with `overlap_gather`, step at 1 Gbit/s", "DDP", overlapped, ddp, 0.85
        yield "Stage 3, step at 1 Gbit/s", "FSDP2 stage 3", sharded, fsdp, 0.6
    for part, name in TENSOR_PARTS.items():
        with contextlib.suppress(KeyError):
            shared, over_tcp, theirs = results[part]["ms"]["loopback"].values()
            yield f"{name}, step", "the same by hand", shared, theirs, 1.0
            yield f"{name}, step over TCP", "the same by hand", over_tcp, theirs, 1.0
    with contextlib.suppress(KeyError):
        for name, own, theirs in tables.revision_pairs(results["release"]):
            yield f"{short(name)}, step", "the last release", own, theirs, 1.0
    with contextlib.suppress(KeyError):
        pairs = [(name, each["check"], each["step"]) for name, each in results["drift"].items()]
        name, check, step = max(pairs, key=lambda pair: tables.ratio(*pair[1:]))
        yield f"Drift check at its worst ({short(name).lower()})", "the step", check, step, 0.005
    with contextlib.suppress(KeyError):
        own, theirs, *_ = results["alone"]["ms"]["loopback"].values()
        yield "One process with no toggle, step", "a plain loop", own, theirs, 1.03
    with contextlib.suppress(KeyError):
        own, theirs, _ = results["recipe"]["ms"]["loopback"].values()
        yield "`lars`, `amp`, accumulation and stage 1", "the same by hand", own, theirs, 0.95
    with contextlib.suppress(KeyError):
        times = results["updates"]
        for rule, limit in [("LARS", 0.75), ("LAMB", 0.75), ("Lion", 1.0)]:
            yield f"{rule} update", "timm", times[f"metaopt {rule}"], times[f"timm {rule}"], limit
    with contextlib.suppress(KeyError):
        peaks = {name: each["peak"] for name, each in results["memory"].items()}
        for stage, peers in enumerate(PEERS):
            best = min(peers, key=peaks.__getitem__)
            sizes = [peaks[OURS[stage]]], [peaks[best] + TWO_BUCKETS]
            yield f"{short(OURS[stage])}, peak memory", f"{best} and two buckets", *sizes, 1.0
    with contextlib.suppress(KeyError):
        runs = [results[name] for name in LARGE_PARTS]
        pairs = [(peak, run["bounds"][k]) for run in runs for k, peak in run["peaks"].items()]
        peak, bound = max(pairs, key=lambda pair: pair[0] / pair[1])
        yield "A model of 1 GB, peak memory at its worst", "its bound", [peak], [bound], 1.0
        read = max(run["read"] * run["ranks"] / run["weights"] for run in runs)
        yield "A model of 1 GB, bytes that a rank reads", "its share", [read], [1], 1.1
    with contextlib.suppress(KeyError):
        times = results["loading"].values()
        yield "A model of 1 GB, time to load", "`from_pretrained` and a copy", *times, 1.2
    with contextlib.suppress(KeyError):
        for toggle in ("bmuf", "diloco"):
            names = (f"metaopt {toggle}", "DDP")
            seconds = [tables.arrivals(results["convergence"], name) for name in names]
            yield f"`{toggle}` at 100 Mbit/s, time to a held-out loss", "DDP", *seconds, 0.2


def goals_table(results: dict) -> str:
    rows = []
    for ours, peer, own, theirs, limit in goals(results):
        ratio, more_digits = tables.ratio(own, theirs), limit < 0.01
        spread = tables.spread(own, theirs, 4 if more_digits else 2) * (len(own) > 1)
        rows.append(
            [
                ours,
                peer,
                f"{ratio:.{4 if more_digits else 3}f}",
                spread,
                limit,
                "**missed**" * (ratio > limit),
            ]
        )
    return tables.table(["Ours", "Against", "Ratio", "Spread", "Goal", ""], rows, 2)


def projection(results: dict) -> str:
    peers = results["peers"]
    times = {name: median(each) for name, each in peers["ms"]["loopback"].items()}
    alone, over_tcp = times["no communication"], f"{OURS[0]} over TCP"
    inside = peers["facts"][over_tcp]["sent"] / 2 / max(times[over_tcp] - alone, 1.0) * 1000
    between = results["transformer-apart"]["rates"]["1gbit"]
    return (
        f"Measured: {alone:.0f} ms to compute, {inside:,.0f} MB/s for a rank inside its node, and "
        f"{between:.0f} MB/s on the 1 Gbit/s link.\n\n"
        + tables.projection(results["planning"], alone, inside, between)
    )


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


def machines(results: dict) -> str:
    parts = collections.defaultdict(list)
    for part, machine in results["machines"].items():
        parts[machine].append(f"`{part}`")
    rows = [[machine, ", ".join(names)] for machine, names in parts.items()]
    return tables.table(["Measured on", "Parts"], rows, 2)


SECTIONS: dict[str, Callable[[dict], str]] = {
    "machines": machines,
    "headline": headline,
    "goals": goals_table,
    "links": lambda results: tables.links(races_with_ddp(results)),
    "release": lambda results: tables.revisions(results["release"]),
    "large_model": lambda results: tables.large_model([results[name] for name in LARGE_PARTS]),
    "projection": projection,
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
    for name, plot in [("peers", plots.steps), ("convergence", plots.convergence)]:
        if name in results:
            plot(results[name], ROOT / f"docs/{plot.__name__}.png")


if __name__ == "__main__":
    write(load())
