"""`metaopt convert`."""

import argparse
import sys
from pathlib import Path

from metaopt.cli import Commands

KINDS = ("cerebras", "deepspeed", "fairseq", "graphcore", "paddle")


def add_commands(commands: Commands) -> None:
    convert = commands.add_parser(
        "convert",
        help="print another tool's config as a metaopt recipe",
        description="Prints the recipe as YAML. What it does not follow is listed on stderr.",
    )
    add = convert.add_argument
    add(
        "file",
        type=Path,
        help="YAML or JSON, flags or a shell script, or Paddle's script or prototxt",
    )
    add("--from", dest="kind", type=str.lower, choices=KINDS, help="recognised if left out")
    add("--name", "--config", help="which of the configs in a Graphcore file")
    add("--steps-per-epoch", type=int, metavar="N", help="updates, where a schedule counts epochs")
    add("--ranks", type=int, metavar="N", help="where a batch size depends on them")
    add(
        "--set",
        type=_assignment,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="fill in or replace a key of the file, such as optimizer.params.lr=3e-4",
    )
    convert.set_defaults(run=_convert)


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, but got {text!r}")
    return key, value


def _convert(args: argparse.Namespace) -> None:
    import yaml

    from metaopt.config.source import convert
    from metaopt.options.config_file import parse_setting
    from metaopt.options.typed import Option

    converted = convert(
        args.file,
        kind=args.kind,
        name=args.name,
        values={key: parse_setting(text) for key, text in args.set},
        steps_per_epoch=args.steps_per_epoch,
        ranks=args.ranks,
    )
    plain = Option(dict).check(converted.document, "The recipe")
    print(f"# Converted from a {converted.kind} config.")
    print(f"{converted.origin}: read as a {converted.kind} config.", file=sys.stderr)
    print(yaml.safe_dump(plain, sort_keys=False, allow_unicode=True), end="")
    for note in converted.notes:
        print(f"warning: {note}", file=sys.stderr)
    if converted.recipe.optimizer is None:
        print(f"warning: {converted.origin} names no optimizer. Add one.", file=sys.stderr)
