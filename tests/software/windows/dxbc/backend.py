"""The software adapter's shader compiler, extended with DXBC."""

from keras_dml.software.compiler.backend import Backend
from keras_dml.software.compiler.container import read_part

from .shader import translate


class DxbcBackend(Backend):
    def translate(self, container: bytes) -> str:
        bytecode = read_part(container, b"SHEX")
        return translate(bytecode) if bytecode else super().translate(container)
