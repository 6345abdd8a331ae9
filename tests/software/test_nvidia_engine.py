"""benchmarks/nvidia builds against the package's sources. Running it takes an NVIDIA GPU, and is not tested."""

import ctypes
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from keras_dml.software import build

ENGINE = Path(__file__).parents[2] / "benchmarks/nvidia/engine_cuda.c"
INCLUDE = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")


def test_the_engine_leaves_only_the_driver_to_link(toolchain, monkeypatch, tmp_path):
    if not (INCLUDE / "cuda.h").exists():
        pytest.skip("needs the CUDA toolkit")
    monkeypatch.setenv("SOFTDML_CACHE", str(tmp_path))
    adapter = build.prepare(build.CommandRunner(ENGINE, "ptx", (f"-I{INCLUDE}", "-Werror")))
    undefined = subprocess.check_output(["nm", "-Du", adapter.folder / "libd3d12.so"], text=True).splitlines()
    names = [line.split()[1].split("@")[0] for line in undefined if line.split()[0] == "U"]
    assert "cuLaunchKernel" in names
    assert [name for name in names if not name.startswith("cu") and not hasattr(ctypes.CDLL(None), name)] == []


def test_the_bundles_stubs_make_the_systems_cpp_runtime_global(toolchain, tmp_path):
    """As torch's real libraries do. Otherwise libdirectml.so's own throws exceptions that torch cannot catch."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    stub = tmp_path / "libtorch_global_deps.so"
    runpy.run_path(str(ENGINE.with_name("bundle.py")))["write_stub_library"](stub, set())
    load = "import ctypes, sys; ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL); scope = ctypes.CDLL(None)"
    subprocess.run([sys.executable, "-c", f"{load}; scope['__cxa_throw'], scope['_Unwind_Resume']", stub], check=True)
