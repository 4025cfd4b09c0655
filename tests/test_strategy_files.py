import codecs
import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from metaopt import DistributedStrategy, StrategyError
from metaopt.config.source import convert
from metaopt.launch.handover import strategy_text
from metaopt.options.typed import option
from tests.support.plugins import plugin, registered

ROOT = Path(__file__).parents[1]
MEANT = DistributedStrategy(
    amp=True, amp_configs={"dtype": "float16"}, lars_configs={"epsilon": 0.00001}
)
CLEAN = "amp: true\namp_configs:\n  dtype: float16\nlars_configs:\n  epsilon: 0.00001\n"
JSON = (
    '{\n\t"amp":true,\n\t"amp_configs":{"dtype":"float16"},\n\t"lars_configs":{"epsilon":1e-5}\n}'
)


@pytest.fixture
def load(tmp_path):
    def load(content, name="s.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return DistributedStrategy.load(tmp_path / name)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace("0.00001", text) for text in ("1e-5", '"1e-5"', "1E-05", "' 1.0e-5 '")),
        *(CLEAN.replace("true", text) for text in ("yes", "True", "ON", '"true"')),
        *(CLEAN.replace("float16", text) for text in ("FP16", "Float16", "torch.float16")),
        CLEAN.upper(),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("_", "-"),
        CLEAN.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN + "bmuf_configs:\nsharding_configs: {}\ngradient_clip_configs: null\n",
        f"# Größe\n---\n{CLEAN}---\n",
        CLEAN.replace("dtype: float16", "<<: {dtype: bf16, incr_ratio: 2}\n  dtype: fp16"),
        JSON.replace("\t", " "),
    ],
    ids=lambda content: repr(content)[:70],
)
def test_a_file_is_read_as_it_was_meant(load, content):
    assert load(content) == MEANT


def test_json_with_tabs_a_bom_and_crlf(load):
    assert load(codecs.BOM_UTF8 + JSON.replace("\n", "\r\n").encode(), "S.JSON") == MEANT


@pytest.mark.parametrize("content", ["# nothing yet\n", "---\n", "{}"])
def test_a_file_that_sets_nothing_is_the_default_strategy(load, content):
    assert load(content) == DistributedStrategy()


@pytest.mark.parametrize(
    ("content", "name", "problem"),
    [
        ("", "s.yaml", "is empty"),
        ("", "s.json", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "s.yaml", "is empty"),
        ("amp = true\n[amp_configs]\ndtype = 'float16'\n", "s.toml", "TOML is not read"),
        ("", "s.TOML", "TOML is not read"),
    ],
)
def test_a_file_that_was_cut_to_nothing_or_is_toml(load, tmp_path, content, name, problem):
    for read in (lambda: load(content, name), lambda: convert(tmp_path / name)):
        with pytest.raises(StrategyError, match=problem):
            read()


def test_names_stay_text_and_counts_may_be_written_as_floats(load):
    strategy = load(
        "lars_configs: {exclude_from_weight_decay: [no, 0, 1e3, null]}\n"
        "bmuf_configs: {global_sync_iter: 1e3, warmup_iterations: 010, block_momentum: None}\n"
    )
    assert strategy.lars_configs["exclude_from_weight_decay"] == ["no", "0", "1e3", "null"]
    assert list(strategy.bmuf_configs.values())[:5] == [1000, None, 1.0, False, 10]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))
TOWER = "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}]\n" for i in range(1, 60))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("amp: true\nlars: true\nAMP: false\n", r"s.yaml:3: 'amp' is given twice, first at .*:1"),
        ("lars_configs:\n  epsilon: 1\n  epsilon: 2\n", "s.yaml:3: 'epsilon' is given twice"),
        ('{"amp": true,\n"amp": false}', "s.yaml:2: 'amp' is given twice"),
        ("gradient_merge: on\ngradient_accumulation: on\n", "s.yaml:2: .* are one field"),
        ("amp: true\nlar: true\n", "s.yaml:2: .*Did you mean 'lars'"),
        ("lars_configs:\n\n  epsilon: small\n", r"^[^ ]*s.yaml:3: lars_configs\['epsilon'\] must"),
        ("lars_configs:\n  epsilon: 0,5\n", "s.yaml:2: .*finite number.*'0,5'"),
        ("lars_configs:\n  epsilon: .nan\n", "s.yaml:2: .*finite number"),
        ("amp:\n", "s.yaml:1: strategy.amp must be True or False"),
        ("lars_configs:\n\tepsilon: 1\n", "s.yaml:2: .*has a tab"),
        ("amp: [\n", "s.yaml:2: "),
        ("- amp\n", "s.yaml:1: expected 'name: value'"),
        ("amp: on\n---\nlars: on\n", "s.yaml:2: a second document"),
        ("version: 2\n", "s.yaml:1: .*Upgrade metaopt"),
        ("amp: !!python/object/apply:os.getcwd []\n", "s.yaml:1: the tag .* is not allowed"),
        ("a: &a [*a]\n", r"s.yaml:1: \*a does not refer"),
        (b"amp: on\n# caf\xe9\n", "s.yaml:2: not valid Unicode"),
        (b"amp: \x00", "s.yaml: not a text file"),
        ("amp: " + "[" * 10_000 + "]" * 10_000, "s.yaml:1: .*limit of 32 levels"),
        (TOWER, "limit of 32 levels"),
        (BOMB, "limit of 20,000"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_file_is_refused_with_its_line(load, content, message):
    with pytest.raises(StrategyError, match=message):
        load(content)


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "s.yaml").open("wb") as file:
        file.truncate(100_000_000)
    with pytest.raises(StrategyError, match=r"s\.yaml: larger than the limit of 1,048,576 bytes"):
        DistributedStrategy.load(tmp_path / "s.yaml")


