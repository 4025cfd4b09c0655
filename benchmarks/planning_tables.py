"""The figures of the benchmarks of planning and watching, as Markdown."""

import tables


def search_time(figures: dict) -> str:
    rows = [
        [
            f"{model} on {each['gpus']} H100s",
            f"{each['considered']:,}",
            each["rehearsed"],
            f"{each['seconds']:.0f}",
            f"{each['gb']:.1f}",
        ]
        for model, each in figures.items()
    ]
    return tables.table(["Search", "Layouts", "Rehearsed", "Seconds", "GB"], rows)


def watching(figures: dict) -> str:
    costs = [
        [name, f"{each['step ms']:.1f}", f"{each['watching us']:.0f}", f"{each['share']:.2%}"]
        for name, each in figures["cost"].items()
    ]
    found = [[name, *each.values()] for name, each in figures["detection"].items()]
    return "\n\n".join(
        [
            tables.table(["Model", "Step, ms", "Watching, µs", "Share"], costs),
            tables.table(["Layout", "Trials", "Slow rank named", "Healthy rank named"], found),
        ]
    )
