"""Each benchmark's figures as Markdown."""

import random
import statistics
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

OTHER = "other revision"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], texts: int = 1) -> str:
    """The first `texts` columns are aligned left, and the others right."""
    rule = "|" + "---|" * texts + "--:|" * (len(header) - texts)
    head, *body = (f"| {' | '.join(map(str, row))} |" for row in [header, *rows])
    return "\n".join([head, rule, *body])


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def quartiles(values: Sequence[float]) -> str:
    low, _, high = statistics.quantiles([*values] * 2, n=4, method="inclusive")
    return f"{number(low)}–{number(high)}"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return median(ours) / median(theirs)


def spread(ours: Sequence[float], theirs: Sequence[float], digits: int = 2) -> str:
    """The middle 90% of `ratio`, when the rounds are drawn again with replacement."""
    chance, rounds = random.Random(0), list(zip(ours, theirs, strict=True))
    drawn = (chance.choices(rounds, k=len(rounds)) for _ in range(1000))
    ratios = sorted(ratio(*zip(*each, strict=True)) for each in drawn)
    return f"{ratios[50]:.{digits}f}–{ratios[-50]:.{digits}f}"


def steps(figures: dict) -> str:
    header = ["Contender", "Median ms", "Quartiles", "MB sent", "Collectives", "Sends"]
    parts = []
    for link, times in figures["ms"].items():
        rows = [
            [
                name,
                number(median(times[name])),
                quartiles(times[name]),
                f"{facts['sent']:.2f}",
                facts["collectives"],
                facts["sends"],
                facts["state"],
                f"{facts['gap']:.1e}" if facts["gap"] else 0,
            ]
            for name, facts in figures["facts"].items()
        ]
        rounds = len(next(iter(times.values())))
        parts.append(f"{figures['model']}, {link}, {rounds} rounds:")
        parts.append(table([*header, "MB of state", "Gap"], rows))
    return "\n\n".join(parts)


def links(races: Iterable[dict]) -> str:
    """For races of two."""
    rows = []
    for figures in races:
        for link, times in figures["ms"].items():
            ours, theirs = times.values()
            medians = [number(median(each)) for each in (ours, theirs)]
            verdict = [f"{ratio(ours, theirs):.3f}", spread(ours, theirs)]
            rows.append([figures["model"], link, len(ours), *medians, *verdict])
    return table(["Model", "Link", "Rounds", "Our ms", "DDP's ms", "Ratio", "Spread"], rows, 2)


def revision_pairs(figures: dict) -> Iterator[tuple[str, list[float], list[float]]]:
    """Each contender's name and times, with its times in the other revision."""
    for times in figures["ms"].values():
        for name, ours in times.items():
            if theirs := times.get(f"{name}, {OTHER}"):
                yield name, ours, theirs


def revisions(figures: dict) -> str:
    rows = []
    for name, *pair in revision_pairs(figures):
        medians = [number(median(each)) for each in pair]
        rows.append([name, len(pair[0]), *medians, f"{ratio(*pair):.3f}", spread(*pair)])
    return table(["Contender", "Rounds", "Our ms", "Its ms", "Ratio", "Spread"], rows)


def drift(figures: dict) -> str:
    rows = []
    for name, times in figures.items():
        check, step = times["check"], times["step"]
        rows.append(
            [name, number(median(check)), number(median(step)), f"{ratio(check, step):.2%}"]
        )
    return table(["Contender", "Check ms", "Step ms", "Share"], rows)


def crossing(figures: dict) -> str:
    rows = [[name, f"{size:.1f}", f"{size / figures['DDP']:.2f}"] for name, size in figures.items()]
    return table(["Contender", "MB between hosts", "Of DDP's ring"], rows)


def one_gpu(figures: dict) -> str:
    rows = []
    for name, each in figures.items():
        peer = figures["FSDP2" if name.endswith(("FSDP2", "stage 3")) else "DDP"]
        if each is None:
            rows.append([name, "out of memory", "", "", ""])
            continue
        share = f"{each['ms'] / peer['ms']:.2f}" if peer else ""
        rows.append([name, number(each["ms"]), share, number(each["peak"]), each["waits"]])
    header = ["Contender", "Median ms", "Of DDP's or FSDP2's", "Peak MB", "Waits for the device"]
    return table(header, rows)


def counts(figures: dict) -> str:
    header = ["Contender", "Extra operations", "Collectives", "Reads before the update"]
    rows = [[name, *list(each.values())[:3]] for name, each in figures.items()]
    times = [
        [name, *map(number, ms), f"{ms[1] / ms[0]:.2f}"]
        for name, each in figures.items()
        if (ms := each.get("ms"))
    ]
    timed = table(["Contender", "Host ms on 8 ranks", "On 1,024", "Growth"], times)
    return table(header, rows) + f"\n\n{timed}" * bool(times)


