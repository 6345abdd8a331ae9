"""Runs a command with DirectML's shaders on this machine's NVIDIA GPU.

    python benchmarks/nvidia/run.py python -m keras_dml bench

The software adapter is built around engine_cuda.c and put on the library path, where WSL's Direct3D would be.
To the command, and to every process that it starts, it is a hardware adapter.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from keras_dml.software import build


def driver_library() -> str:
    ldconfig = shutil.which("ldconfig") or "/sbin/ldconfig"
    libraries = subprocess.run([ldconfig, "-p"], stdout=subprocess.PIPE, text=True, check=True).stdout
    found = re.search(r"libcuda\.so\.1 \(libc6,x86-64\) => (.*)", libraries)
    if not found:
        raise RuntimeError("NVIDIA's driver, libcuda.so.1, was not found.")
    return found[1]


def cuda_engine() -> build.CommandRunner:
    driver = driver_library()
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    if not (toolkit / "include/cuda.h").is_file():
        raise RuntimeError(f"There is no CUDA toolkit in {toolkit}. Set CUDA_HOME to one.")
    return build.CommandRunner(Path(__file__).with_name("engine_cuda.c"), "ptx", (f"-I{toolkit / 'include'}", driver))


def main(command: list[str]) -> None:
    if not command or command[0] in ("-h", "--help"):
        sys.exit(__doc__)
    try:
        build.check_platform()
        adapter = build.prepare(cuda_engine())
        path = os.pathsep.join(filter(None, [str(adapter.folder), os.environ.get("LD_LIBRARY_PATH")]))
        maker = {"SOFTDML_VENDOR": str(0x10DE)}  # Only a GPU that names its maker is offered float16 arithmetic.
        os.execvpe(command[0], command, {**maker, **os.environ, **adapter.environment, "LD_LIBRARY_PATH": path})
    except (RuntimeError, OSError) as error:
        sys.exit(f"cannot run {command[0]}: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
