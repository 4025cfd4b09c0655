"""The shape of the package: which module may import which, and what built-in members may use."""

import ast
import graphlib

import pytest

import metaopt.plugin
from tests.support.commands import ROOT

LAYERS = [
    *("__main__", "cli", "launch", "integrations", "__init__", "config", "checkpoint", "export"),
    *("runtime", "planning", "strategy", "meta", "plugin", "reduce", "stage3", "parameters"),
    *("model", "optim", "elastic", "cluster", "topology", "comm", "options", "compat"),
    *("torch_private", "errors"),
]
"""Each may import only from those after it."""

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in (ROOT / "metaopt").rglob("*.py")
}
MEMBERS = [name for name in FILES if name.startswith("metaopt.meta.")]


def imports_of(module):
    """The modules that it imports from, inside functions too, each with the name that it takes."""
    for node in ast.walk(FILES[module]):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                is_module = whole in FILES or f"{whole}.__init__" in FILES
                yield (whole, None) if is_module else (node.module, alias.name)


def own_imports_of(module):
    return [(source, name) for source, name in imports_of(module) if source.startswith("metaopt")]


def layer_of(module):
    return LAYERS.index(f"{module}.__init__".split(".")[1])


def test_every_module_imports_only_from_its_own_layer_and_those_below():
    upward = [
        f"{module} imports {source}"
        for module in FILES
        for source, _ in own_imports_of(module)
        if layer_of(source) < layer_of(module)
    ]
    assert not upward
    assert {layer_of(module) for module in FILES} == set(range(len(LAYERS)))


def test_no_modules_import_each_other_in_a_circle():
    graph = {
        module.removesuffix(".__init__"): {source for source, _ in own_imports_of(module)}
        for module in FILES
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


@pytest.mark.parametrize("module", MEMBERS)
def test_a_built_in_member_uses_only_what_a_plugin_can(module):
    """`optim`, `compat` and `torch_private` only build on torch, and know nothing of a job."""
    open_to_all = ("metaopt.meta", "metaopt.optim.", "metaopt.errors")
    open_to_all += ("metaopt.compat", "metaopt.torch_private")
    for source, name in own_imports_of(module):
        is_public = source == "metaopt.plugin" and name in metaopt.plugin.__all__
        assert is_public or source.startswith(open_to_all), f"{source}.{name}"

    nodes = list(ast.walk(FILES[module]))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    defined |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    private = {node.attr for node in attributes if node.attr[0] == "_" and node.attr[-1] != "_"}
    assert private <= defined | {"_replace"}  # A named tuple's own.


@pytest.mark.parametrize("module", MEMBERS)
def test_a_built_in_member_names_no_engine(module):
    """`to_deepspeed` is the public hook that writes a config for DeepSpeed by itself."""
    code = ast.unparse(FILES[module]).replace("to_deepspeed", "").lower()
    assert not [word for word in ("engine", "deepspeed", "fsdp") if word in code]
