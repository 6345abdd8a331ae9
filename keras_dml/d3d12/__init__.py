"""Direct3D 12, DXCore and DirectML's public API, through ctypes. Importing this file does not load torch."""

from typing import NamedTuple


class Refused(Exception):
    """Command lists cannot be used for this. The message is the reason."""


class Region(NamedTuple):
    """A range of bytes in a Direct3D buffer."""

    resource: int
    offset: int
    size: int

    def part(self, offset: int, size: int) -> "Region":
        return Region(self.resource, self.offset + offset, size)
