"""The shape of the package: what each module may import, and whose private names it may use."""

import ast
import collections
import graphlib

import pytest

import metaopt.plugin
from tests.support.commands import ROOT

LAYERS = [
    *("__main__", "cli", "launch", "integrations", "__init__", "config", "checkpoint", "export"),
    *("runtime", "planning", "strategy", "meta", "plugin", "reduce", "stage3", "parameters"),
    *("model", "optim", "elastic", "cluster", "topology", "comm", "options", "compat"),
    *("progress", "torch_private", "errors"),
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
        package, _, last = f"{source}.{name}".removesuffix(".None").rpartition(".")
        is_public = package == "metaopt.plugin" and last in metaopt.plugin.__all__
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


# Private names

FAMILIES, INTEGRATIONS = "metaopt.model.families.", "metaopt.integrations."

OF_PYTHON = {"_asdict", "_fields", "_replace", "_exit", "_current_frames", "_reconstructor"}
OF_PYTHON |= {"_register_atexit"}
OF_LIBRARIES = {
    "metaopt.reduce.deepspeed": {"_backward_prologue"},
    "metaopt.parameters.saved_shares": {"_metadata"},  # Of torch's state dicts.
}
OF_MODEL_LIBRARIES = {
    *("_attn_implementation", "_can_record_outputs", "_ep_plan", "_experts_implementation"),
    *("_get_dtype_plan", "_hf_peft_config_loaded", "_init_weights", "_is_hf_initialized"),
    *("_keep_in_fp32_modules", "_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_save"),
    *("_keys_to_ignore_on_load_unexpected", "_no_split_modules", "_pp_plan", "_tied_weights_keys"),
    *("_tp_plan", "_weight_conversions", "_active_collector", "_gradient_checkpointing_func"),
}
"""Private names of transformers and PEFT. As attributes, all others are caught too."""


def package_of(module):
    return module.split(".")[1]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def words_of(node):
    """`self._cluster` ends in `cluster`, and so does `Cluster`."""
    return ast.unparse(node).rpartition(".")[2].strip("_").lower()


def private_definitions():
    """For each private name, the packages that define it, each with the classes that do."""
    found = collections.defaultdict(lambda: collections.defaultdict(set))

    def visit(node, package, owner):
        owner = node.name.lower() if isinstance(node, ast.ClassDef) else owner
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(ast.Name("self" | "cls"), name, ast.Store())
            ) if is_private(name):
                found[name][package].add(owner)
        for child in ast.iter_child_nodes(node):
            visit(child, package, owner)

    for module, tree in FILES.items():
        visit(tree, package_of(module), "")
    return found


def private_uses(module):
    """Each as the object, the name, and whether that is a string for `getattr` or the like."""
    for node in ast.walk(FILES[module]):
        match node:
            case ast.Attribute(holder, name) if is_private(name):
                yield holder, name, False
            case ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr" | "delattr"),
                [holder, ast.Constant(str(name)), *_],
            ) if is_private(name):
                yield holder, name, True


def test_no_package_uses_the_private_names_of_another():
    """Where two packages define a name, the object's own name tells whose class it is of."""
    definitions, found = private_definitions(), []
    for module in FILES:
        own = package_of(module)
        may_know_others = module.startswith((FAMILIES, INTEGRATIONS, "metaopt.torch_private"))
        for holder, name, is_string in private_uses(module):
            word, homes = words_of(holder), definitions.get(name, {})
            if name in OF_PYTHON | OF_LIBRARIES.get(module, set()) or word == "aten":
                continue
            if may_know_others and (not homes or word in ("self", "cls") or own == "torch_private"):
                continue
            named = {p for p, classes in homes.items() if any(c.endswith(word) for c in classes)}
            if own not in (named or homes) and (homes or not is_string):
                found.append(f"{module}: {ast.unparse(holder)}.{name}")
        found += [
            f"{module} imports {source}.{name}"
            for source, name in own_imports_of(module)
            if name and is_private(name) and package_of(f"{source}.__init__") != own
        ]
    assert not found, "\n".join(found)


def test_only_families_and_integrations_know_the_insides_of_transformers_and_peft():
    found = []
    for module in (name for name in FILES if not name.startswith((FAMILIES, INTEGRATIONS))):
        sources = {source.partition(".")[0] for source, _ in imports_of(module)}
        nodes = list(ast.walk(FILES[module]))
        names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        names |= {node.value for node in nodes if isinstance(node, ast.Constant)}
        known = sources & {"transformers", "peft"} | names & OF_MODEL_LIBRARIES
        found += [f"{module}: {name}" for name in sorted(known)]
    assert not found, "\n".join(found)


def test_no_module_imports_unittest():
    sources = {(module, source) for module in FILES for source, _ in imports_of(module)}
    assert not [module for module, source in sources if source.startswith("unittest")]


@pytest.mark.parametrize("name", ["Batch", "Job", "Piece"])
def test_a_central_name_belongs_to_one_class(name):
    nodes = (node for tree in FILES.values() for node in ast.walk(tree))
    assert sum(isinstance(node, ast.ClassDef) and node.name == name for node in nodes) == 1
