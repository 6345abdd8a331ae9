"""python -m lower <SHADER >SHADER: rewrites what vkd3d cannot read in the shaders of the Linux build of DirectML.

Most were converted from DXBC. They have operations that only that converter writes, group memory as bytes, phis that
take themselves, and loops with two back edges. They also ask for native 16-bit types where they use none.
The result is not signed. This runs once for each such shader, so it imports little.
"""

from __future__ import annotations

import struct
import sys

import bitstream
from bitstream import Block, Record

# LLVM's numbers: for blocks, then for the records of a module, of its types, of constants and of a function.
CONSTANTS, FUNCTION, METADATA, TYPES, USE_LISTS = 11, 12, 15, 17, 18
VARIABLE, DECLARATION = 7, 8
TYPE_COUNT, VOID, INTEGER, POINTER, ARRAY, STRUCTURE_NAME = 1, 2, 7, 8, 11, 19
SET_TYPE, NULL, UNDEFINED, NUMBER, AGGREGATE, CONSTANT_CAST, CONSTANT_ELEMENTS = 1, 2, 3, 4, 7, 11, (12, 20)
BINARY, CAST, RETURN, BRANCH, SWITCH, UNREACHABLE, PHI, ALLOCA, LOAD = 2, 3, 10, 11, 12, 15, 16, 19, 20
EXTRACT, COMPARE, SELECT, CALL, ATOMIC, ELEMENT, STORE, EXCHANGE = 26, 28, 29, 34, 38, 43, 44, 46
ADD, SUB, MUL, UDIV, UREM, SHL, LSHR, ASHR, AND, OR, XOR = 0, 1, 2, 3, 5, 7, 8, 9, 10, 11, 12
FLOAT_TO_UNSIGNED, FLOAT_TO_SIGNED, FLOAT_TRUNCATION, BITCAST, EQUAL, BELOW = 3, 4, 7, 11, 32, 36
ENDS, SOURCE_LINES = (RETURN, BRANCH, SWITCH, UNREACHABLE), (33, 35)
METADATA_VALUE, GROUP_SPACE, WORD_ALIGNED = 2, 3, 3
# Operands: n a number, v a value, t a value with its type if it comes later, a an absolute and s a signed number.
# What follows a bar repeats.
FORMS = {BINARY: "tv|n", CAST: "t|n", RETURN: "|t", BRANCH: "nnv|n", SWITCH: "nvn|an", UNREACHABLE: "|n", PHI: "n|sn"}
FORMS |= {ALLOCA: "nna|n", LOAD: "t|n", EXTRACT: "t|n", COMPARE: "tv|n", SELECT: "tvt|n", CALL: "nnnt|v"}
FORMS |= {ATOMIC: "tv|n", ELEMENT: "nn|t", STORE: "tt|n", EXCHANGE: "ttv|n"}
# DXIL's numbers.
SIGNED_PRODUCT, PRODUCT, DIVISION, CARRY, BORROW, INSERT_BITS = 41, 42, 43, 44, 45, 53
CASTS = dict.fromkeys(range(124, 130), BITCAST) | {132: FLOAT_TRUNCATION, 133: FLOAT_TO_SIGNED, 134: FLOAT_TO_UNSIGNED}
NATIVE_16_BIT, OTHER_FLAGS = 1 << 23, 0x0018A154


class Value:
    """A variable, a function, a constant or a result."""

    def __init__(self, number: int | None = None, literal: int | None = None) -> None:
        self.number, self.literal = number, literal
        self.type: int | None = None  # Known only if it is used before it is made.
        self.record: Record = []  # A constant's.
        self.same: Value | None = None  # What replaces it.
        self.parts: tuple = ()  # For a pair that is replaced: functions that compute each part.
        self.place: tuple = ()  # For an address in group memory: the array's type, the array, and the byte.

    def real(self) -> Value:
        return self.same.real() if self.same else self


def signed(number: int) -> int:
    return number << 1 if number >= 0 else -number << 1 | 1


