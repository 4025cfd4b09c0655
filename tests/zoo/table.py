"""The manual's page of models, from the results of all trials."""

import collections
import importlib.metadata
import itertools
import textwrap

from tests.zoo import catalogue, oracle, trials

MOST_KEPT = 0.6
MOST_WORK = 1.1

INTRODUCTION = """
Tiny copies of {models} architectures, from transformers {transformers} and diffusers {diffusers},
each train for {steps} steps of SGD on padded batches, on two CPU ranks in float32, under torch
{torch}.
A trial is *right* if its weights lie within {off:.1%} of how far one plain process moved them, and
each tensor within {tensor_off:.0%}. Of {trials:,} trials, {verdicts}.
"""

MEANINGS = {
    "stage 3": "`sharding` at stage 3, with `recompute`. A tick is a right trial",
    "tensor": "`tensor_parallel`: the blocks' weights",
    "sequence": "The same, with `sequence_parallel`",
    "pipeline": "`pipeline`: the blocks' weights",
    "context": "`context_parallel`: the bytes that the blocks save for backward",
    "expert": "`expert_parallel`: the experts' weights",
    "less work": "`fused_loss`, `remove_padding` and `shared_prefix`. See ‡",
}


def cell(layout, result):
    if result.verdict != "right":
        return "" if result.verdict == "absent" else result.verdict
    if layout == "stage 3" or result.share is None:
        return "✓"
    return f"{result.share:.2f}" + "†" * (layout == "context" and result.scans)


def page(results):
    tried = [r for row in results.values() for r in row.values() if r.verdict != "absent"]
    verdicts = collections.Counter(result.verdict for result in tried).most_common()
    introduction = INTRODUCTION.format(
        **{name: _version(name) for name in ("torch", "transformers", "diffusers")},
        models=len(results),
        steps=oracle.STEPS,
        off=trials.MOST_OFF,
        tensor_off=trials.MOST_OFF_IN_A_TENSOR,
        trials=len(tried),
        verdicts=" and ".join(f"{count:,} are {verdict}" for verdict, count in verdicts),
    )
    lines = [
        *("# Models", "", "<!-- Made by `make zoo`. -->", ""),
        textwrap.fill(" ".join(introduction.split()), 100),
        "",
        "A number is a right trial, and says what share the fuller rank has:",
        "",
        f"| Column | Toggle, and what is measured | Trials with at most {MOST_KEPT} |",
        "|---|---|--:|",
        *(f"| {key} | {text} | {_count_small(key, results)} |" for key, text in MEANINGS.items()),
        "",
        "† The blocks also mix positions in a scan or a convolution, which runs on the whole",
        "sequence. The count leaves those out.",
        "",
        "‡ A causal model's rows share a prompt. The number is the operations of its linear layers",
        "over those that the distinct tokens and the labelled logits need, with the head's forward",
        f"taken twice. The count is of those with at most {MOST_WORK}.",
    ]
    for kind, names in itertools.groupby(results, lambda name: name.partition("/")[0]):
        lines += ["", f"## {kind.capitalize()}", "", f"| Model | {' | '.join(MEANINGS)} |"]
        lines.append("|---|" + "--:|" * len(MEANINGS))
        for name in names:
            cells = (cell(layout, results[name][layout]) for layout in MEANINGS)
            lines.append(f"| {name.partition('/')[2]} | {' | '.join(cells)} |")
    lines += ["", "## Refused", "", *_refusals(results), "", "## Not tried", ""]
    lines += [f"- `{name}`: {reason}." for name, reason in catalogue.UNBUILDABLE.items()]
    return "\n".join(lines) + "\n"


def _version(package):
    return importlib.metadata.version(package).partition("+")[0]


def _count_small(layout, results):
    column = [row[layout] for row in results.values() if row[layout].verdict != "absent"]
    column = [result for result in column if not (layout == "context" and result.scans)]
    column = [r for r in column if r.share is not None or layout != "less work"]
    most = MOST_WORK if layout == "less work" else MOST_KEPT
    small = sum(r.verdict == "right" and r.share <= most for r in column)
    return "" if layout == "stage 3" else f"{small} of {len(column)}"


def _refusals(results):
    for name, row in results.items():
        refused = {key: result.detail for key, result in row.items() if result.verdict == "refused"}
        for reason, layouts in itertools.groupby(refused, refused.get):
            yield f"- `{name}`, {' and '.join(layouts)}: {reason}"
