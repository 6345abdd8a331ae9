"""Builds the adapter's libraries into the user's cache, and says how its shaders are to be compiled."""

import dataclasses
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from keras_dml import environment

from . import settings

HERE = Path(__file__).resolve().parent
NATIVE = HERE / "native"
OLDEST_LLVMLITE = (0, 45)

_FLAGS = ("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-Wall", "-shared", "-pthread")
# What x86-64-v3 adds, as /proc/cpuinfo names it.
_V3_FEATURES = frozenset({"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"})
# The compiler process imports the `compiler` folder as a package of its own, and nothing else of keras_dml.
_START_COMPILER = "import sys; sys.path += sys.argv[1:3]; from compiler.server import main; main(sys.argv[3:])"


@dataclasses.dataclass(frozen=True)
class CommandRunner:
    """What runs the adapter's commands.

    Attributes:
        source: A C file that defines the functions of native/engine.h.
        target: What shaders are compiled for: an x86-64 level, or "ptx".
        flags: More arguments for the C compiler, such as libraries to link.
    """

    source: Path
    target: str
    flags: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class BuiltAdapter:
    """A built adapter: the folder with its libraries, and the variables that must be set while they load."""

    folder: Path
    environment: dict[str, str]


def check_platform() -> None:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise RuntimeError(
            f"The software adapter runs only on x86-64 Linux, and this is {platform.machine()} {platform.system()}. "
            'Choose a DirectX 12 adapter, or "cpu".'
        )


def cpu_engine() -> CommandRunner:
    """The package's own engine. Machines of one x86-64 level get the same code, and so can share a cache."""
    try:
        features = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        features = set()
    return CommandRunner(NATIVE / "engine_cpu.c", "x86-64-v3" if features >= _V3_FEATURES else "x86-64")


def cache_folder() -> Path:
    if chosen := environment.read("SOFTDML_CACHE"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    base = environment.read("XDG_CACHE_HOME")
    return Path(base if os.path.isabs(base) else os.path.abspath(os.path.expanduser("~/.cache"))) / "keras-dml"


def prepare(engine: CommandRunner | None = None) -> BuiltAdapter:
    """Builds the libraries around `engine` unless they are cached. Any number of processes may do so at once."""
    settings.check()
    engine = engine or cpu_engine()
    cc = _c_compiler()
    llvmlite_version, llvmlite_parent = find_llvmlite()
    cache = cache_folder()
    folder = cache / library_folder_name(engine)
    shaders = cache / shader_folder_name(engine, llvmlite_version)
    libraries = _linux_libraries(engine)
    try:
        shaders.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=shaders).close()
        if not all((folder / name).is_file() for name in libraries):
            print(
                f"keras_dml: building the software adapter in {cache}. "
                "Each shader is compiled when first used, so the first run is the slowest.",
                file=sys.stderr,
                flush=True,
            )
            compile_libraries(cc, libraries, folder)
    except OSError as error:
        raise RuntimeError(
            f"The software adapter cannot write to its cache, {cache}: {error.strerror}. "
            "Set SOFTDML_CACHE to a folder that you can write to."
        ) from error
    # -I and -S keep out the working directory, PYTHON* variables and every start-up hook.
    command = [sys.executable, "-I", "-S", "-c", _START_COMPILER, str(HERE), llvmlite_parent, engine.target, *cc]
    return BuiltAdapter(folder, {"SOFTDML_SHADER_FOLDER": str(shaders), "SOFTDML_SHADER_COMMAND": "\n".join(command)})


def library_folder_name(engine: CommandRunner) -> str:
    return "adapter-" + digest([*NATIVE.rglob("*.*"), engine.source], *_FLAGS, *engine.flags, *platform.libc_ver())


def shader_folder_name(engine: CommandRunner, llvmlite_version: str) -> str:
    sources = [*HERE.glob("compiler/*.py"), *HERE.glob("compiler/*.ll")]
    return f"shaders-{engine.target}-{digest(sources, llvmlite_version)}"


def direct3d_sources(engine: CommandRunner, system: Path = NATIVE / "platform/linux.c") -> list[Path]:
    """The C files of the Direct3D library. `system` defines the functions of platform.h."""
    return [*sorted(NATIVE.glob("d3d12/*.c")), engine.source, system]


def _linux_libraries(engine: CommandRunner) -> dict[str, list[str | Path]]:
    versions = ("-Xlinker", f"--version-script={NATIVE}/platform/exports.map")
    inputs: dict[str, list[str | Path]] = {
        "libdxcore.so": [NATIVE / "dxcore.c"],
        "libd3d12.so": [*direct3d_sources(engine), *engine.flags, *versions, "-ldl"],
    }
    return {name: ["-fPIC", "-fvisibility=hidden", f"-Wl,-soname,{name}", *rest] for name, rest in inputs.items()}


def _c_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))  # A command line, in which quotes count.
    for name in chosen[:1] or ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return [os.path.abspath(path), *chosen[1:]]
    missing = f"CC names {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise RuntimeError(
        f"The software adapter needs a C compiler, and {missing}. "
        "Install one (on Debian and Ubuntu: apt-get install gcc libc6-dev), or set CC to one."
    )


def find_llvmlite() -> tuple[str, str]:
    """llvmlite's version, and the folder to import it from. Importing only its top level does not load LLVM."""
    remedy = 'Install it with: pip install "keras-dml[software]"'
    try:
        import llvmlite
    except ImportError as error:
        raise RuntimeError(f"The software adapter needs llvmlite. {remedy}") from error
    if tuple(map(int, re.findall(r"\d+", llvmlite.__version__)[:2])) < OLDEST_LLVMLITE:
        oldest = ".".join(map(str, OLDEST_LLVMLITE))
        raise RuntimeError(
            f"The software adapter needs llvmlite {oldest} or later, not {llvmlite.__version__}. {remedy}"
        )
    return llvmlite.__version__, str(Path(llvmlite.__file__).absolute().parents[1])


def digest(files: Iterable[Path], *words: str) -> str:
    contents = sorted((file.name, file.read_bytes()) for file in files)
    return hashlib.sha256(repr((contents, words)).encode()).hexdigest()[:12]


def compile_libraries(cc: list[str], libraries: dict[str, list[str | Path]], folder: Path) -> None:
    """Builds each file from its arguments. It appears whole or not at all, so racing processes need no lock."""
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for name, arguments in libraries.items():
            output = Path(scratch, name)
            command = [*cc, *_FLAGS, f"-I{NATIVE}", "-o", str(output), *map(str, arguments)]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise RuntimeError(
                    f"{cc[0]} could not build the software adapter. It needs GCC or Clang with the C library's "
                    f"headers (on Debian and Ubuntu: apt-get install gcc libc6-dev).\n{done.stderr.strip()[-2000:]}"
                )
            os.replace(output, folder / name)
