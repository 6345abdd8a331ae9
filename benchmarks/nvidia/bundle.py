"""Packs Keras and what an engine needs, for a GPU machine that has no network.

Leaves FOLDER/part0/chunk, FOLDER/part1/chunk and so on, which on_gpu unpacks. Needs pip, tar and xz.

torch-directml comes with torch 2.4.1 and torchvision. torch's CUDA libraries (2 GB, of no use to DirectML) are
replaced by stubs, which takes binutils and a C++ compiler.

direct3d runs on the machine's own torch, so it gets only the wheel from which `keras_dml setup` takes DirectML.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

TORCH_DIRECTML = "torch-directml==0.2.5.dev240914"
PACKAGES = ["expecttest", "keras-hub", "namex", "optree", "platformdirs"]
PLATFORMS = ["manylinux1", "manylinux2010", "manylinux2014", "manylinux_2_27", "manylinux_2_28"]
UNUSED_FOLDERS = ["torch/include", "torch/share", "third_party"]
KEPT = ("libc10.so", "libc10_cuda.so", "libgomp", "libshm.so", "libtorch.so", "libtorch_cpu.so", "libtorch_python.so")
# The real libraries bring these into the global scope. Without them, the C++ runtime that libdirectml.so exports
# serves torch-directml, and torch cannot catch its exceptions, such as the one for running out of memory.
RUNTIME = ["-Wl,--no-as-needed", "-lstdc++", "-lgcc_s"]


def pip(command: str, python: str, *arguments: str) -> None:
    options = ["-q", "--no-deps", "--only-binary=:all:", f"--python-version={python}"]
    platforms = [f"--platform={name}_x86_64" for name in PLATFORMS]
    subprocess.run([sys.executable, "-m", "pip", command, *options, *platforms, *arguments], check=True)


def install(site: Path, python: str, *packages: str) -> None:
    pip("install", python, "--no-compile", f"--target={site}", *packages)


def add_direct3d(site: Path, python: str) -> None:
    pip("download", "3.12", f"--dest={site / 'wheels'}", TORCH_DIRECTML)  # `setup` wants this one, on any Python.


def add_torch_directml(site: Path, python: str) -> None:
    install(site, python, "torch==2.4.1", "torchvision==0.19.1", TORCH_DIRECTML)
    for unused in UNUSED_FOLDERS:
        shutil.rmtree(site / unused)
    for program in (site / "torch/bin").iterdir():
        program.write_bytes(b"")  # torch checks that they exist.
    stub_cuda(site / "torch/lib")


ENGINES = {"torch-directml": add_torch_directml, "direct3d": add_direct3d}


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def symbols(libraries: Iterable[Path], which: str) -> set[str]:
    return {symbol for library in libraries for symbol in output("nm", "-Dj", which, library).split()}


def stub(symbol: str) -> str:
    """Assembly for one symbol: enough for `import torch` to register its CUDA classes and hooks."""
    if symbol.startswith("_ZTI"):  # A class's type_info.
        type_info = f'.quad _ZTVN10__cxxabiv117__class_type_infoE+16, 1f\n1: .asciz "{symbol[4:]}"'
        return f".data\n.globl {symbol}\n{symbol}: {type_info}\n.balign 8\n"
    result = "lea scratch(%rip), %rax" if "get_gil_checker" in symbol else "xor %eax, %eax"
    return f".text\n.globl {symbol}\n{symbol}: {result}\nret\n.zero 256\n"


def write_stub_library(library: Path, exported: set[str]) -> None:
    """Write a library of stubs. As in NVIDIA's, each symbol's version is the library's name."""
    script = library.with_name("exports")
    script.write_text(f"{'' if 'torch' in library.name else library.name} {{ global: *; }};")
    linking = f"-Wl,-z,noexecstack,-soname,{library.name},--version-script={script}"
    code = ".lcomm scratch, 256\n" + "".join(map(stub, sorted(exported)))
    command = ["c++", "-shared", "-x", "assembler", "-", "-o", str(library), linking, *RUNTIME]
    subprocess.run(command, input=code, text=True, check=True)
    script.unlink()


def stub_cuda(lib: Path) -> None:
    """Give a stub to every symbol that torchvision or the kept libraries take from the others."""
    kept = [path for path in lib.iterdir() if path.name.startswith(KEPT)]
    wanted = symbols([*kept, *lib.parents[1].glob("torchvision/*.so")], "--undefined-only")
    from_torch_cuda = (wanted & symbols(lib.glob("*cuda*.so"), "--defined-only")) - symbols(kept, "--defined-only")
    needed = {name for path in kept for name in re.findall(r"NEEDED.*\[(.*)\]", output("readelf", "-d", path))}
    replaced = [name for name in needed if re.search("cu|nv", name) and not name.startswith(KEPT)]
    for path in set(lib.iterdir()) - set(kept):
        path.unlink()
    for name in [*replaced, "libtorch_global_deps.so"]:
        versioned = {symbol.split("@")[0] for symbol in wanted if f"@{name}" in symbol}
        write_stub_library(lib / name, from_torch_cuda if name == "libtorch_cuda.so" else versioned)
    subprocess.run(["strip", *(path for path in kept if "gomp" not in path.name)], check=True)


def pack(site: Path, folder: Path, part_bytes: int) -> None:
    archive = site.with_name("site.tar.xz")
    subprocess.run(["tar", "c", "-I", "xz -T0 --x86 --lzma2=preset=6", "-f", archive, "-C", site, "."], check=True)
    with archive.open("rb") as file:
        chunks = list(iter(lambda: file.read(part_bytes), b""))
    for number, chunk in enumerate(chunks):
        part = folder / f"part{number:0{len(str(len(chunks) - 1))}}"  # Padded, so that names sort in order.
        part.mkdir()
        (part / "chunk").write_bytes(chunk)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the parts go")
    parser.add_argument("keras", help="the Keras version, such as 3.15.1")
    parser.add_argument("--engine", choices=ENGINES, default="torch-directml", help="default: %(default)s")
    parser.add_argument("--python", default="3.12", help="the GPU machine's Python version (default: 3.12)")
    parser.add_argument("--part-mib", type=int, default=56, help="the size of a part (default: 56)")
    options = parser.parse_args()
    if options.part_mib < 1:
        parser.error("--part-mib must be 1 or more")
    if any(options.folder.glob("part*")):
        parser.error(f"{options.folder} already holds a bundle")
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        site = Path(scratch, "site")
        print("Downloading.", flush=True)
        install(site, options.python, *PACKAGES, f"keras=={options.keras}")
        ENGINES[options.engine](site, options.python)
        print("Compressing, which can take minutes.", flush=True)
        pack(site, options.folder, options.part_mib << 20)


if __name__ == "__main__":
    main()
