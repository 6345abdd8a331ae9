"""Builds the adapter as d3d12.dll and dxcore.dll, for a Windows Python that runs under Wine.

    python -m tests.software.windows.install FOLDER

FOLDER holds python.exe, with llvmlite installed. The libraries go beside it, where Windows looks first, and the
variables that they need are printed as `NAME=value`, one a line.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from keras_dml import environment
from keras_dml.software import build, settings
from tests.software.windows import shaders

COMPILER = "x86_64-w64-mingw32-gcc"
PLATFORM = shaders.HERE / "platform.c"
EXPORTS = shaders.HERE / "exports.def"


def libraries(engine: build.CommandRunner) -> dict[str, list[str | Path]]:
    """The C compiler's arguments for each library."""
    return {
        "dxcore.dll": ["-static", build.NATIVE / "dxcore.c"],
        "d3d12.dll": ["-static", *build.direct3d_sources(engine, PLATFORM), EXPORTS],
    }


def install(python_folder: Path) -> dict[str, str]:
    """Puts the libraries into the folder, and gives their variables."""
    settings.check()
    engine, cache = build.cpu_engine(), build.cache_folder() / "windows"
    packages = python_folder / "Lib/site-packages"
    llvmlite = next(packages.glob("llvmlite-*.dist-info"), None)
    if llvmlite is None:
        raise RuntimeError(f"{packages} has no llvmlite. Install its Windows wheel there.")
    if not shutil.which(COMPILER):
        raise RuntimeError(f"{COMPILER} was not found. On Debian and Ubuntu: apt-get install gcc-mingw-w64-x86-64.")

    built = cache / f"{build.library_folder_name(engine)}-{build.digest([PLATFORM, EXPORTS])}"
    compiled = cache / shaders.folder_name(engine, llvmlite.name)
    compiled.mkdir(parents=True, exist_ok=True)
    if not all((built / name).is_file() for name in libraries(engine)):
        build.compile_libraries([COMPILER], libraries(engine), built)
    for name in libraries(engine):
        (python_folder / name).unlink(missing_ok=True)  # a running process keeps the file that it loaded
        shutil.copy(built / name, python_folder)
    python, root, parent = map(_windows_path, (python_folder / "python.exe", shaders.ROOT, packages))
    command = subprocess.list2cmdline(shaders.compiler_command(python, root, parent, engine))
    tiled = environment.read("SOFTDML_TILED") or "0"  # Mapping tiles can lose a race: see platform.c.
    return {"SOFTDML_SHADER_FOLDER": _windows_path(compiled), "SOFTDML_SHADER_COMMAND": command, "SOFTDML_TILED": tiled}


def _windows_path(path: Path) -> str:
    """Wine shows the root as drive Z."""
    return "Z:" + str(path.absolute()).replace("/", "\\")


if __name__ == "__main__":
    (folder,) = sys.argv[1:]
    for name, value in install(Path(folder)).items():
        print(f"{name}={value}")
