import ast
import functools
import inspect
import re
import runpy

import pytest
import torch

import metaopt
from metaopt import plugin
from tests.support.commands import ROOT
from tests.support.plugins import registered

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


@functools.cache
def generator():
    return runpy.run_path(str(ROOT / "docs/generate.py"))


def test_generated_pages_are_current():
    for name, page in generator()["PAGES"].items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == page(), "run: make docs"


def test_the_reference_lists_every_member_that_the_built_ins_use():
    classes = [each for name in plugin.__all__ if inspect.isclass(each := getattr(plugin, name))]
    classes.remove(plugin.Strategy)
    existing = {name for cls in classes for name in generator()["declared"](cls)}
    listed = {name for cls in classes for name in generator()["public_members"](cls)}
    used = {
        node.attr
        for path in (ROOT / "metaopt/meta").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute)
    }
    assert "collectives" in used & listed
    unlisted = {name for name in (used & existing) - listed if not name.startswith("_")}
    # They use these names only on objects of Python's, of torch's or of their own.
    others = "axis buffers forget index ndim part parts running share stored values"
    assert unlisted <= set(others.split())


def anchors_in(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_in(target)


@pytest.mark.parametrize("name", ["step.md", "internals.md"])
def test_the_source_files_that_a_page_names_exist(name):
    text = (ROOT / "docs" / name).read_text(encoding="utf-8")
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", text)
    assert paths
    assert [p for p in paths if not ((ROOT / "metaopt" / p).exists() or (ROOT / p).exists())] == []


def batch(rank, number):
    """The ranks have unequal numbers of rows."""
    rows, seed = 1 + (rank + number) % 3, torch.Generator().manual_seed(100 * rank + number)
    return torch.randn(rows, 3, generator=seed, dtype=torch.float64)


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 2)).double()


def train_with_example(cluster, stage, **fields):
    """Two windows of two micro-batches, with the plugins as docs/plugins.md has them."""
    page = (ROOT / "docs/plugins.md").read_text(encoding="utf-8")
    with registered():
        exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)), {"__name__": __name__})
        strategy = metaopt.DistributedStrategy(
            strict=True,
            sharding=stage > 0,
            sharding_configs={"stage": max(stage, 1)},
            gradient_accumulation=True,
            gradient_accumulation_configs={"k_steps": 2},
            **fields,
        )
        model = new_model()
        _, optimizer = metaopt.compose(model, torch.optim.SGD(model.parameters(), 0.1), strategy)
        for number in range(4):
            x = batch(cluster.rank, number)
            optimizer.minimize(model(x).square().mean(), weight=len(x))
        return metaopt.full_state_dict(model)


def train_alone(model, ranks, groups, coded=lambda values: values):
    """The page's formula. Each of `groups` has the micro-batches that are encoded together."""
    for start in (0, 2):
        weights = [sum(len(batch(r, start + m)) for r in ranks for m in group) for group in groups]
        gradients = [torch.zeros_like(p) for p in model.parameters()]
        for group, weight in zip(groups, weights, strict=True):
            for rank in ranks:
                batches = [batch(rank, start + m) for m in group]
                loss = sum(len(x) * model(x).square().mean() for x in batches) / weight
                own = torch.autograd.grad(loss, model.parameters())
                for total, term in zip(gradients, own, strict=True):
                    total += weight / sum(weights) * coded(term)
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= 0.1 * gradient
    return model.state_dict()


def assert_same(found, expected):
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=1e-12)


@pytest.mark.ranks(3)
def test_the_example_of_a_compressor_follows_the_formula(cluster):
    for stage in range(4):
        found = train_with_example(cluster, stage, fixed_point=True)
        groups = [[0, 1]] if stage < 2 else [[0], [1]]
        expected = train_alone(new_model(), range(3), groups, lambda v: (v * 4096).round() / 4096)
        assert_same(found, expected)


@pytest.mark.ranks(3)
def test_the_example_of_a_model_member_caps_outputs(cluster):
    model = new_model()
    for layer in model:
        layer.register_forward_hook(lambda module, inputs, y: 0.5 * torch.tanh(y / 0.5))
    expected = train_alone(model, range(3), [[0, 1]])
    for stage in (0, 3):
        found = train_with_example(cluster, stage, soft_cap=True, soft_cap_configs={"cap": 0.5})
        assert_same(found, expected)


@pytest.mark.ranks(3)
def test_the_example_of_a_replica_member_takes_the_median(cluster):
    replicas = [train_alone(new_model(), [rank], [[0, 1]]) for rank in range(3)]
    expected = {k: torch.stack([r[k] for r in replicas]).median(0).values for k in replicas[0]}
    assert_same(train_with_example(cluster, 0, median=True, median_configs={"every": 2}), expected)
