"""Writes a module of one function as LLVM 3.7 bitcode, which is what DXIL is. No record is abbreviated."""

import contextlib
import dataclasses
import hashlib
import struct
from collections.abc import Iterator

Type = tuple  # Its record's code, and then what the record holds.
VOID = (2,)
FLOAT = (3,)
HALF = (10,)
_METADATA = (16,)
I1, I8, I32, I64 = ((7, bits) for bits in (1, 8, 32, 64))
_POINTER = 8
_ARRAY = 11
_STRUCT = 20
_FUNCTION = 21
# The codes of instructions.
BINARY = 2
CAST = 3
RETURN = 10
BRANCH = 11
PHI = 16
LOAD = 20
EXTRACT = 26
COMPARE = 28
SELECT = 29
_CALL = 34
ELEMENT = 43
STORE = 44
_ATTRIBUTES = {"readnone": (33, 20), "readonly": (33, 21), "writes": (33,), "barrier": (33, 12)}


def pointer(to: Type, space: int = 0) -> Type:
    return _POINTER, to, space


def array(count: int, of: Type) -> Type:
    return _ARRAY, count, of


def structure(name: str, *members: Type) -> Type:
    return _STRUCT, name, *members


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An LLVM value: a constant, a global, or an instruction's result."""

    type: Type
    name: str = ""
    number: int = -1


@dataclasses.dataclass(eq=False)
class Block:
    """A basic block."""

    number: int = -1


Field = int | Value | Block | Type  # An operand of an instruction.


