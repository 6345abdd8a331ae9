"""Assembles small shader model 5 programs."""

import hashlib
import struct

from tests.software.windows.dxbc.tokens import NAMES, Kind

OPCODES = {name: number for number, name in NAMES.items()}
IF_NONZERO, SATURATE = 1 << 18, 1 << 13
NULL = [Kind.NULL << 12]


def into(number, components="xyzw", kind=Kind.TEMPORARY):
    return [2 | sum(16 << "xyzw".index(c) for c in components) | kind << 12 | 1 << 20, number]


def r(number, swizzle="xyzw", modifier=0, kind=Kind.TEMPORARY):
    order = sum("xyzw".index(c) << 4 + 2 * k for k, c in enumerate((swizzle * 4)[:4]))
    token = 2 | 4 | order | kind << 12 | 1 << 20
    return [token | 1 << 31, 1 | modifier << 6, number] if modifier else [token, number]


def words(*numbers):
    return [struct.unpack("I", struct.pack("f" if isinstance(x, float) else "i", x))[0] for x in numbers]


def literal(*numbers):
    return [(2 if len(numbers) == 4 else 1) | Kind.IMMEDIATE_32 << 12, *words(*numbers)]


def op(name, *operands, flags=0):
    rest = [word for operand in operands for word in operand]
    return [OPCODES[name] | flags | 1 + len(rest) << 24, *rest]


def assemble(*program):
    """The body of a SHEX part."""
    tokens = [word for instruction in (*program, op("ret")) for word in instruction]
    return struct.pack(f"<{len(tokens) + 2}I", 0, len(tokens) + 2, *tokens)


def container(*program):
    """For the software adapter alone, which wants only that the checksum tell shaders apart."""
    code = assemble(*program)
    header = struct.pack("<4s16s4I", b"DXBC", hashlib.sha256(code).digest(), 1, 44 + len(code), 1, 36)
    return header + struct.pack("<4sI", b"SHEX", len(code)) + code
