"""Configs as people save them, wrong ones, and hostile ones."""

import contextlib
import json
import time

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import metaopt
from metaopt import cli
from metaopt.config.source import IMPORTERS, convert
from tests.config.test_importers import AUTO, GRAPHCORE, PADDLE
from tests.support.commands import ROOT

FIXTURE = ROOT / "tests/fixtures/recipe-v1.yaml"
DEEPSPEED = {
    "optimizer": {"type": "AdamW", "params": {"lr": 0.00001, "betas": [0.9, 0.95]}},
    "fp16": {"enabled": True},
    "gradient_clipping": 1,
}
CLEAN = {
    "recipe.yaml": FIXTURE.read_text().replace("0.01", "0.00001"),
    "ds.json": json.dumps(DEEPSPEED, indent=4).replace("1e-05", "0.00001"),
    "params.yaml": "optimizer:\n  optimizer_type: Lion\n  learning_rate: 0.00001\n",
    "train.sh": "train --optimizer adam \\\n  --lr 0.00001 \\\n  --fp16\n",
    "paddle.prototxt": "lars: true\nlars_configs {\n  epsilon: 0.00001\n}\n",
}
HABITS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "tabs": lambda text: text.replace("    ", "\t") if text[0] == "{" else text,
    "exponent": lambda text: text.replace("0.00001", "1e-5"),
    "quoted": lambda text: text.replace("0.00001", '"1E-5"'),
    "capitals": str.upper,
}


def meaning(source, **options):
    recipe = convert(source, **options).recipe
    optimizer = recipe.optimizer and (recipe.optimizer.name, recipe.optimizer.settings)
    rules = [(r.selection.kind, r.selection.lr_factor) for r in recipe.rules]
    return optimizer, recipe.schedule, recipe.layer_decay, recipe.strategy, rules


@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them(tmp_path, name):
    path = tmp_path / name
    path.write_text(CLEAN[name])
    clean = meaning(path)
    for habit, change in HABITS.items():
        path.write_bytes(change(CLEAN[name]).encode())
        assert meaning(path) == clean, habit


MISTAKES = [
    ("r.yaml", "optimizer:\n  type: adamww", "2: 'adamww' is no optimizer. Did you mean 'adamw'"),
    ("r.yaml", "optimizer:\n  type: sgd\n  momentun: 1", "3: .* Did you mean 'momentum'"),
    ("r.yaml", "optimizer:\n  tpye: sgd", "2: .* Did you mean 'type'"),
    ("r.yaml", "optimizer:\n  type: sgd\n  lr: fast", "3: .*lr must be a finite number"),
    ("r.yaml", "optimizer:\n  type: adam\n  betas: [0.9, 1]", "3: .*a list of 2, each .*below 1"),
    ("r.yaml", "optimizer:\n  lr: 1\n  LR: 2", "3: 'lr' is given twice"),
    ("r.yaml", "optimizer: {type: sgd, lr: 1}\nscheduler: step", "2: .* Did you mean 'schedule'"),
    ("r.yaml", "optimizer: {type: sgd, lr: 1}\namp: true", "2: amp .* under strategy"),
    ("r.yaml", "groups:\n- match: a\n- freez: true", "3: .* Did you mean 'freeze'"),
    ("r.yaml", "schedule:\n- {type: linear, steps: 1}\n- {type: step}", "3: .*needs step_size"),
    ("r.yaml", "strategy:\n  shardign: true", "2: .* Did you mean 'sharding'"),
    ("r.yaml", "version: 2\nnovelty: 1", "1: .* Upgrade metaopt"),
    ("r.yaml", "optimizer: !!python/object/apply:os.getpid []", "1: the tag"),
    (
        "p.yaml",
        "optimizer:\n  optimizer_type: sgd\n  lerning_rate: 1",
        "3: .*mean '.*learning_rate'",
    ),
    ("d.json", '{"zero_optimization": {\n"stgae": 1}}', "2: .*mean 'zero_optimization.stage'"),
    ("d.json", '{"train_batch_size": 1,\n"gradient_cliping": 1}', "2: .*mean 'gradient_clipping'"),
    ("d.json", '{"optimizer": {"params": {},\n"type": "OneBitAdam"}}', "2: .*no counterpart"),
    ("f.sh", "train --optimizer adam \\\n --clip-nrom 1", "2: .* Did you mean '--clip-norm'"),
    ("f.sh", "train --optimizer adam --lr 1 \\\n --lr 2", "2: 'lr' is given twice"),
    ("f.sh", "train --optimizer adam \\\n --lr $(cat rate)", "2: .* left open: lr"),
    ("f.sh", "train --optimizer adam \\\n --adam-betas '(0.9,", "2: the quotation mark"),
    ("f.sh", "train --lr 1\ntrain --lr 2", " .* several, at .*f.sh:1 and .*f.sh:2"),
    ("f.yaml", "optimizer: {_name: sgd}\noptimizaton: {lr: 1}", "2: .*mean 'optimization'"),
    ("g.yml", "net:\n  precision: 16.32\n  weight_decya: 0", "3: .* Did you mean 'weight_decay'"),
    ("s.yaml", "lars: true\nlars_configs: {lars_coef: 1}", "2: .*mean 'lars_configs.lars_coeff'"),
    ("s.prototxt", "amp: true\namp_configs {\n", "3: the file ends"),
    ("s.py", "x = 1\ny = (", "2: not Python"),
]


