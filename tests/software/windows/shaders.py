"""Tells the adapter's libraries to compile shaders with DXBC too, which the package's own compiler lacks."""

from pathlib import Path

from keras_dml.software import build

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
_START = (
    "import sys; sys.path += sys.argv[1:3]; from keras_dml.software.compiler.server import main; "
    "from tests.software.windows.dxbc.backend import DxbcBackend; main(sys.argv[3:], DxbcBackend)"
)


def folder_name(engine: build.CommandRunner, llvmlite_version: str) -> str:
    """The name of the cache of compiled shaders."""
    return f"{build.shader_folder_name(engine, llvmlite_version)}-{build.digest(HERE.glob('dxbc/*.py'))}"


def compiler_command(python: str, root: str, llvmlite_parent: str, engine: build.CommandRunner) -> list[str]:
    return [python, "-I", "-S", "-c", _START, root, llvmlite_parent, engine.target]
