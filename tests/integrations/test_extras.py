import importlib
import sys

import pytest

import metaopt
from metaopt.integrations import settings


@pytest.mark.parametrize(
    ("extra", "package"), [("huggingface", "transformers"), ("lightning", "lightning.pytorch")]
)
def test_a_missing_package_is_an_error_that_names_the_extra(monkeypatch, extra, package):
    monkeypatch.delitem(sys.modules, f"metaopt.integrations.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"needs {package}.*\[{extra}\]"):
        importlib.import_module(f"metaopt.integrations.{extra}")


def test_the_trainers_refuse_a_tensor_axis():
    with pytest.raises(metaopt.StrategyError, match="train_batch"):
        settings.own_copy(metaopt.DistributedStrategy(tensor_parallel=True))