@pytest.mark.parametrize(("name", "text", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_gets_its_file_and_line(write, name, text, message):
    with pytest.raises(metaopt.StrategyError, match=f"^[^ ]*{name}:{message}"):
        convert(write(name, text))


DOUBLING = "".join(f"v{i + 1}=$v{i}$v{i}\n" for i in range(60))
NESTING = "".join(f"v{i + 1} = [v{i}, v{i}]\n" for i in range(30))
HOSTILE = {
    "large.sh": "--lr 1 " * 200_000,
    "words.sh": "--lr " + "1 " * 400_000,
    "doubling.sh": f"v0=ab\n{DOUBLING}",
    "deep.prototxt": "a {\n" * 10_000,
    "deep.json": '{"a":' * 10_000,
    "doubling.py": f"v0 = 1\n{NESTING}s = DistributedStrategy()\ns.amp = v30",
    "arrays.sh": "a=() " * 100_000,
    "long.py": "x = 1\n" * 100_000,
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_file_past_the_limits_is_refused_at_once(write, name):
    path, start = write(name, HOSTILE[name]), time.process_time()
    with pytest.raises(metaopt.StrategyError, match=r"limit|expand past"):
        convert(path)
    assert time.process_time() - start < 1


def test_a_mapping_that_holds_itself_is_refused():
    config = {}
    config["optimizer"] = config
    with pytest.raises(metaopt.StrategyError, match="limit"):
        convert(config)


SOUND = [
    yaml.safe_load(FIXTURE.read_text()),
    DEEPSPEED | {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 9}}},
    yaml.safe_load(PADDLE["strategy.yaml"]),
    *yaml.safe_load(GRAPHCORE).values(),
    {
        "optimizer": {
            "optimizer_type": "sgd",
            "learning_rate": [{"scheduler": "constant", "base_lr": 1}],
        }
    },
    {
        "optimizer": {"_name": "adam"},
        "lr_scheduler": "cosine",
        "optimization": {"lr": [1], "max_update": 9},
    },
]
ODD = st.sampled_from(
    [None, True, -1, 0, 0.5, 1e308, 10**400, "", "x", "auto", [], [[]], [0], {}, {"a": 1}]
)


@settings(max_examples=150)
@given(st.sampled_from(SOUND), st.data())
def test_an_odd_value_anywhere_gives_a_recipe_or_our_error(config, data):
    def spoiled(node):
        if not (node and isinstance(node, dict | list)) or data.draw(st.integers(0, 9)) == 9:
            return data.draw(ODD)
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        node = node.copy()
        node[key] = spoiled(node[key])
        return node

    with contextlib.suppress(metaopt.StrategyError):
        curve = convert(spoiled(config), steps_per_epoch=4, ranks=2).recipe.schedule
        assert curve is None or all(curve(t) >= 0 for t in (0, 1, 50))


def test_convert_prints_a_recipe_with_the_same_meaning(write, capsys):
    path = write("ds.json", AUTO.replace('"none"', '"nvme"'))
    values = {
        "lr": "1e-4",
        "betas": "[0.9, 0.95]",
        "gradient_accumulation_steps": 2,
        "bf16.enabled": "yes",
    }
    assert cli.main(["convert", "--from", "DeepSpeed", str(path)]) == 1
    assert "left open" in capsys.readouterr().err
    assert cli.main(["convert", str(path), *(f"--set={k}={v}" for k, v in values.items())]) == 0
    out, err = capsys.readouterr()
    assert "ds.json:7: zero_optimization.offload_param" in err
    assert meaning(write("recipe.yaml", out)) == meaning(path, values=values)
    assert set(cli.convert.KINDS) == set(IMPORTERS)
