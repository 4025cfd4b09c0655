"""The forms in which Paddle's users keep a strategy: a script and a prototxt. Neither is run."""

from __future__ import annotations

import ast
import operator
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from metaopt.config.keys import BLANK
from metaopt.errors import StrategyError
from metaopt.options.config_file import MAX_DEPTH, MAX_VALUES, Section, key_of
from metaopt.options.typed import Text

MAX_SCRIPT_CHARACTERS = 1 << 18

_PAST_THE_LIMITS = f"past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values."
_PROTO_TOKEN = re.compile(r"""\#.*|"(?:\\.|[^"\\\n])*+"?|[^\s:{}\[\],"#]++|[{}\n]""")
_REPEATED = re.compile(r"exclude_|custom_|checkpoint|sparsity|segment_anchors|not_quant")
_ARITHMETIC: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_WRAPPERS = ("L2Decay", "L2DecayRegularizer", "ClipGradByGlobalNorm", "GradientClipByGlobalNorm")
"""Classes that stand for their one number."""
_POSITIONAL = {
    "SGD": "learning_rate parameters weight_decay grad_clip",
    "Momentum": "learning_rate momentum parameters use_nesterov weight_decay grad_clip",
    "Adam": "learning_rate beta1 beta2 epsilon parameters weight_decay grad_clip",
    "AdamW": "learning_rate beta1 beta2 epsilon parameters weight_decay",
    "Lamb": "learning_rate lamb_weight_decay beta1 beta2 epsilon parameters",
}
"""Each optimizer's arguments, as far as Paddle's releases agree on their order."""


def parse_prototxt(text: str, origin: str) -> Section:
    """What `strategy.save_to_prototxt` writes."""
    stack, key, line = [Section()], None, 1
    for count, match in enumerate(_PROTO_TOKEN.finditer(text)):
        token, section, place = match[0], stack[-1], f"{origin}:{line}"
        if len(stack) > MAX_DEPTH or count > 3 * MAX_VALUES:
            raise StrategyError(f"{place}: {_PAST_THE_LIMITS}")
        if token == "\n" or token[0] == "#":
            line += token == "\n"
        elif key is None and token == "}" and len(stack) > 1:
            stack.pop()
        elif key is None and token.isidentifier():
            key = key_of(token)
        elif key is None or token == "}":
            raise StrategyError(f"{place}: expected 'name: value', but found {token!r:.80}.")
        else:
            value = Section() if token == "{" else Text(token.strip('"'))
            if _REPEATED.match(key):
                section.put(key, [*section.get(key, []), value], section.places.get(key, place))
            elif key in section and isinstance(value, Section):  # Its content is still to come.
                raise StrategyError(
                    f"{place}: {key!r} is given twice, first at {section.places[key]}."
                )
            else:
                section.add(key, value, place)
            if isinstance(value, Section):
                stack.append(value)
            key = None
    if key is not None or len(stack) > 1:
        raise StrategyError(f"{origin}:{line}: the file ends in the middle of a field.")
    return stack[0]


