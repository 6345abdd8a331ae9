"""The compiler process. native/d3d12/shaders.c starts it and talks to it through its standard input and output."""

import contextlib
import os
import sys
from pathlib import Path
from typing import BinaryIO

from .backend import Backend


def main(arguments: list[str], kind: type[Backend] = Backend) -> None:
    """Given the target and then the C compiler's command, compiles shaders until the input closes."""
    target, *cc = arguments
    backend = kind(target, cc)
    with contextlib.suppress(EOFError, OSError):
        while True:
            output = Path(os.fsdecode(_receive(sys.stdin.buffer)))
            compiled = _compile(backend, _receive(sys.stdin.buffer), output)
            os.write(sys.stdout.fileno(), bytes([compiled]))


def _compile(backend: Backend, container: bytes, output: Path) -> bool:
    try:
        backend.compile(container, output)
    except Exception as error:  # whatever it is, it fails this shader and not the next
        reason = f"{type(error).__name__}: {error}"
        print(f"softdml: cannot compile shader {output.name}: {reason}", file=sys.stderr, flush=True)
        return False
    return True


def _receive(stream: BinaryIO) -> bytes:
    """Read one message, which is its length in four bytes and then its bytes."""
    return _read(stream, int.from_bytes(_read(stream, 4), "little"))


def _read(stream: BinaryIO, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data
