"""Turns a shader's DXIL assembly into plain LLVM assembly."""

import math
import re
from collections.abc import Callable, Hashable
from pathlib import Path
from string import Template

from . import arithmetic, buffers, limits, rewrites, threads
from .builder import BITS, FLOAT_SUFFIX, Builder, buffer_pointer, type_of
from .metadata import Metadata
from .opcodes import DxilOp

_PRELUDE = Template(Path(__file__).with_name("prelude.ll").read_text())
_TYPE_OF_SUFFIX = {suffix: name for name, suffix in FLOAT_SUFFIX.items()}

_HANDLE = re.compile(r"(%[\w.]+) = call %dx.types.Handle @dx.op.createHandle\(i32 57, i8 1, i32 (\d+), i32 (\d*)")
_DXIL_CALL = re.compile(r"call (\S+) @dx\.op\.([\w.]+)\(i32 (\d+)(.*)\)")
# LLVM leaves these undefined for some operands, and Direct3D does not.
_DIVISION = re.compile(r"= ([us](?:div|rem)) (?:exact )?(i\d+) (\S+), (%\S+)")
_QUOTIENT = re.compile(r"= fdiv (float|half) (\S+), (\S+)")
_CONVERSION = re.compile(r"= (fpto[us]i) (\w+) (\S+) to (\w+)")
_TO_HALF = re.compile(r"= (fptrunc|[us]itofp) (\w+ \S+) to half")
_GROUP_MEMORY = re.compile(r"^@.* addrspace\(3\) global ((?:\[\d+ x )*)(\w+)", re.M)
_TYPE_DEFINITION = re.compile(r"^%.* = type .*$", re.M)


def translate(text: str, ptx: bool) -> str:
    """A module that exports `kernel`, for the CPU engine or for CUDA."""
    return _Translation(text, ptx).module()


def prelude(ptx: bool) -> str:
    """prelude.ll, for the CPU or for CUDA."""
    cast = "addrspacecast" if ptx else "bitcast"
    return _PRELUDE.substitute(space=int(ptx), pointer=buffer_pointer(ptx), cast=cast, on_gpu=str(ptx).lower())


