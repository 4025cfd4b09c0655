import importlib
import sys

import pytest

import metaopt


@pytest.mark.parametrize(
    ("extra", "package"),
    [
        ("accelerate", "accelerate"),
        ("huggingface", "transformers"),
        ("lightning", "lightning.pytorch"),
    ],
)
def test_a_missing_package_is_an_error_that_names_the_extra(monkeypatch, extra, package):
    monkeypatch.delitem(sys.modules, f"metaopt.integrations.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"needs {package}.*\[{extra}\]"):
        importlib.import_module(f"metaopt.integrations.{extra}")


def test_lightning_refuses_a_pipeline():
    lightning = pytest.importorskip("metaopt.integrations.lightning")
    with pytest.raises(metaopt.StrategyError, match=r"pipeline.*train_batch"):
        lightning.MetaoptStrategy(metaopt.DistributedStrategy(pipeline=True))
