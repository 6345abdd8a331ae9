"""Checks the user's manual and the contributors' pages against the package.

The python blocks of each page run top to bottom, in a process that has the adapter under test chosen.
A block after the line `<!-- downloads -->` needs a pretrained model, and runs only with --full.
"""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import keras_dml
from keras_dml import cli
from tests.scripts import run_script

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_BLOCK = re.compile(r"^(<!-- downloads -->\n)?```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def code_of(text, downloads):
    """The page with all but its code blanked, so that a traceback gives the page's own line numbers."""
    code = ""
    for block in _BLOCK.finditer(text):
        if downloads or not block[1]:
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


def programs():
    for page in PAGES:
        quick, whole = (code_of(page.read_text(encoding="utf-8"), downloads) for downloads in (False, True))
        if quick:
            yield pytest.param(quick, id=name_of(page))
        if whole != quick:
            yield pytest.param(whole, id=f"{name_of(page)}-downloads", marks=pytest.mark.full)


@pytest.mark.parametrize("code", list(programs()))
def test_the_code_of_a_page_runs(code, tmp_path):
    if 'use_device("software")' in code and not keras_dml.list_devices()[0].software:
        pytest.skip("the software adapter cannot be loaded beside DirectX 12")
    (tmp_path / "page.py").write_text(code + "print('reached the end')\n", encoding="utf-8")
    assert "reached the end" in run_script(tmp_path / "page.py", tmp_path)


def test_code_keeps_its_line_numbers():
    text = "a\n```python\nx = 1\n```\n```\nshell\n```\n<!-- downloads -->\n```python\ny = 2\n```\n"
    assert code_of(text, downloads=False) == "\n\nx = 1\n"
    assert code_of(text, downloads=True).splitlines().index("y = 2") == text.splitlines().index("y = 2")


def test_the_api_page_has_every_name_command_and_variable():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    for name in keras_dml.__all__:
        thing = getattr(keras_dml, name)
        if inspect.isclass(thing):
            assert f"| `{name}` |" in page
        else:
            assert f"`{name}({', '.join(map(written, inspect.signature(thing).parameters.values()))})`" in page
    commands = {module.name for module in pkgutil.iter_modules(cli.__path__)}
    assert set(re.findall(r"\| `keras-dml (\w+)", page)) == commands
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("keras_dml/**/*.py"))
    assert set(re.findall(r"\| `(\w*DML_\w+)` \|", page)) == set(re.findall(r'"((?:KERAS_)?DML_[A-Z_]+)"', source))


def written(parameter):
    return str(parameter.replace(annotation=parameter.empty)).replace("'", '"')


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in links(page):
        assert file.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(file), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], file


@pytest.mark.parametrize(
    ("index", "folder"), [("README.md", "docs"), ("docs/development/README.md", "docs/development")]
)
def test_an_index_lists_every_page(index, folder):
    listed = {file for file, _ in links(ROOT / index)}
    assert {page.resolve() for page in (ROOT / folder).glob("*.md") if page != ROOT / index} <= listed


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_paths_on_a_page_exist(page):
    paths = re.findall(r"[` ]((?:keras_dml|tests|examples|benchmarks|\.ci|\.github)/[\w./-]*)", prose(page))
    assert [path for path in paths if not (ROOT / path.rstrip(".")).exists()] == []


def test_the_pages_name_only_settings_that_are_read():
    sources = [*ROOT.glob("keras_dml/**/*.py"), *ROOT.glob("keras_dml/**/*.[ch]")]
    assert settings_in(PAGES) - settings_in(sources) == set()


def settings_in(files):
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    return set(re.findall(r"\b(?:KERAS_DML|SOFTDML)_[A-Z0-9_]+", text))


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    return [((page.parent / target if target else page).resolve(), anchor) for target, anchor in found]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