def memory(figures: dict) -> str:
    rows = [[name, each["held"], each["peak"]] for name, each in figures.items()]
    return table(["Contender", "MB between updates", "Peak MB"], rows)


def updates(times: dict) -> str:
    rows = []
    for name, own in times.items():
        peer = times[f"timm {name.split()[-1]}"]
        rows.append([name, number(median(own)), quartiles(own), f"{ratio(own, peer):.2f}"])
    return table(["Contender", "Median ms", "Quartiles", "Of timm's"], rows)


def checkpoints(times: dict) -> str:
    rows = [
        [a, b, *(number(median(times[n])) for n in (a, b)), f"{ratio(times[a], times[b]):.2f}"]
        for a, b in [("save", "DCP save"), ("load", "DCP load"), ("background save", "save")]
    ]
    return table(["Ours", "Against", "Our ms", "Its ms", "Ratio"], rows, 2)


def large_model(runs: Sequence[dict]) -> str:
    rows = []
    for run in runs:
        pairs = [(peak, run["bounds"][phase]) for phase, peak in run["peaks"].items()]
        pairs.append((run["read"], run["weights"] / run["ranks"]))
        rows.append([run["ranks"], *(f"{number(a)} ({a / b:.2f})" for a, b in pairs)])
    first = runs[0]
    return (
        f"The weights take {number(first['weights'])} MB, a block {number(first['block'])} MB, and "
        f"the activations {number(first['activations'])} MB.\n\n"
        + table(["Ranks", *map(str.capitalize, first["peaks"]), "Read"], rows)
    )


def loading(times: dict) -> str:
    pair = times["compose"], times["from_pretrained"]
    row = [len(pair[0]), *(number(median(each)) for each in pair), f"{ratio(*pair):.2f}"]
    return table(["Rounds", "Our ms", "Its ms", "Ratio", "Spread"], [[*row, spread(*pair)]])


def _settings(configs: dict) -> str:
    return ", ".join(f"`{key}` {value}" for key, value in configs.items())


def accuracy(figures: dict) -> str:
    rows = [[f"`{k}`", _settings(v["configs"]), f"{v['accuracy']:.1%}"] for k, v in figures.items()]
    return table(["Toggle", "Settings", "Held-out accuracy"], rows, 2)


def savings(figures: dict) -> str:
    plain, held = figures["traffic"]["data_parallel"]["sent"], figures["activations"]
    rows = [
        [
            f"`{name}`",
            _settings(each["configs"]),
            f"{each['sent']:.3f}",
            f"{plain / each['sent']:.3f}",
        ]
        for name, each in figures["traffic"].items()
    ]
    return (
        table(["Toggle", "Settings", "MB for an update", "Times fewer"], rows, 2)
        + f"\n\nA forward pass leaves {held['plain']} MB of activations, "
        + f"and {held['recompute']} MB with `recompute`."
    )


def scaling(figures: dict) -> str:
    rows = []
    for small, large in figures.values():
        for column, unit in enumerate(["ms", "peak MB"]):
            pairs = [(small["costs"][k][column], v[column]) for k, v in large["costs"].items()]
            cells = [f"{number(a)} → {number(b)} (×{b / a:.1f})" for a, b in pairs]
            rows.append([f"{small['title']} → {large['title']}" * (not column), unit, *cells])
    calls = [[each["title"], *each["calls"][::-1]] for pair in figures.values() for each in pair]
    return (
        table(["From → to", "", *(f"`{key}`" for key in large["costs"])], rows, 2)
        + "\n\n"
        + table(["Model", "Buckets", "Collectives in an update"], calls)
    )


def arrivals(figures: dict, name: str) -> list[float]:
    """The seconds to the target, for each seed. A run that never got there took for ever."""
    ends = [run[name][-1] for run in figures["runs"]]
    return [seconds if loss <= figures["target"] else float("inf") for _, seconds, loss in ends]


def convergence(figures: dict) -> str:
    rows = [
        [
            name,
            ", ".join(str(run[name][-1][0]) for run in figures["runs"]),
            ", ".join(map(number, arrivals(figures, name))),
            f"{ratio(arrivals(figures, name), arrivals(figures, 'DDP')):.3f}",
        ]
        for name in figures["runs"][0]
    ]
    goal = f"Updates to a loss of {figures['target']}"
    return table(["Contender", goal, "Seconds", "Of DDP's"], rows)


def tuned_replicas(figures: dict) -> str:
    rows = [
        [
            name,
            number(trial),
            ", ".join(map(number, arrivals(figures, name))) if name in figures["runs"][0] else "",
        ]
        for name, trial in figures["trials"].items()
    ]
    return table(["Settings", "Seconds in its trial", "In the race, for each seed"], rows)


def phases(figures: dict) -> str:
    rows = [[name, *each.values()] for name, each in figures.items()]
    return table(["Contender", "Forward", "Backward", "The rest", "In the kernel", "Idle"], rows)


phases_apart = phases