class _Stream:
    """A stream of bits, in records and nested blocks."""

    def __init__(self) -> None:
        self.data = bytearray(b"BC\xc0\xde")
        self._bits = 0
        self._size = 0
        self._width = 2

    def _put(self, code: int, *numbers: int) -> None:
        """A code, and numbers in pieces of five bits, each with a sixth that says whether more follow."""
        bits = self._bits | code << self._size
        size = self._size + self._width
        for number in numbers:
            while number > 31:
                bits = bits | (number & 31 | 32) << size
                size = size + 6
                number = number >> 5
            bits = bits | number << size
            size = size + 6
        self._flush(bits, size)

    def _flush(self, bits: int, size: int) -> None:
        whole = size // 32 * 32
        self.data += (bits & (1 << whole) - 1).to_bytes(whole // 8, "little")
        self._bits = bits >> whole
        self._size = size - whole

    def record(self, code: int, *operands: int) -> None:
        self._put(3, code, len(operands), *operands)

    @contextlib.contextmanager
    def block(self, kind: int) -> Iterator[None]:
        self._put(1)
        size = self._size + 12
        self._flush(self._bits | (kind | 4 << 8) << self._size, size + -size % 32 + 32)
        start = len(self.data)
        outer = self._width
        self._width = 4
        yield
        self._put(0)
        self._flush(self._bits, self._size + -self._size % 32)
        struct.pack_into("<I", self.data, start - 4, (len(self.data) - start) // 4)
        self._width = outer


def _signed(number: int) -> int:
    return number << 1 if number >= 0 else -number << 1 | 1


class Module:
    """An LLVM module. An instruction is its result, its record's code, and numbers, values, blocks and types."""

    def __init__(self) -> None:
        self._types: dict[Type, int] = {}
        self._constants: dict[tuple[Type, int | None], Value] = {}
        self._functions: dict[str, tuple[Value, int]] = {}
        self._variables: list[Value] = []
        self.code: list[tuple[Value, int, list[Field]]] = []
        self.blocks: list[Block] = []
        self.main = self._declare("main", (_FUNCTION, VOID), 0)
        self.start(Block())

    def _declare(self, name: str, type_: Type, attributes: int) -> Value:
        return self._functions.setdefault(name, (Value(pointer(type_), name), attributes))[0]

    def variable(self, type_: Type, space: int) -> Value:
        self._variables.append(Value(pointer(type_, space), f"shared{len(self._variables)}"))
        return self._variables[-1]

    def constant(self, type_: Type, bits: int | None = None) -> Value:
        """A constant. With no bits it is undefined."""
        return self._constants.get((type_, bits)) or self._constants.setdefault((type_, bits), Value(type_))

    def start(self, block: Block) -> None:
        block.number = len(self.blocks)
        self.blocks.append(block)

    def add(self, type_: Type, code: int, *operands: Field) -> Value:
        self.code.append((result := Value(type_), code, list(operands)))
        return result

    def call(self, name: str, effects: str, result: Type, *arguments: Value) -> Value:
        if name not in self._functions:
            type_ = (_FUNCTION, result, *(each.type for each in arguments))
            self._declare(name, type_, list(_ATTRIBUTES).index(effects) + 1)
        function, attributes = self._functions[name]
        has_type = 1 << 15
        return self.add(result, _CALL, attributes, has_type, function.type[1], function, *arguments)

    def _numbered(self) -> tuple[list[Value], list[Value]]:
        """Number the values. Gives the globals, and the constants."""
        named = [*self._variables, *(value for value, _ in self._functions.values())]
        constants = list(self._constants.values())
        for number, value in enumerate([*named, *constants, *(x for x, _, _ in self.code if x.type != VOID)]):
            value.number = number
        return named, constants

    def digest(self, *more: object) -> bytes:
        """A hash of its code so far, and of more that will go into it."""
        named = [(x.name, x.type) for x in self._numbered()[0]]
        code = [
            (code, [getattr(x, "number", x) for x in (operands[3:] if code == _CALL else operands)])
            for _, code, operands in self.code
        ]
        return hashlib.sha256(repr((named, list(self._constants), code, more)).encode()).digest()

    def write(self, triple: str, layout: str, metadata: dict[str, tuple]) -> bytes:
        named, constants = self._numbered()
        fixed = [*named, *constants]
        for value in [*fixed, *(value for value, _, _ in self.code if value.type != VOID)]:
            self._note(value.type)
        self._note(_METADATA)  # vkd3d looks for it.
        s = _Stream()
        with s.block(8):
            s.record(1, 1)  # Operands are relative.
            self._write_attributes(s)
            self._write_types(s)
            s.record(2, *triple.encode())
            s.record(3, *layout.encode())
            for value in self._variables:
                s.record(7, self._types[value.type[1]], 2 | value.type[2] << 2, 0, 0, 5, 0)  # Aligned to 16 bytes.
            for value, attributes in self._functions.values():
                s.record(8, self._types[value.type[1]], 0, value is not self.main, 0, attributes, *[0] * 10)
            self._write_constants(s)
            self._write_metadata(s, metadata)
            with s.block(14):
                for value in named:
                    s.record(1, value.number, *value.name.encode())
            self._write_code(s, len(fixed))
        return bytes(s.data)

    def _note(self, type_: Type) -> None:
        if type_ not in self._types:
            for part in type_:
                if isinstance(part, tuple):
                    self._note(part)
            self._types[type_] = len(self._types)

    def _write_attributes(self, s: _Stream) -> None:
        with s.block(10):
            for group, keys in enumerate(_ATTRIBUTES.values(), 1):
                s.record(3, group, 0xFFFFFFFF, *(word for key in keys for word in (0, key)))
        with s.block(9):
            for group in range(len(_ATTRIBUTES)):
                s.record(2, group + 1)

    def _write_types(self, s: _Stream) -> None:
        with s.block(17):
            s.record(1, len(self._types))
            for code, *parts in self._types:
                if code == _STRUCT:
                    s.record(19, *parts.pop(0).encode())
                flags = [0] * (code in (_STRUCT, _FUNCTION))  # Not packed; not variadic.
                s.record(code, *flags, *(self._types.get(part, part) for part in parts))

    def _write_constants(self, s: _Stream) -> None:
        with s.block(11):
            for type_, bits in self._constants:
                s.record(1, self._types[type_])
                if bits is None:
                    s.record(3)
                elif type_ in (FLOAT, HALF):
                    s.record(6, bits)
                else:
                    half = 1 << type_[1] - 1
                    s.record(4, _signed((bits + half) % (2 * half) - half))

    def _write_metadata(self, s: _Stream, metadata: dict[str, tuple]) -> None:
        """A node is a tuple of nodes, strings, values and None."""
        numbers: dict[object, int] = {}

        def visit(item: tuple | str | Value) -> int:
            if item not in numbers:
                if isinstance(item, tuple):
                    s.record(3, *[0 if part is None else visit(part) + 1 for part in item])
                elif isinstance(item, str):
                    s.record(1, *item.encode())
                else:
                    s.record(2, self._types[item.type], item.number)
                numbers[item] = len(numbers)
            return numbers[item]

        with s.block(15):
            for name, number in [(name, visit(node)) for name, node in metadata.items()]:
                s.record(4, *name.encode())
                s.record(10, number)

    def _write_code(self, s: _Stream, following: int) -> None:
        def encode(operand: Field, code: int) -> int:
            if isinstance(operand, Value):
                return _signed(following - operand.number) if code == PHI else following - operand.number
            if isinstance(operand, Block):
                return operand.number
            return self._types[operand] if isinstance(operand, tuple) else operand

        with s.block(12):
            s.record(1, len(self.blocks))
            for value, code, operands in self.code:
                s.record(code, *[encode(operand, code) for operand in operands])
                following += value.type != VOID
