"""Reads and writes LLVM's bitstream, as nested blocks of records."""

import struct

MAGIC = b"BC\xc0\xde"
END, ENTER, DEFINE, UNABBREVIATED = range(4)
LITERAL, FIXED, VARYING, ARRAY, CHARACTER = range(5)  # The kinds of field in an abbreviation.
CHARACTERS = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._"
BLOCK_INFO = 0  # The block that has the abbreviations of the others.
_WIDTH = 4  # Of the codes that are written.

Record = list[int]  # It starts with its code.


class Block(list):
    """A list of records and blocks."""

    def __init__(self, kind: int, items: list | tuple = ()) -> None:
        super().__init__(items)
        self.kind = kind

    def blocks(self, kind: int) -> list["Block"]:
        return [each for each in self if isinstance(each, Block) and each.kind == kind]

    def records(self) -> list[Record]:
        return [each for each in self if not isinstance(each, Block)]


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 8 * len(MAGIC) + 2  # Past the first ENTER.
        self.inherited: dict[int, list] = {}

    def fixed(self, width: int) -> int:
        start, self.at = self.at, self.at + width
        return int.from_bytes(self.data[start >> 3 : (start >> 3) + 9], "little") >> (start & 7) & (1 << width) - 1

    def varying(self, width: int) -> int:
        value, shift, more = 0, 0, 1 << width - 1
        while True:
            chunk = self.fixed(width)
            value, shift = value | (chunk & more - 1) << shift, shift + width - 1
            if not chunk & more:
                return value

    def field(self, kind: int, size: int) -> int:
        if kind == CHARACTER:
            return CHARACTERS[self.fixed(6)]
        return size if kind == LITERAL else self.fixed(size) if kind == FIXED else self.varying(size)

    def abbreviation(self) -> list[tuple[int, int]]:
        form = []
        for _ in range(self.varying(5)):
            kind = LITERAL if self.fixed(1) else self.fixed(3)
            form.append((kind, self.varying(8 if kind == LITERAL else 5) if kind < ARRAY else 0))
        return form

    def record(self, form: list[tuple[int, int]]) -> Record:
        if len(form) > 1 and form[-2][0] == ARRAY:
            return [self.field(*x) for x in form[:-2]] + [self.field(*form[-1]) for _ in range(self.varying(6))]
        return [self.field(*x) for x in form]

    def block(self) -> Block:
        block, width = Block(self.varying(8)), self.varying(4)
        self.at += -self.at % 32 + 32
        forms = list(self.inherited.get(block.kind, ()))
        while (code := self.fixed(width)) != END:
            if code == ENTER:
                block.append(self.block())
            elif code == DEFINE:
                owner = self.inherited.setdefault(block[-1][1], []) if block.kind == BLOCK_INFO else forms
                owner.append(self.abbreviation())
            elif code == UNABBREVIATED:
                block.append([self.varying(6), *(self.varying(6) for _ in range(self.varying(6)))])
            else:
                block.append(self.record(forms[code - 4]))
        self.at += -self.at % 32
        return block


def read(data: bytes) -> Block:
    """The outermost block."""
    return _Reader(data).block()


def write(block: Block) -> bytes:
    """With no abbreviations."""
    return MAGIC + struct.pack("<I", ENTER | block.kind << 2 | _WIDTH << 10) + _inside(block)


def _inside(block: Block) -> bytes:
    """A block's length and its words."""
    data, bits, size = bytearray(), 0, 0

    def put(value: int, width: int) -> None:
        nonlocal bits, size
        bits, size = bits | value << size, size + width

    def flush(words: int) -> None:
        nonlocal bits, size
        data.extend((bits & (1 << 32 * words) - 1).to_bytes(4 * words, "little"))
        bits, size = bits >> 32 * words, max(size - 32 * words, 0)

    for item in block:
        if isinstance(item, Block):
            put(ENTER | item.kind << _WIDTH | _WIDTH << _WIDTH + 8, _WIDTH + 12)
            flush(-(-size // 32))
            data.extend(_inside(item))
            continue
        put(UNABBREVIATED, _WIDTH)
        for number in (item[0], len(item) - 1, *item[1:]):
            while number > 31:
                put(number & 31 | 32, 6)
                number >>= 5
            put(number, 6)
        flush(size // 32)
    put(END, _WIDTH)
    flush(-(-size // 32))
    return struct.pack("<I", len(data) // 4) + data