def streaming(figures: dict) -> str:
    ours, alone = (", ".join(map(number, each)) for each in figures["ms"].values())
    sent, waits = figures["bytes"], ", ".join(map(number, figures["waits"]))
    row = [ours, waits, alone, f"{sent['ours'] / 1e6:.3f}", f"{sent['DDP'] / sent['ours']:.0f}"]
    header = ["Our ms", "Of which waiting", "With no communication", "MB", "Times fewer than DDP"]
    return table(header, [row], 0)


def survivors(figures: dict) -> str:
    rows = [
        [name, number(each["seconds"]), f"{each['rate']:.3f}", f"{each['replicas']:.2f}"]
        for name, each in figures.items()
    ]
    return table(["Run", "Seconds", "Updates a second", "Replicas in a mean"], rows)


def eight_bit(figures: dict) -> str:
    rows = [
        [name, f"{runs[0]['bytes'] / 1e6:.2f}", ", ".join(f"{run['loss']:.4f}" for run in runs)]
        for name, runs in figures.items()
    ]
    return table(["`state_dtype`", "MB of state", "Held-out loss, for each seed"], rows)


JOBS = {
    "chats": "Own loop, padded chats",
    "answers": "Own loop, 8 answers to a prompt",
    "dense": "Own loop, dense batches",
    "sft": "`SFTTrainer`",
    "sft_lora": "`SFTTrainer`, LoRA",
    "dpo": "`DPOTrainer`, LoRA",
    "grpo": "`GRPOTrainer`'s update",
}


def fine_tuning(figures: dict) -> str:
    header = ["Job", "Contender", "Seconds", "Ours over it", "First update", "Operations", "Apart"]
    rows = [
        [
            JOBS[job] * (name == "metaopt"),
            name,
            f"{sum(each['ms']) / 1000:.1f}",
            f"{sum(race['metaopt']['ms']) / sum(each['ms']):.2f}" * (name != "metaopt"),
            f"{each['first'] / 1000:.1f}",
            f"{each['operations']:.2f}" if "operations" in each else "",
            f"{each['apart']:.1%}" * (name != "metaopt"),
        ]
        for job, race in figures.items()
        for name, each in race.items()
    ]
    return table(header, rows, 2)


def profiles(figures: dict) -> str:
    found = {
        (JOBS[job], name): each["profile"]
        for job, race in figures.items()
        for name, each in race.items()
    }
    rows = [[*names, *(f"{share:.0%}" for share in each.values())] for names, each in found.items()]
    return table(["Job", "Contender", *map(str.capitalize, next(iter(found.values())))], rows, 2)


def survey(figures: list[dict]) -> str:
    """Each cell has the ratio on the small model, and then on the large one."""
    by_name: dict[tuple[str, str], list[dict]] = {}
    for each in figures:
        by_name.setdefault((each["name"], each["peer"]), []).append(each)
    interfaces = list(figures[0]["ours"])

    def cell(races: list[dict], interface: str) -> str:
        ratios = (r["ours"][interface] / r["theirs"] for r in races if interface in r["ours"])
        return ", ".join(f"{ratio:.2f}" for ratio in ratios)

    rows = [
        [*names, *(cell(races, each) for each in interfaces)] for names, races in by_name.items()
    ]
    return table(["Ours", "Peer", *interfaces], rows, 2)


def within_memory(figures: dict) -> str:
    header = ["FSDP2, when it", "Its ms", "Our ms", "Ratio", "Its peak, MB", "Our peak, MB"]
    rows = [
        [
            name,
            *(number(median(each["ms"])) for each in (theirs, ours)),
            f"{ratio(ours['ms'], theirs['ms']):.2f}",
            *(number(each["peak"] / 1e6) for each in (theirs, ours)),
        ]
        for name, (ours, theirs) in figures["windows"].items()
    ]
    return table(header, rows)


def generation(figures: dict) -> str:
    rows = []
    for each in figures.values():
        plain, inside, outside, entering = each["ms"].values()
        shares = [f"{ratio(times, plain):.2f}" for times in (inside, outside)]
        size = f"{each['parameters'] / 1e6:.1f}M parameters"
        rows.append([size, f"{median(plain):.2f}", *shares, number(median(entering))])
    header = ["Llama", "Plain, ms", "Inside `generating`", "Outside", "Entering and leaving, ms"]
    return table(header, rows)


def rollouts(figures: dict) -> str:
    def seconds(values: Sequence[float]) -> str:
        return f"{statistics.mean(values) / 1000:.2f}"

    rows = [
        [
            name,
            *map(seconds, (each["ms"], each["rollout_ms"], [each["first"]])),
            f"{sum(figures['metaopt']['ms']) / sum(each['ms']):.2f}" * (name != "metaopt"),
        ]
        for name, each in figures.items()
    ]
    return table(["Contender", "Step, s", "Its rollout", "First step", "Ours over it"], rows)
