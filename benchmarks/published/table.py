"""The figures of this benchmark as Markdown."""

import tables


def published_runs(figures: dict) -> str:
    def row(name: str, errors: dict) -> list[object]:
        shares = (f"{errors['median']:.1%}", f"{errors['within_25']:.0%}", f"{errors['bias']:+.1%}")
        return [name, errors["runs"], *shares]

    groups = [
        ("Fitted", figures["fitted"]),
        ("**Held out**", figures["held_out"]),
        *((f"Held out, {name}", errors) for name, errors in figures["held_out_of"].items()),
        *((f"{name}, fitted on the other systems", e) for name, e in figures["unseen"].items()),
    ]
    header = ["Published runs", "Count", "Median error", "Within 25%", "Median signed error"]
    constants = ", ".join(f"`{name}` {value}" for name, value in figures["constants"].items())
    left_out = [f"{count} runs are left out. {why}" for why, count in figures["left_out"].items()]
    lines = " ".join([f"The constants are {constants}.", *left_out])
    return f"{tables.table(header, [row(*group) for group in groups])}\n\n{lines}"
