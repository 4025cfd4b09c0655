"""Writes the pages that are made from the code. `make docs` runs it."""

from pathlib import Path

from metaopt import registry
from metaopt.options import options_of


def options_page() -> str:
    lines = [
        "# Options",
        "",
        "<!-- Made by `make docs` from each meta-optimizer's `Config`. Edit that instead. -->",
        "",
        "`strategy.NAME` turns a meta-optimizer on, and `strategy.NAME_configs` holds its options.",
        "They are listed from the outside of a stack to the inside. The formulas are in",
        "[Mathematics](mathematics.md).",
    ]
    for member in registry.members():
        facts = [member.__doc__.splitlines()[0], f"Tier: `{member.tier}`."]
        facts += ["On by default."] * member.on_by_default
        facts += [f"Also answers to `{alias}`." for alias in member.aliases]
        lines += ["", f"## `{member.name}`", "", *facts, ""]
        lines += ["| Option | Default | Values | Meaning |", "|---|---|---|---|"]
        for key, option in options_of(member.Config).items():
            default = getattr(member.Config(), key)
            lines.append(f"| `{key}` | `{default!r}` | {option.expected} | {option.doc} |")
    return "\n".join(lines) + "\n"


PAGES = {"options.md": options_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page(), encoding="utf-8")