def parse_script(text: str, origin: str) -> Section:
    """What a script assigns to its strategy, and its optimizer if it builds just one.

    A value that takes running the script to know is left open, and so is a switch inside an `if`.
    """
    if len(text) > MAX_SCRIPT_CHARACTERS:
        raise StrategyError(
            f"{origin}: longer than the limit of {MAX_SCRIPT_CHARACTERS:,} characters."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            return _Script(ast.parse(text), origin).fields()
    except SyntaxError as error:
        raise StrategyError(f"{origin}:{error.lineno or 1}: not Python: {error.msg}.") from None
    except (RecursionError, MemoryError, ValueError):
        raise StrategyError(f"{origin}: nested too deeply, or not text.") from None


class _Script:
    def __init__(self, tree: ast.Module, origin: str) -> None:
        self._tree, self._origin = tree, origin
        nodes = list(ast.walk(tree))
        self._calls = [node for node in nodes if isinstance(node, ast.Call)]
        bindings = Counter(
            node.arg if isinstance(node, ast.arg) else node.id
            for node in nodes
            if isinstance(node, ast.arg)
            or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        )
        self._constants = {
            target.id: value
            for target, value, branch in self._assignments(tree, None)
            if isinstance(target, ast.Name) and bindings[target.id] == 1 and branch is None
        }
        self._budget = MAX_VALUES

    def fields(self) -> Section:
        assignments = list(self._assignments(self._tree, None))
        strategies = [
            (ast.unparse(target), branch)
            for target, value, branch in assignments
            if _called(value) == "DistributedStrategy"
        ]
        if len(strategies) != 1:
            raise StrategyError(
                f"{self._origin}: expected one DistributedStrategy(), but found {len(strategies)}."
            )
        ((name, home),), section = strategies, Section()
        for target, node, branch in assignments:
            if isinstance(target, ast.Attribute) and ast.unparse(target.value) == name:
                key, value = key_of(target.attr), self._value(node)
                before = section.get(key, value)
                if isinstance(value, Section) and isinstance(before, Section):
                    for inner in [inner for inner in before if before is not value]:
                        agreed = value.get(inner, before[inner]) == before[inner]
                        value.put(inner, before[inner] if agreed else BLANK, before.places[inner])
                elif branch is not home or before != value:
                    value = BLANK
                section.put(key, value, self._place(target))

        optimizers = [
            call
            for call in self._calls
            if re.search(r"(^|\.)optimizer\.[A-Z]\w*$", ast.unparse(call.func))
        ]
        if len(optimizers) == 1:
            section.put("optimizer", self._optimizer(optimizers[0]), self._place(optimizers[0]))
        return section

    def _optimizer(self, call: ast.Call) -> Section:
        kind = _called(call).removesuffix("Optimizer")
        names, items = _POSITIONAL.get(kind, "").split(), []
        for index, node in enumerate(call.args):
            if isinstance(node, ast.Starred):  # The positions from here on are not known.
                names = names[:index]
            items.append((names[index] if index < len(names) else f"argument_{index + 1}", node))
        spec = self._section(items + [(k.arg or "kwargs", k.value) for k in call.keywords])
        spec.put("type", Text(kind), self._place(call))
        return spec

    def _assignments(
        self, node: ast.AST, branch: object
    ) -> Iterator[tuple[ast.expr, ast.expr, object]]:
        """In the order of the text, each with the innermost branch that it is in."""
        if isinstance(node, ast.Assign):
            yield from ((target, node.value, branch) for target in node.targets)
        elif isinstance(node, ast.If) and "__name__" not in ast.unparse(node.test):
            for body in (node.body, node.orelse):
                for statement in body:
                    yield from self._assignments(statement, body)
        else:
            for child in ast.iter_child_nodes(node):
                yield from self._assignments(child, branch)

    def _value(self, node: ast.expr, depth: int = 0) -> Any:
        self._budget -= 1
        if depth > MAX_DEPTH or self._budget < 0:
            raise StrategyError(f"{self._place(node)}: {_PAST_THE_LIMITS}")
        match node:
            case ast.Constant(value=value):
                return Text(value) if isinstance(value, str) else value
            case ast.Name(id=name) if name in self._constants:
                return self._value(self._constants[name], depth + 1)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self._value(item, depth + 1) for item in items]
            case ast.Dict(keys=keys, values=values) if all(
                isinstance(k, ast.Constant) for k in keys
            ):
                names = [str(key.value) for key in keys if isinstance(key, ast.Constant)]
                return self._section(list(zip(names, values, strict=True)), depth + 1)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self._value(ast.BinOp(ast.Constant(0), ast.Sub(), operand), depth)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                try:  # In floats, so that no power takes long.
                    operands = (float(self._value(side, depth + 1)) for side in (left, right))
                    return Text(_ARITHMETIC[type(op)](*operands))
                except (ArithmeticError, TypeError, ValueError):
                    return BLANK
            case ast.Call(args=args, keywords=keywords) if _called(node) in _WRAPPERS:
                given = [*args, *(keyword.value for keyword in keywords)]
                return self._value(given[0], depth + 1) if given else BLANK
        return BLANK

    def _section(self, items: list[tuple[str, ast.expr]], depth: int = 0) -> Section:
        section = Section()
        for name, node in items:
            section.add(key_of(name), self._value(node, depth), self._place(node))
        return section

    def _place(self, node: ast.AST) -> str:
        return f"{self._origin}:{getattr(node, 'lineno', 1)}"


def _called(node: ast.expr) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
