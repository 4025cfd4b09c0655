import importlib
import sys

import pytest

import metaopt


@pytest.mark.parametrize(
    ("extra", "package"), [("huggingface", "transformers"), ("lightning", "lightning.pytorch")]
)
def test_a_missing_package_is_an_error_that_names_the_extra(monkeypatch, extra, package):
    monkeypatch.delitem(sys.modules, f"metaopt.integrations.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"needs {package}.*\[{extra}\]"):
        importlib.import_module(f"metaopt.integrations.{extra}")


@pytest.mark.parametrize("toggle", ["pipeline", "context_parallel", "tensor_parallel"])
def test_lightning_refuses_ranks_that_read_one_batch(toggle):
    lightning = pytest.importorskip("metaopt.integrations.lightning")
    with pytest.raises(metaopt.StrategyError, match=f"{toggle}.*train_batch"):
        lightning.MetaoptStrategy(metaopt.DistributedStrategy(**{toggle: True}))
