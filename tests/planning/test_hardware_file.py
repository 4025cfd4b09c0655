"""Hardware files: what is read from them, and what is refused."""

import dataclasses
import json
import re

import pytest
import yaml

from metaopt.errors import StrategyError
from metaopt.planning.devices import NAMES, hardware_named
from metaopt.planning.hardware import Hardware
from metaopt.planning.hardware_file import read_hardware, write_hardware
from tests.support.commands import ROOT

FIXTURE = ROOT / "tests/fixtures/hardware-v1.yaml"
EXPECTED = Hardware(
    name="our cluster",
    device="cuda",
    memory_gb=48,
    tflops={"float32": 45, "half": 250},
    peak_tflops={"float32": 91.6, "half": 362},
    attention_tflops={"float32": 20, "half": 160},
    memory_gb_per_second=700,
    launch_microseconds=6,
    link_gbps=160,
    link_microseconds=8,
    node_gbps=200,
    node_microseconds=15,
    host_gbps=190,
)


@pytest.fixture
def edited(tmp_path):
    """Reads the fixture with other values. `None` leaves a key out."""

    def read(**changes):
        values = yaml.safe_load(FIXTURE.read_text()) | changes
        values = {key: value for key, value in values.items() if value is not None}
        (tmp_path / "rack.yaml").write_text(yaml.safe_dump(values))
        return read_hardware(str(tmp_path / "rack.yaml"))

    return read


def test_a_file_of_the_first_version_is_read():
    assert read_hardware(str(FIXTURE)) == EXPECTED


@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_is_named_in_any_case(name):
    assert read_hardware(name.upper()) == hardware_named(name)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(StrategyError, match=r"'h1000' is neither .* h100, .*doctor --save"):
        read_hardware("h1000")


@pytest.mark.parametrize("name", ["rack.yaml", "rack.JSON"])
def test_what_is_written_reads_back(tmp_path, name):
    hardware = dataclasses.replace(EXPECTED, node_gbps=0.0, node_microseconds=0.0)
    write_hardware(hardware, tmp_path / name)
    assert read_hardware(tmp_path / name) == hardware
    assert "node_" not in (tmp_path / name).read_text()


def test_it_is_spelt_and_encoded_as_freely_as_a_strategy_file(tmp_path):
    text = FIXTURE.read_text().upper().replace("_", "-").replace("OUR CLUSTER", "our cluster")
    text = text.replace("HALF", "bf16").replace("700", '"7e2"').replace("\n", "\r\n")
    (tmp_path / "rack.yml").write_bytes(text.encode("utf-16"))
    assert read_hardware(tmp_path / "rack.yml") == EXPECTED


def test_json_may_escape_any_character(tmp_path):
    name = "rack \N{ROCKET} \\ud83d\\ude80"
    values = yaml.safe_load(FIXTURE.read_text()) | {"name": name}
    (tmp_path / "rack.json").write_text(json.dumps(values))
    assert read_hardware(tmp_path / "rack.json").name == name


def test_the_name_and_the_peaks_have_defaults(edited):
    hardware = edited(version=None, name=None, peak_tflops={"half": 362})
    assert (hardware.name, hardware.peak_tflops) == ("rack", {"float32": 45, "half": 362})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"memory_gb": None}, "needs memory_gb"),
        ({"host_gbps": None}, "needs host_gbps"),
        ({"tflops": {"float32": 45}}, "hardware.tflops needs half"),
        ({"node_gpbs": 1}, "no key 'node_gpbs'. Did you mean 'node_gbps'?"),
        ({"peak_tflops": {"hlaf": 1}}, "peak_tflops has no key 'hlaf'. Did you mean 'half'?"),
        ({"device": "tpu"}, "device must be 'cpu' or 'cuda'"),
        ({"node_gbps": 0}, "node_gbps must be a finite number (above 0)"),
        ({"link_microseconds": -1}, "link_microseconds must be"),
        ({"memory_gb": float("nan")}, "memory_gb must be"),
        ({"memory_gb": "80 GB"}, "memory_gb must be"),
        ({"tflops": {"float32": 45, "half": float("inf")}}, "tflops must be"),
        ({"tflops": {"float32": 45, "half": 400}}, "tflops.half is 400, but"),
        ({"attention_tflops": {"float32": 99, "half": 1}}, "attention_tflops.float32 is 99, but"),
        ({"tflops": {"float32": 45, "bf16": 1, "fp16": 2}}, "two rates for half"),
        ({"version": 2}, "version is 2, but this metaopt reads up to 1"),
    ],
)
def test_a_bad_value_is_an_error_that_names_it_and_the_file(edited, changes, message):
    with pytest.raises(StrategyError, match=rf"rack\.yaml:.*{re.escape(message)}"):
        edited(**changes)


def test_an_empty_mapping_is_an_error_that_names_the_file(tmp_path):
    (tmp_path / "rack.json").write_text("{}")
    with pytest.raises(StrategyError, match=r"rack\.json:1: hardware needs device"):
        read_hardware(tmp_path / "rack.json")


def test_a_link_that_was_left_out_is_an_error_only_for_a_job_that_needs_it(edited):
    hardware = edited(node_gbps=None, link_gbps=None)
    hardware.check_links(["a"])
    with pytest.raises(StrategyError, match=r"no link_gbps.*doctor --save"):
        hardware.check_links(["a", "a"])
    with pytest.raises(StrategyError, match=r"no node_gbps\. Give --node-gbps, or measure"):
        hardware.check_links(["a", "b"])
    dataclasses.replace(hardware, node_gbps=10).check_links(["a", "b"])
