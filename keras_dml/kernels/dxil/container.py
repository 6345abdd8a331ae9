"""Wraps a shader's parts in a container, with the digest that Direct3D checks."""

import math
import struct

_SINES = [int(abs(math.sin(i + 1)) * 2**32) for i in range(64)]
_TURNS = [(7, 12, 17, 22), (5, 9, 14, 20), (4, 11, 16, 23), (6, 10, 15, 21)]
_MASK = 0xFFFFFFFF


def pack(parts: dict[bytes, bytes]) -> bytes:
    offsets = []
    body = b""
    for name, data in parts.items():
        offsets.append(32 + 4 * len(parts) + len(body))
        body += struct.pack("<4sI", name, len(data)) + data
    rest = struct.pack(f"<3I{len(parts)}I", 1, 32 + 4 * len(parts) + len(body), len(parts), *offsets) + body
    return b"DXBC" + _digest(rest) + rest


def _digest(data: bytes) -> bytes:
    """MD5, except for where the last block holds the length."""
    whole = len(data) // 64 * 64
    length = struct.pack("<I", 8 * len(data))
    tail = data[whole:] + b"\x80"
    last = tail.ljust(64, b"\0") + length.ljust(60, b"\0") if len(tail) > 56 else (length + tail).ljust(60, b"\0")
    state: tuple[int, ...] = (0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476)
    for words in struct.iter_unpack("<16I", data[:whole] + last + struct.pack("<I", 2 * len(data) | 1)):
        a, b, c, d = state
        for i in range(64):
            if i < 16:
                mixed = b & c | ~b & d
                k = i
            elif i < 32:
                mixed = d & b | ~d & c
                k = 5 * i + 1
            elif i < 48:
                mixed = b ^ c ^ d
                k = 3 * i + 5
            else:
                mixed = c ^ (b | ~d)
                k = 7 * i
            total = a + mixed + _SINES[i] + words[k % 16] & _MASK
            turn = _TURNS[i // 16][i % 4]
            a, b, c, d = d, b + (total << turn | total >> 32 - turn) & _MASK, b, c
        state = tuple(old + new & _MASK for old, new in zip(state, (a, b, c, d), strict=True))
    return struct.pack("<4I", *state)
