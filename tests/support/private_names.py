"""Finds the private Paddle names that a module uses."""

import ast
import re
from pathlib import Path

import paddle_moe

PACKAGE = Path(paddle_moe.__file__).parent
# Paddle's documentation leaves these modules out.
UNDOCUMENTED = re.compile(
    r"paddle\.(base|framework|pir|nn\.clip|jit\.(marker|sot)|utils\.cpp_extension\."
    r"|distributed\.(communication|parallel|fleet\.(meta_optimizers|meta_parallel\.|utils\.)))"
)
UNDOCUMENTED_ROOTS = re.compile(r"(core|framework|unique_name|paddle\.base|paddle\.pir)\.")
# Of these modules, it lists only these names that we use.
MIXED = {"paddle.utils": {"unique_name"}}
PYTHONS_OWN = {"_getframe", "_fields", "_replace", "_asdict"}


def _is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def _own_names(trees):
    """What the package defines or assigns on `self`, unless Paddle's classes have that too."""
    import paddle

    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            owner = ast.unparse(node).rpartition(".")[0]
            names |= {ast.unparse(node).rpartition(".")[2]} if owner in ("", "self") else set()
    layer = paddle.nn.Linear(1, 1)
    optimizer = paddle.optimizer.SGD(parameters=layer.parameters())
    return names - {*dir(layer), *dir(optimizer), "_inner_opt", "_cast_to_low_precision"}


def _used_names(tree, in_strings):
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and UNDOCUMENTED.match(node.module or ""):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module in MIXED:
            yield from {alias.name for alias in node.names} - MIXED[node.module]
        elif isinstance(node, ast.Attribute):
            is_undocumented = node not in inner and UNDOCUMENTED_ROOTS.match(ast.unparse(node))
            yield from [node.attr] if is_undocumented or _is_private(node.attr) else ()
        elif isinstance(node, ast.Constant) and in_strings and _is_private(node.value):
            yield node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            texts = (getattr(argument, "value", None) for argument in node.args)
            yield from filter(_is_private, texts)
        elif isinstance(node, ast.FunctionDef) and _is_private(node.name):
            yield node.name


def private_names():
    """Return each module's, by its path within the package."""
    paths = sorted(PACKAGE.rglob("*.py"))
    trees = {path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in paths}
    own = {name for name in _own_names(trees.values()) if _is_private(name)} | PYTHONS_OWN
    used = {path: set(_used_names(tree, "_paddle" in path.parts)) for path, tree in trees.items()}
    return {path: names - own - {"core", "framework"} for path, names in used.items()}
