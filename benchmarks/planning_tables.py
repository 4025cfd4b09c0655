"""The figures of the benchmarks of planning and watching, as Markdown."""

import tables


def forecasts(figures: list[dict]) -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    for each in figures:
        cells = f"{each['real']:.3f}", f"{each['forecast'] / each['real'] - 1:+.0%}"
        rows.setdefault((each["model"], each["layout"]), []).extend(cells)
    places = dict.fromkeys(each["place"] for each in figures)
    titles = [title for place in places for title in (f"Seconds on {place}", "Forecast's error")]
    return tables.table(["Model", "Layout", *titles], ([*k, *v] for k, v in rows.items()), texts=2)


def searches(figures: list[dict]) -> str:
    header = ["Case", "The first choice", "Layouts run", "Its peak over the limit"]
    rows = [
        [
            f"{each['model']} on {each['place']}",
            ", ".join(f"`{setting}`" for setting in each["choice"]),
            each["layouts"],
            f"{each['choice_peak'] / each['limit']:.2f}",
            f"{each['choice_seconds'] / each['best_seconds']:.2f}",
        ]
        for each in figures
    ]
    return tables.table([*header, "Its time over the best"], rows, texts=2)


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
