"""Compiles a shader with vkd3d and one of Mesa's drivers, for a GPU that is not there."""

import array
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import glsl
from gpus import Gpu

from keras_dml.kernels.codegen.loops import generate
from keras_dml.kernels.ir.program import Matmul, Program

HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "keras-dml-ci" / "small-gpus"
_ROOT = HOME / "root"
_LIBRARIES = _ROOT / "usr/lib/x86_64-linux-gnu"
_LOADER = [_LIBRARIES / "ld-linux-x86-64.so.2", "--library-path", _LIBRARIES]  # They need their own glibc.
# From SPIR-V.
_POINTER = 32
_VARIABLE = 59
_ACCESS_CHAINS = 65, 66
_DECORATE = 71
_BLOCK = 2
_PUSH_CONSTANT = 9


def listing(program: Program, digest: bytes, gpu: Gpu) -> str:
    """The driver's statistics and machine code for a program, whose shader has this digest. They are kept on disk."""
    source = HOME / "shaders" / f"{digest.hex()[:16]}.spv"
    if not source.exists():
        source.parent.mkdir(exist_ok=True)
        _translate(program, source)
    if not (kept := source.with_suffix(f".{gpu.chip}")).exists():
        driver = "intel" if gpu.is_intel else "radeon"
        shim = HOME / "no_intel.so" if gpu.is_intel else _LIBRARIES / "libamdgpu_noop_drm_shim.so"
        kinds = "b" * len(program.inputs) + "".join("bt"[x.itemsize < 4] for x in program.outputs)
        settings = {"AMDGPU_GPU_ID": gpu.chip, "INTEL_GPU_ID": gpu.chip, "MESA_SHADER_CACHE_DISABLE": "1"}
        settings["VK_DRIVER_FILES"] = str(_ROOT / f"usr/share/vulkan/icd.d/{driver}_icd.json")
        command = [*_LOADER, "--preload", shim, HOME / "inspect", source, kinds, str(gpu.wave)]
        kept.write_bytes(_run(command, b"", settings))
    return kept.read_text()


def _translate(program: Program, spirv: Path) -> None:
    shader = generate(program)
    if any(isinstance(x, Matmul) and x.packed for x in program.loops):
        options = "--stdin", "-S", "comp", "--target-env", "vulkan1.2", "-o", spirv
        _run([*_LOADER, _ROOT / "usr/bin/glslang", *options], glsl.source(shader).encode(), {})
    else:
        options = "--buffer-uav=storage-buffer", "-x", "dxbc-dxil", "-b", "spirv-binary"
        code = _run([*_LOADER, _ROOT / "usr/bin/vkd3d-compiler", *options], shader.finish(), {})
        spirv.write_bytes(_with_push_constants(code))


def _run(command: list, given: bytes, environment: dict[str, str]) -> bytes:
    done = subprocess.run(command, input=given, env=environment, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"A compiler ended with status {done.returncode}: {(done.stderr or done.stdout).decode()}")
    return done.stdout


def _with_push_constants(code: bytes) -> bytes:
    """SPIR-V whose one uniform block is pushed, as root constants are. vkd3d's command makes a buffer of them."""
    words = array.array("I", code)

    def places(*opcodes: int) -> Iterator[int]:
        at = 5
        while at < len(words):
            if words[at] & 0xFFFF in opcodes:
                yield at
            at += words[at] >> 16

    blocks = {words[at + 1] for at in places(_DECORATE) if words[at + 2] == _BLOCK}
    pointers = {words[at + 1] for at in places(_POINTER) if words[at + 3] in blocks}
    for at in (x for x in places(_VARIABLE) if words[x + 1] in pointers):
        words[at + 3] = _PUSH_CONSTANT
        pointers |= {words[x + 1] for x in places(*_ACCESS_CHAINS) if words[x + 3] == words[at + 2]}
    for at in (x for x in places(_POINTER) if words[x + 1] in pointers):
        words[at + 2] = _PUSH_CONSTANT
    return words.tobytes()