WORDS = [
    "amp",
    "lars_configs",
    "epsilon",
    "version",
    "1",
    "on",
    "<<",
    "&a ",
    "*a",
    "!",
    "? ",
    "---",
]


@given(st.lists(st.sampled_from([*WORDS, *"[]{},'\"#\t\n", ": ", "- ", "\n  "]), max_size=25))
def test_any_text_loads_or_is_a_strategy_error(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text("".join(pieces))
    with contextlib.suppress(StrategyError):
        assert isinstance(DistributedStrategy.load(path).amp, bool)


@pytest.mark.parametrize("path", sorted((ROOT / "strategies").glob("*.yaml")), ids=lambda p: p.stem)
def test_a_preset_loads_by_name(path):
    assert DistributedStrategy.load(path.stem) == DistributedStrategy.load(path)


def test_neither_a_file_nor_a_preset():
    with pytest.raises(
        StrategyError, match=r"neither a file nor a preset\. Did you mean 'sharded'"
    ):
        DistributedStrategy.load("shraded")


def test_a_save_that_fails_names_the_file(tmp_path):
    with pytest.raises(StrategyError, match=r"s\.yaml: can't be written"):
        MEANT.save(tmp_path / "missing" / "s.yaml")


def test_a_file_of_version_1_opens():
    assert DistributedStrategy.load(
        ROOT / "tests/fixtures/strategy-v1.yaml"
    ) == DistributedStrategy(
        strict=True,
        gradient_accumulation=True,
        gradient_accumulation_configs={"k_steps": 4},
        bmuf=True,
        bmuf_configs={"global_sync_iter": 8, "use_nbm": True, "replica_size": "node"},
        skip_nonfinite=False,
        lars=True,
        lars_configs={
            "lars_coeff": 1e-5,
            "lars_weight_decay": None,
            "exclude_from_weight_decay": ["bias"],
        },
    )


@dataclasses.dataclass
class Tables:
    plan: dict[str, Literal["colwise", "rowwise"]] = option({}, "By pattern.")
    factors: dict[str, float] = option({"Bias": 1.0}, "By name.", at_least=0)
    by_layer: dict[int, float] = option({}, "By index.")
    loose: dict = option({}, "Anything.")


TABLES = {
    "plan": {"model.layers.*.Self-Attn.q_proj": "colwise", "*.output.LayerNorm": "rowwise"},
    "factors": {"LayerNorm": 0.5, "layernorm": 0.5, "a-b": 1.0, "a_b": 2.0, " no": 3.0},
    "by_layer": {0: 0.5, 11: 1.0},
    "loose": {"On": {"Deep-Key": [{"X": 1}]}, "1": 2},
}


class TestKeysThatAreData:
    @pytest.fixture(autouse=True)
    def tables(self):
        with registered(plugin("tables", Config=Tables)):
            yield

    @pytest.mark.parametrize("name", ["s.yaml", "s.json"])
    def test_a_file_keeps_them(self, tmp_path, name):
        DistributedStrategy(tables_configs=TABLES).save(tmp_path / name)
        assert DistributedStrategy.load(tmp_path / name).tables_configs == TABLES

    def test_the_names_around_them_take_any_spelling(self, load):
        strategy = load("Tables-Configs:\n  <<: {FACTORS: {<<: {A-b: 1e-1}, C.d: 2}}\n  Plan:\n")
        assert strategy.tables_configs["factors"] == {"A-b": 0.1, "C.d": 2}
        assert strategy.tables_configs["plan"] == {}

    def test_a_recipe_and_its_values_keep_them(self, tmp_path):
        recipe = {"Strategy": {"tables_configs": TABLES}}
        (path := tmp_path / "r.json").write_text(json.dumps(recipe))
        values = {"plan": {"A.*": "rowwise"}, "strategy.tables_configs.Factors.X.*.y-z": 4}
        changed = {"plan": {"A.*": "rowwise"}, "factors": TABLES["factors"] | {"X.*.y-z": 4}}
        for source in (recipe, path):
            assert convert(source).recipe.strategy.tables_configs == TABLES
            assert convert(source, values=values).recipe.strategy.tables_configs == TABLES | changed

    @pytest.mark.parametrize(
        "settings",
        [
            [f"tables.{key}={json.dumps(value)}" for key, value in TABLES.items()],
            [f"Tables-Configs={json.dumps({k.upper(): v for k, v in TABLES.items()})}"],
            ["tables.factors={}"]
            + [
                f"Tables.{name.upper()}.{key}={json.dumps(value).strip(chr(34))}"
                for name, table in TABLES.items()
                for key, value in table.items()
            ],
        ],
        ids=["by option", "all at once", "by entry"],
    )
    def test_the_launcher_hands_them_over(self, monkeypatch, settings):
        monkeypatch.setenv("METAOPT_STRATEGY", strategy_text(None, ["tables=true", *settings]))
        assert DistributedStrategy.from_env().tables_configs == TABLES

    def test_a_default_is_not_shared(self):
        DistributedStrategy().tables_configs["factors"]["Bias"] = 2.0
        assert DistributedStrategy().tables_configs["factors"] == {"Bias": 1.0}

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            ("plan: {a: colwise, B: wide}", "each value 'colwise' or 'rowwise', .*{'B': 'wide'}"),
            ("factors: {a: -1}", r"each value a finite number \(at least 0\)"),
            ("factors: {A: 1, A: 2}", "'A' is given twice"),
            ("plan: {*.q_proj: colwise}", "Put the word in quotes"),
        ],
    )
    def test_a_wrong_entry_is_named(self, load, text, message):
        with pytest.raises(StrategyError, match=f"s.yaml:2: .*{message}"):
            load(f"tables_configs:\n  {text}\n")
