"""build.py ROOT FOLDER: builds WSL's two libraries into FOLDER, over the vkd3d that is unpacked in ROOT.

FOLDER then has all that LD_LIBRARY_PATH needs, except Vulkan's loader and a driver. It can be copied to any x86-64
Linux that has this glibc or a later one.
"""

import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
OLDEST = "GLIBC_2.2.5"


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def for_older_glibc(library: Path) -> None:
    """Debian unstable's libraries ask for its glibc. Each version after 2.34 becomes the oldest; see old_glibc.c."""
    needs = run("readelf", "--version-info", library).split("Version needs section")[1]
    start, data = int(re.findall(r"Offset: (\w+)", needs)[0], 16), bytearray(library.read_bytes())
    entries = [(start + int(at, 16), name) for at, name in re.findall(r"(0x\w+): +Name: (\S+)", needs)]
    oldest = next(at for at, name in entries if name == OLDEST)
    for at, name in entries:
        if name.startswith("GLIBC_2.") and int(name.split(".")[1]) > 34:
            for field in (0, 8):  # The hash and the name, in an Elf64_Vernaux.
                struct.pack_into("<I", data, at + field, *struct.unpack_from("<I", data, oldest + field))
    library.write_bytes(data)


def main(root: Path, folder: Path) -> None:
    folder.mkdir()
    for name in ("bitstream.py", "lower.py"):
        shutil.copy(HERE / name, folder)
    vkd3d = [folder / "libvkd3d.so.1", folder / "libvkd3d-shader.so.1"]
    for library in vkd3d:
        shutil.copy(root / "usr/lib/x86_64-linux-gnu" / library.name, library)
        for_older_glibc(library)

    def link(name: str, *inputs: str | Path) -> Path:
        headers = [f"-I{root}/usr/include", f"-I{root}/usr/include/vkd3d"]
        linking = f"-Wl,-soname,{name},--no-as-needed,--allow-shlib-undefined"
        run("gcc", "-O2", "-Wall", "-shared", "-fPIC", "-pthread", *headers, linking, "-o", folder / name, *inputs)
        return folder / name

    common = ["-fvisibility=hidden", link("libold_glibc.so", HERE / "old_glibc.c"), *vkd3d]
    (root / "exports").write_text("VER_1 { global: *; };", encoding="ascii")  # The version of WSL's symbols.
    link("libd3d12.so", HERE / "d3d12.c", HERE / "vkd3d.c", f"-Wl,--version-script={root}/exports", *common)
    link("libdxcore.so", HERE / "dxcore.c", *common)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
