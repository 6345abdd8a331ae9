"""The layout that docs/development/architecture.md describes: imports point down its table, and no files form a circle."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("keras_dml/**/*.py")
}


def imports(name, source):
    """The package's modules that a module imports: anywhere in its source, and by name too."""
    package = name if FILES[name].stem == "__init__" else name.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            start = [package.rsplit(".", node.level - 1)[0]] if node.level else []
            base = ".".join([*start, *filter(None, [node.module])])
            found |= {full if (full := f"{base}.{alias.name}") in FILES else base for alias in node.names}
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "patching.load")):
            found |= {argument.value for argument in node.args if isinstance(argument, ast.Constant)}
    return found & FILES.keys() - {name}


IMPORTS = {name: imports(name, path.read_text(encoding="utf-8")) for name, path in FILES.items()}


def order():
    """The first column of the page's table, as names of modules."""
    table = (ROOT / "docs/development/architecture.md").read_text(encoding="utf-8").split("## Layout")[1].split("\n## ")[0]
    entries = re.findall(r"`([\w/.]+)`", " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)))
    names = (entry.removesuffix(".py").strip("/").replace("/", ".") for entry in entries)
    return [f"keras_dml.{name}".removesuffix(".__init__") for name in names]


def rank(name):
    """The place of the longest entry that is the module, or holds it."""
    entries = order()
    holding = [each for each in entries if name == each or (each != "keras_dml" and name.startswith(f"{each}."))]
    assert holding, f"{name} is missing from the table"
    return entries.index(max(holding, key=len))


def test_every_kind_of_import_is_seen():
    source = "def f():\n from keras_dml import ops\n from . import native\n importlib.import_module('keras_dml.cli')"
    assert imports("keras_dml.runtime.errors", source) == {"keras_dml.ops", "keras_dml.runtime.native", "keras_dml.cli"}


def test_the_table_names_only_what_exists():
    assert set(order()) <= FILES.keys()


def test_imports_point_down():
    ranks = {name: rank(name) for name in FILES}
    assert [(name, other) for name in FILES for other in IMPORTS[name] if ranks[other] < ranks[name]] == []


def test_no_files_form_a_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES)


@pytest.mark.parametrize("package", ["keras_dml", "tests"])
def test_no_folder_but_ops_has_more_than_18_files(package):
    folders = [each for each in (ROOT / package).glob("**/") if each.name not in ("ops", "__pycache__")]
    assert [each for each in folders if sum(path.is_file() for path in each.iterdir()) > 18] == []
