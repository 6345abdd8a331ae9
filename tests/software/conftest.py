"""The adapter's tests start processes that have only the adapter, and none of the package's patches."""

import functools
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from keras_dml import software
from keras_dml.software import build, settings
from tests.software.windows import shaders

ROOT = Path(software.__file__).parents[2]


@pytest.fixture(scope="session")
def toolchain():
    if sys.platform != "linux" or platform.machine() != "x86_64":
        pytest.skip("the software adapter is for x86-64 Linux")
    if not shutil.which("cc") or not importlib.util.find_spec("llvmlite"):
        pytest.skip("the software adapter needs a C compiler and llvmlite")


def _start(folder, code, **variables):
    unset = {*settings.RANGES, "KERAS_DML_DEVICE", "DML_VISIBLE_DEVICES"}
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment["PYTHONFAULTHANDLER"] = "1"
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-c", "from keras_dml import software\n" + textwrap.dedent(code)],
        env={**environment, **{name: str(value) for name, value in variables.items()}},
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def _finish(process):
    out, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return out, errors


@pytest.fixture
def start(toolchain, tmp_path):
    """Starts code, after `from keras_dml import software`, with more environment variables."""
    if software.system_provides_directx():
        pytest.skip("the software adapter stays out where the system has Direct3D")
    return functools.partial(_start, tmp_path)


@pytest.fixture
def run(start):
    """Like `start`, but waits for the process to succeed and gives its stdout and stderr."""
    return lambda code, **variables: _finish(start(code, **variables))


@pytest.fixture
def on_adapter(request, tmp_path):
    """Like `run`, with the adapter loaded. It works under Wine too, where the adapter is in place of the system's."""
    if sys.platform == "win32" and software.counters() is not None:
        return lambda code, **variables: _finish(_start(tmp_path, code, **variables))
    run = request.getfixturevalue("run")
    return lambda code, **variables: run("software.load()\n" + textwrap.dedent(code), **variables)


@pytest.fixture
def with_dxbc(request):
    """Like `on_adapter`, for code that calls Direct3D itself, with shaders in DXBC."""
    if sys.platform == "win32":
        return request.getfixturevalue("on_adapter")
    run = request.getfixturevalue("run")
    engine = build.cpu_engine()
    version, parent = build.find_llvmlite()
    command = [*shaders.compiler_command(sys.executable, str(shaders.ROOT), parent, engine), shutil.which("cc")]
    return functools.partial(
        run,
        LD_LIBRARY_PATH=build.prepare(engine).folder,
        SOFTDML_SHADER_FOLDER=build.cache_folder() / shaders.folder_name(engine, version),
        SOFTDML_SHADER_COMMAND="\n".join(command),
    )
