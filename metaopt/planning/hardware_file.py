"""Reads and writes the files that describe a cluster's hardware."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from metaopt.errors import StrategyError
from metaopt.options.config_file import Section, check_version, read_document, write_document
from metaopt.options.typed import filled, located, squeezed, suggest
from metaopt.planning.devices import NAMES, hardware_named
from metaopt.planning.hardware import UNKNOWN, Hardware

FORMAT_VERSION = 1

_RATES = ("tflops", "peak_tflops", "attention_tflops")
_PRECISIONS = {
    **dict.fromkeys(("float32", "fp32"), "float32"),
    **dict.fromkeys(("half", "bfloat16", "bf16", "float16", "fp16"), "half"),
    **dict.fromkeys(("float8", "fp8"), "float8"),
}


def read_hardware(name_or_file: str | os.PathLike[str]) -> Hardware:
    """The GPU of that name, or else what that YAML or JSON file describes."""
    for name in NAMES:
        if squeezed(name) == squeezed(name_or_file):
            return hardware_named(name)
    path = Path(name_or_file).expanduser()
    if not os.path.lexists(path):
        raise StrategyError(
            f"{str(name_or_file)!r:.200} is neither a hardware file nor a known GPU. The GPUs are "
            f"{', '.join(NAMES)}. `metaopt doctor --save FILE` makes a file for your cluster."
        )
    check_version(document := read_document(path), FORMAT_VERSION)
    document = document.without("version")
    if "name" not in document:
        document.put("name", path.stem, f"{path}:1")
    hardware = filled(Hardware, document, "hardware")
    if hardware.device == "cuda" and hardware.host_gbps == UNKNOWN:
        raise StrategyError(f"{path}: hardware needs host_gbps, since its device is cuda.")
    return _with_checked_rates(hardware, document)


def _with_checked_rates(hardware: Hardware, document: Section) -> Hardware:
    rates = {}
    for field in _RATES:
        with located(document, field):
            rates[field] = _by_precision(getattr(hardware, field), f"hardware.{field}")
    peaks = rates.pop("peak_tflops")
    for field, reached in rates.items():
        with located(document, field):
            for precision in ("float32", "half"):
                if precision not in reached:
                    raise StrategyError(f"hardware.{field} needs {precision}.")
            for precision, rate in reached.items():
                if rate > peaks.get(precision, rate):
                    raise StrategyError(
                        f"hardware.{field}.{precision} is {rate:g}, but no kernel can be faster "
                        f"than peak_tflops.{precision}, which is {peaks[precision]:g}."
                    )
    tflops, attention = rates.values()
    return dataclasses.replace(
        hardware, tflops=tflops, attention_tflops=attention, peak_tflops=tflops | peaks
    )


def _by_precision(rates: Mapping[str, float], label: str) -> dict[str, float]:
    result: dict[str, float] = {}
    for key, rate in rates.items():
        if (precision := _PRECISIONS.get(key)) is None:
            raise StrategyError(f"{label} has no key {key!r:.80}. {suggest(key, _PRECISIONS)}")
        if result.setdefault(precision, rate) != rate:
            raise StrategyError(f"{label} gives two rates for {precision}, the second as {key}.")
    return result


def write_hardware(hardware: Hardware, path: Path) -> None:
    known = {key: value for key, value in dataclasses.asdict(hardware).items() if value}
    write_document({"version": FORMAT_VERSION, **known}, path)