class Lowering:
    """Decodes the one function, emits each instruction or what replaces it, and numbers the values anew."""

    def __init__(self, module: Block) -> None:
        (self.table,), (self.body,) = module.blocks(TYPES), module.blocks(FUNCTION)
        self.types = [each for each in self.table.records() if each[0] not in (TYPE_COUNT, STRUCTURE_NAME)]
        self.i32 = self.type(INTEGER, 32)
        self.values: list[Value] = []
        self.added: dict[int, Value] = {}  # New constants.
        self.code: list[tuple[Value, int, list]] = []
        self.copies: list[tuple[Value, Value]] = []  # Of phis, to be emitted after the last of them.
        for record in module.records():
            if record[0] in (VARIABLE, DECLARATION):
                self.values.append(Value(len(self.values)))
            if record[0] == VARIABLE:
                self.variable(record, self.values[-1])
        for block in module.blocks(CONSTANTS) + self.body.blocks(CONSTANTS):
            self.constants(block)
        self.first = len(self.values)

    def type(self, *fields: int) -> int:
        """Its number. It is added if need be."""
        if (record := list(fields)) not in self.types:
            self.types.append(record)
            self.table.append(record)
            self.table.records()[0][1] += 1
        return self.types.index(record)

    def variable(self, record: Record, value: Value) -> None:
        """Group memory becomes words. So does llvm.used, since taking it out would renumber everything."""
        code, *array = self.types[record[1]]
        element = self.types[array[1]] if record[2] & 2 and code == ARRAY else [VOID]
        if element == [INTEGER, 8] or element[0] == POINTER:
            words = self.type(ARRAY, (array[0] + 3) // 4, self.i32)
            record[1:] = words, 2 | GROUP_SPACE << 2, 0, 3, WORD_ALIGNED, 0  # With no initial value, and internal.
            value.place = words, value, None
            self.type(POINTER, words, GROUP_SPACE)
            self.type(POINTER, self.i32, GROUP_SPACE)

    def constants(self, block: Block) -> None:
        """Addresses in group memory, and llvm.used's array of them, become undefined."""
        type_ = self.types[self.i32]
        for record in block.records():
            if record[0] == SET_TYPE:
                type_ = self.types[record[1]]
                continue
            self.values.append(value := Value(len(self.values)))
            value.record = record
            if record[0] in (NULL, NUMBER):
                value.literal = record[1] >> 1 if record[0] == NUMBER else 0
            if record[0] == AGGREGATE and type_[0] == ARRAY and self.types[type_[2]][0] == POINTER:
                record[:] = [UNDEFINED]
        for value in self.values:
            if value.record and self.place(value):
                value.record[:] = [UNDEFINED]

    def place(self, value: Value) -> tuple:
        if not value.place and (record := value.record):
            if record[0] == CONSTANT_CAST:
                value.place = self.place(self.values[record[3]])
            elif record[0] in CONSTANT_ELEMENTS and (whole := self.place(self.values[record[3 - len(record) % 2]])):
                value.place = *whole[:2], self.values[record[-1]]
        return value.place

    def emit(self, code: int, *operands: Value | int, value: Value | None = None) -> Value:
        self.code.append((value or Value(), code, list(operands)))
        return self.code[-1][0]

    def word(self, x: Value | int) -> Value:
        return x if isinstance(x, Value) else self.added.setdefault(x, Value(literal=x))

    def op(self, code: int, a: Value | int, b: Value | int) -> Value:
        return self.emit(BINARY, self.word(a), self.word(b), code)

    def if_zero(self, x: Value | int, yes: Value | int, no: Value) -> Value:
        self.type(INTEGER, 1)
        test = self.emit(COMPARE, self.word(x), self.word(0), EQUAL)
        return self.emit(SELECT, self.word(yes), no, test)

    def high(self, a: Value, b: Value, has_sign: bool) -> Value:
        """The upper word of a product."""
        op = self.op
        (a0, a1), (b0, b1) = ((op(AND, x, 0xFFFF), op(LSHR, x, 16)) for x in (a, b))
        one = op(ADD, op(MUL, a1, b0), op(LSHR, op(MUL, a0, b0), 16))
        two = op(ADD, op(MUL, a0, b1), op(AND, one, 0xFFFF))
        high = op(ADD, op(ADD, op(MUL, a1, b1), op(LSHR, one, 16)), op(LSHR, two, 16))
        return op(SUB, high, op(ADD, op(AND, op(ASHR, a, 31), b), op(AND, op(ASHR, b, 31), a))) if has_sign else high

    def intrinsic(self, result: Value, type_: int, code: int, arguments: list) -> bool:
        """Whether it has been replaced. The parts of a pair are computed where they are extracted."""
        op, if_zero, (a, b, c, d) = self.op, self.if_zero, [*arguments, None, None, None, None][:4]
        if code in (SIGNED_PRODUCT, PRODUCT):
            result.parts = lambda: self.high(a, b, code == SIGNED_PRODUCT), lambda: op(MUL, a, b)
        elif code == DIVISION:
            result.parts = tuple(lambda x=x: if_zero(b, -1, op(x, a, if_zero(b, 1, b))) for x in (UDIV, UREM))
        elif code == CARRY:
            result.parts = lambda: op(ADD, a, b), lambda: self.emit(COMPARE, op(ADD, a, b), a, BELOW)
        elif code == BORROW:
            result.parts = lambda: op(SUB, a, b), lambda: self.emit(COMPARE, a, b, BELOW)
        elif code == INSERT_BITS:
            offset = op(AND, b, 31)
            mask = op(SHL, op(SUB, op(SHL, 1, op(AND, a, 31)), 1), offset)
            result.same = op(OR, op(AND, op(SHL, c, offset), mask), op(AND, d, op(XOR, mask, -1)))
        elif code in CASTS:
            result.same = self.emit(CAST, a, type_, CASTS[code])
        return bool(result.parts or result.same)

    def instruction(self, result: Value, code: int, operands: list) -> None:
        subject = operands[2] if code == ELEMENT else operands[0] if operands else None
        place = subject.place if isinstance(subject, Value) else ()
        if code == PHI and result in operands:  # It takes a copy instead.
            self.copies.append((copy := Value(), result))
            operands = [copy if x is result else x for x in operands]
        while code != PHI and self.copies:
            copy, phi = self.copies.pop()
            copy.same = self.if_zero(0, phi, phi)
        if code == CALL and self.intrinsic(result, self.types[operands[2]][2], operands[4].literal, operands[5:]):
            return
        if code == EXTRACT and operands[0].parts:
            result.same = operands[0].parts[operands[1]]()
        elif not place:
            self.emit(code, *operands, value=result)
        elif code in (ELEMENT, CAST):
            result.place = (*place[:2], operands[-1]) if code == ELEMENT else place
        else:
            self.access(result, code, operands, *place)

    def access(self, result: Value, code: int, operands: list, words: int, array: Value, byte: Value | None) -> None:
        """To group memory."""
        address = self.emit(ELEMENT, 1, words, array, self.word(0), self.op(LSHR, byte or 0, 2))
        if code == LOAD and operands[1] != self.i32:
            result.same = self.emit(CAST, self.emit(LOAD, address, self.i32, WORD_ALIGNED, 0), operands[1], BITCAST)
        elif code == STORE:  # vkd3d takes a cast from a type to itself.
            self.emit(STORE, address, self.emit(CAST, operands[1], self.i32, BITCAST), WORD_ALIGNED, 0, value=result)
        else:
            self.emit(code, address, *operands[1:], value=result)

    def value(self, index: int) -> Value:
        self.values += [Value() for _ in range(index + 1 - len(self.values))]
        return self.values[index]

    def decode(self, code: int, fields: list[int], following: int) -> list:
        """The operands. `following` is the number of the next value."""
        (head, tail), operands, numbers = FORMS[code].split("|"), [], iter(fields)
        for kind, number in zip(head + tail * len(fields), numbers, strict=False):
            if kind == "n":
                operands.append(number)
                continue
            back = -(number >> 1) if kind == "s" and number & 1 else number >> (kind == "s")
            index = number if kind == "a" else (following - back) % 2**32
            operands.append(self.value(index))
            if kind == "t" and index >= following:
                operands[-1].type = next(numbers)
        return operands

    def encode(self, code: int, operands: list, following: int) -> Record:
        (head, tail), record = FORMS[code].split("|"), [code]
        for kind, x in zip(head + tail * len(operands), operands, strict=False):
            if kind in "na":
                record.append(x if kind == "n" else x.number)
                continue
            back = following - x.real().number
            record.append(signed(back) if kind == "s" else back % 2**32)
            if kind == "t" and back <= 0:
                record.append(x.type)
        return record

    def has_result(self, code: int, operands: list) -> bool:
        return self.types[self.types[operands[2]][2]] != [VOID] if code == CALL else code not in (*ENDS, STORE)

    def join_back_edges(self) -> int:
        """Several jumps back to the head of a loop get a block to meet in. Gives how many blocks were made."""
        ends = [at for at, (_, code, _) in enumerate(self.code) if code in ENDS]
        jumps: dict[int, list] = {}
        for block, (_, code, operands) in enumerate(self.code[at] for at in ends):
            for slot in range(len(operands))[slice(0, 2) if code == BRANCH else slice(2, None, 2)]:
                if operands[slot] <= block:
                    jumps.setdefault(operands[slot], []).append((block, operands, slot))
        count = len(ends)
        for head, found in jumps.items():
            if len(sources := {block for block, _, _ in found}) < 2:
                continue
            for _, operands, slot in found:
                operands[slot] = count
            for _, code, phi in self.code[ends[head - 1] + 1 : ends[head]]:
                if code == PHI:
                    pairs = list(zip(phi[1::2], phi[2::2], strict=True))
                    joined = self.emit(PHI, phi[0], *(x for pair in pairs if pair[1] in sources for x in pair))
                    phi[1:] = *(x for pair in pairs if pair[1] not in sources for x in pair), joined, count
            self.emit(BRANCH, head)
            count += 1
        return count - len(ends)

    def run(self) -> None:
        following, (block_count, *records) = self.first, self.body.records()
        for code, *fields in records:
            if code not in SOURCE_LINES:
                operands = self.decode(code, fields, following)
                gives = self.has_result(code, operands)
                self.instruction(self.value(following) if gives else Value(), code, operands)
                following += gives
        block_count[1] += self.join_back_edges()
        constants = Block(CONSTANTS, [x for block in self.body.blocks(CONSTANTS) for x in block])
        constants += [[SET_TYPE, self.i32], *([NUMBER, signed(x)] for x in self.added)]
        numbered = [*self.added.values(), *(x for x, code, operands in self.code if self.has_result(code, operands))]
        for number, value in enumerate(numbered, self.first):
            value.number = number
        self.body[:], following = [block_count, constants], self.first + len(self.added)
        for _, code, operands in self.code:
            self.body.append(self.encode(code, operands, following))
            following += self.has_result(code, operands)


def lower(bitcode: bytes) -> bytes:
    module = bitstream.read(bitcode)
    module[:] = [x for x in module if not (isinstance(x, Block) and x.kind in (bitstream.BLOCK_INFO, USE_LISTS))]
    lowering = Lowering(module)
    lowering.run()
    for record in (x for block in module.blocks(METADATA) for x in block.records() if x[0] == METADATA_VALUE):
        value = lowering.values[record[2]]  # The shader's flags are among these.
        if lowering.types[record[1]] == [INTEGER, 64] and (value.literal or 0) & ~OTHER_FLAGS == NATIVE_16_BIT:
            value.record[1] &= ~signed(NATIVE_16_BIT)
    return bitstream.write(module)


def main(container: bytes) -> bytes:
    (count,), parts = struct.unpack_from("<I", container, 28), []
    for start in struct.unpack_from(f"<{count}I", container, 32):
        name, size = struct.unpack_from("<4sI", container, start)
        part = container[start + 8 :][:size]
        if name == b"DXIL":
            version, _, magic, dxil_version, offset, size = struct.unpack_from("<II4sIII", part)
            code = lower(part[8 + offset :][:size])
            part = struct.pack("<II4sIII", version, 6 + len(code) // 4, magic, dxil_version, 16, len(code)) + code
        parts.append(struct.pack("<4sI", name, len(part)) + part)
    starts = [32 + 4 * count + sum(map(len, parts[:index])) for index in range(count + 1)]
    return container[:24] + struct.pack(f"<II{count}I", starts[-1], count, *starts[:-1]) + b"".join(parts)


if __name__ == "__main__":
    sys.stdout.buffer.write(main(sys.stdin.buffer.read()))
