"""Only its engine knows of torch-directml, and only `torch_compat` of torch's private names."""

import ast
import re
from pathlib import Path

import pytest
import torch

import keras_dml

PACKAGE = Path(keras_dml.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
ENGINES_MODULE = re.compile(r"\b(torch_directml(_native)?|private_layout)\b")
PATCHING = ("patch", "replace", "derive")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


# The private members of the objects that torch hands out. A node of autograd does not list its own.
TORCH_OBJECTS = (torch.Tensor, torch.ops.aten.add.Tensor, torch.library.Library, torch.TypedStorage, torch.nn.Module())
MEMBERS = {name for each in TORCH_OBJECTS for name in dir(each) if is_private(name)}
MEMBERS |= {"_sequence_nr", "_untyped_storage"}


def mentions_of_the_engine(source):
    """The lines whose code names one of those modules. A docstring or a comment is no code."""
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    kinds = (ast.Import, ast.ImportFrom, ast.Name, ast.Attribute, ast.Constant)
    code = (node for node in ast.walk(tree) if isinstance(node, kinds) and node not in docstrings)
    return sorted({node.lineno for node in code if ENGINES_MODULE.search(ast.unparse(node))})


def private_uses(source):
    """The lines that use a private name of torch's, other than an operator's or in the target of a patch."""
    tree = ast.parse(source)
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args)
    patches = (call for call in calls if ast.unparse(call.func).removeprefix("patching.") in PATCHING)
    targets = {node for call in patches for node in ast.walk(call.args[0])}
    from_torch = {"torch"}
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*filter(None, (getattr(node, "module", None) or "").split(".")), *alias.name.split(".")]
                if path[0] == "torch":
                    from_torch.add(alias.asname or alias.name)
                    if any(map(is_private, path)):
                        found.add(node.lineno)
    for node in set(ast.walk(tree)) - targets:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value).split(".")
            is_own_or_operator = owner in (["self"], ["cls"]) or "aten" in owner
            if not is_own_or_operator and (owner[0] in from_torch or node.attr in MEMBERS):
                found.add(node.lineno)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"torch(\.\w+)*\._[a-zA-Z][\w.]*", str(node.value)):
            found.add(node.lineno)
    return sorted(found)


def offenders(search, *exempt):
    return [f"{name}:{line}" for name, text in SOURCES.items() if not name.startswith(exempt) for line in search(text)]


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("def f():\n    import torch_directml", [2]),
        ("from keras_dml.engines.torch_directml import slots", [1]),
        ("patch('torch_directml_native', 'rmsnorm')", [1]),
        ("private_layout.region(x)", [1]),
        ('"""After torch_directml."""  # torch_directml', []),
    ],
)
def test_the_search_for_the_engine(source, lines):
    assert mentions_of_the_engine(source) == lines


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("torch._C.DispatchKey", [1]),
        ("from torch.utils import _pytree", [1]),
        ("from torch.autograd import forward_ad as ad\nad._current_level", [2]),
        ("import_module('torch._dynamo')", [1]),
        ("op._op_dk\nop._schema\nx._version\nx._backward_hooks\nx._make_subclass", [1, 2, 3, 4, 5]),
        ("patch(torch._C._nn, '_parse_to', why=torch._C.why)", [1]),
        ("patch(torch._C._nn, '_parse_to')\ntorch.ops.aten._copy_from\nself._version\nrow._replace()", []),
    ],
)
def test_the_search_for_private_names(source, lines):
    assert private_uses(source) == lines


def test_only_its_engine_and_the_choice_of_an_engine_name_torch_directml():
    assert offenders(mentions_of_the_engine, "engines/torch_directml/", "engines/__init__.py") == []


def test_only_torch_compat_uses_private_names_of_torch():
    assert offenders(private_uses, "torch_compat.py") == []
