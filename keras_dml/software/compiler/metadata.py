"""Reads what a shader says about itself: the size of its groups, and its buffers."""

import re
from typing import NamedTuple

from .opcodes import THREAD_COUNT_TAG, BufferKind, ComponentType


class ShaderBuffer(NamedTuple):
    kind: BufferKind
    stride: int  # of a structured buffer, otherwise 0
    signed: bool  # whether a typed buffer's elements are


class Metadata:
    def __init__(self, text: str) -> None:
        self._nodes = dict(re.findall(r"^(!\d+) = (?:distinct )?!\{(.*)\}$", text, re.M))
        (entry_point,) = re.findall(r"!dx.entryPoints = !\{(!\d+)", text)
        *_, resources, properties = self._fields(entry_point)
        tagged = self._fields(properties)
        by_tag = dict(zip(map(integer, tagged[::2]), tagged[1::2], strict=True))
        self.group_size = [integer(field) for field in self._fields(by_tag[THREAD_COUNT_TAG])]
        declarations = [self._fields(node) for node in self._fields(self._fields(resources)[1])]
        self.buffers = [self._buffer(fields) for fields in declarations]
        self.registers = [range(integer(f[4]), integer(f[4]) + integer(f[5]) % 2**32) for f in declarations]

    def _fields(self, node: str) -> list[str]:
        """A metadata node's fields, without strings and array types, which may hold commas."""
        return [] if node == "null" else re.sub(r'"[^"]*"|\[[^]]*\]', "", self._nodes[node]).split(", ")

    def _buffer(self, fields: list[str]) -> ShaderBuffer:
        kind = BufferKind(integer(fields[6]))
        if kind == BufferKind.RAW:
            return ShaderBuffer(kind, 0, False)
        detail = integer(self._fields(fields[10])[1])
        if kind == BufferKind.STRUCTURED:
            return ShaderBuffer(kind, detail, False)
        return ShaderBuffer(kind, 0, detail in (ComponentType.I16, ComponentType.I32))


def integer(constant: str) -> int:
    """The number in a constant such as `i32 4`."""
    return int(constant.split()[1])