class _Translation:
    def __init__(self, text: str, ptx: bool) -> None:
        self.text = text
        self.ptx = ptx
        self.metadata = Metadata(text)
        self.handles = {handle: (int(index), register) for handle, index, register in _HANDLE.findall(text)}
        self.function_names: dict[Hashable, str] = {}
        self.additions = dict(rewrites.DECLARATIONS)  # functions and declarations, by name
        self.traits = threads.Traits()

    def module(self) -> str:
        limits.require(_shared_bytes(self.text), self.metadata.registers)
        text = _define_group_memory(_strip(rewrites.rewrite(self.text)), self.ptx)
        text = _DXIL_CALL.sub(self._replace_call, text)
        text = _DIVISION.sub(self._replace_division, text)
        text = _QUOTIENT.sub(self._replace_quotient, text)
        text = _CONVERSION.sub(self._replace_conversion, text)
        text = _TO_HALF.sub(self._replace_to_half, text)
        types = _TYPE_DEFINITION.findall(text)
        code = _TYPE_DEFINITION.sub("", text)
        entry = threads.entry_point(Builder(self.ptx, self.additions), self.metadata.group_size, self.traits, code)
        return "\n".join([*types, prelude(self.ptx), code, *self.additions.values(), entry])

    def _replace_call(self, match: re.Match[str]) -> str:
        result = match[1]
        name = match[2]
        values = match[4].split(", ")[1:]
        try:
            op = DxilOp(int(match[3]))
        except ValueError:
            raise NotImplementedError(f"DXIL operation {match[3]} ({name})") from None
        overload = name.split(".")[-1]
        type_ = _TYPE_OF_SUFFIX.get(overload, overload)
        if op in buffers.LITERAL_OPERANDS:
            index, register = self.handles[values[0].split()[1]]
            buffer = self.metadata.buffers[index]
            registers = range(int(register), int(register) + 1) if register else self.metadata.registers[index]
            self.traits.note(registers, reads=op in buffers.READS, writes=op in buffers.WRITES)
            return self._call(
                (op, buffer),
                result,
                values,
                lambda b, a: buffers.write(b, op, result, a, type_, buffer),
                buffers.LITERAL_OPERANDS[op],
            )
        if op in threads.LITERAL_OPERANDS:
            self.traits.has_barriers |= threads.waits_for_group(op, values)
            return self._call(
                op,
                result,
                values,
                lambda b, a: threads.write(b, op, result, a, type_, self.metadata.group_size),
                threads.LITERAL_OPERANDS[op],
            )
        return self._call(op, result, values, lambda b, a: arithmetic.WRITERS[op](b, op, result, a))

    def _replace_division(self, match: re.Match[str]) -> str:
        name, type_, left, right = match.groups()
        values = [f"{type_} {left}", f"{type_} {right}"]
        return "= " + self._call(name, type_, values, lambda b, a: arithmetic.divide_as_driver(b, name, *a))

    def _replace_quotient(self, match: re.Match[str]) -> str:
        type_, *operands = match.groups()
        return "= " + self._call(
            "fdiv", type_, [f"{type_} {x}" for x in operands], lambda b, a: arithmetic.quotient(b, *a)
        )

    def _replace_conversion(self, match: re.Match[str]) -> str:
        name, type_, value, to = match.groups()
        return "= " + self._call(name, to, [f"{type_} {value}"], lambda b, a: arithmetic.to_integer(b, name, a[0], to))

    def _replace_to_half(self, match: re.Match[str]) -> str:
        name, value = match.groups()
        return "= " + self._call(name, "half", [value], lambda b, a: arithmetic.to_half(b, name, a[0]))

    def _call(
        self,
        operation: Hashable,
        result: str,
        values: list[str],
        write_body: Callable[[Builder, list[str]], str],
        literal: tuple[int, ...] = (),
    ) -> str:
        """A call of the function that `write_body` fills. The operands named by `literal` reach it as constants."""
        key = (operation, result, *(value if i in literal else type_of(value) for i, value in enumerate(values)))
        if key not in self.function_names:
            name = self.function_names[key] = f"op{len(self.function_names)}"
            parameters = [f"{type_of(value)} %a{i}" for i, value in enumerate(values)]
            b = Builder(self.ptx, self.additions)
            returned = write_body(b, [values[i] if i in literal else p for i, p in enumerate(parameters)])
            head = f"define internal {result} @{name}({', '.join(['%thread %t', *parameters])}) alwaysinline {{"
            self.additions[name] = "\n  ".join([head, *b.lines, f"ret {returned}"]) + "\n}"
        return f"call {result} @{self.function_names[key]}({', '.join(['%thread %t', *values])})"


def _strip(text: str) -> str:
    """Leaves types, globals and the shader's function, which becomes `shader` and is given its thread."""
    text = re.sub(r"^(!|target |source_|attributes |declare |@llvm.used).*$", "", text, flags=re.M)
    text = re.sub(r'@"([^"]*)"', lambda match: "@g_" + re.sub(r"\W", "_", match[1]), text)  # linkers reject these names
    text = re.sub(r", ![\w.]+ !\d+| #\d+| fast(?= )", "", text)
    return re.sub(r"^define void @\S+\(\)", "define internal void @shader(%thread %t) alwaysinline", text, flags=re.M)


def _shared_bytes(text: str) -> int:
    arrays = _GROUP_MEMORY.findall(text)
    return sum(math.prod(map(int, re.findall(r"\d+", sizes))) * BITS[type_] // 8 for sizes, type_ in arrays)


def _define_group_memory(text: str, ptx: bool) -> str:
    declaration = r"(?:unnamed_addr )?addrspace\(3\) global (\[.*\]|\w+)"
    if ptx:
        return re.sub(f"= external {declaration}", r"= internal addrspace(3) global \1 undef", text)
    # Visible outside the module, so that LLVM expects a barrier to change it.
    definition = r"= hidden addrspace(3) global \1 zeroinitializer"
    return re.sub(f"= (?:internal|external) {declaration}(?: undef)?", definition, text)
