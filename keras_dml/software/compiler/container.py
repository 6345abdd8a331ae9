"""Takes a shader's code out of its container."""

import struct


def read_part(container: bytes, name: bytes) -> bytes | None:
    """The body of the part with this name."""
    (count,) = struct.unpack_from("<I", container, 28)
    for start in struct.unpack_from(f"<{count}I", container, 32):
        found, size = struct.unpack_from("<4sI", container, start)
        if found == name:
            return container[start + 8 :][:size]
    return None


def read_bitcode(container: bytes) -> bytes:
    """The bitcode of the container's DXIL part, changed so that today's LLVM accepts it."""
    part = read_part(container, b"DXIL")
    if part is None:
        raise ValueError("the container has no DXIL part")
    offset, size = struct.unpack_from("<II", part, 16)
    return _align_bytes_naturally(part[8 + offset :][:size])


def _align_bytes_naturally(bitcode: bytes) -> bytes:
    """Rewrite the data layout's alignment of i8, since LLVM refuses 32 bits. Its text can start at any bit."""

    def bits(text: str) -> str:  # each character is two VBR6 chunks; the stream is written last bit first
        return "".join(f"{ord(c) >> 5:06b}1{ord(c) & 31:05b}" for c in reversed(text))

    stream = f"{int.from_bytes(bitcode, 'little'):b}".replace(bits("-i8:32-"), bits("-i8:08-"))
    return int(stream, 2).to_bytes(len(bitcode), "little")
