"""What a fused kernel computes (`nodes`, `indices`, `expressions`, `program`), and how that becomes DXIL."""

import functools
import hashlib
from pathlib import Path

from keras_dml import caches
from keras_dml.kernels.codegen.loops import generate
from keras_dml.kernels.ir.program import Program


@functools.cache
def generator() -> str:
    """It tells this compiler from any other, even under one version number."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).hexdigest()


def dxil_of(program: Program) -> bytes:
    """From the cache, if it can be. DXIL is the same for every adapter, and drivers cache what they make of it."""
    key = generator(), str(program)
    if (code := caches.read("shaders", key)) is None:
        caches.write("shaders", key, code := generate(program))
    return code
