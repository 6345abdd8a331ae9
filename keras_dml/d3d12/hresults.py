"""Reads the message of a native error, which is mostly a bare HRESULT.

On Linux that is a number. On Windows it is the system's text for the number, in the user's language and code page.
"""

import ctypes
import enum
import re
import sys


class Kind(enum.Enum):
    MEMORY = enum.auto()
    REMOVED = enum.auto()
    OTHER = enum.auto()


_MEANINGS = {
    0x8007000E: (Kind.MEMORY, "out of memory"),
    0x887A0005: (Kind.REMOVED, "the device was removed"),
    0x887A0006: (Kind.REMOVED, "the device stopped responding"),
    0x887A0007: (Kind.REMOVED, "the device was reset"),
    0x887A0020: (Kind.REMOVED, "the driver failed"),
    0x80070057: (Kind.OTHER, "an argument is invalid"),
    0x80004001: (Kind.OTHER, "it is not implemented"),
    0x80004005: (Kind.OTHER, "it failed, and gave no reason"),
    0x8000FFFF: (Kind.OTHER, "it failed unexpectedly"),
    0x887A0001: (Kind.OTHER, "the call is invalid"),
    0x887A0004: (Kind.OTHER, "the adapter does not support it"),
}
_CODE = re.compile(r"(?<![\w-])(?:(?P<signed>-2\d{9})|(?:0x)?(?P<hex>8(?:00[07]|87a)[0-9a-f]{4}))\b", re.I)
_OUT_OF_MEMORY = re.compile(r"not enough .*memory|could not allocate|out of memory", re.I)
_REMOVED = re.compile(r"device (instance )?(has been )?(removed|suspended)", re.I)
ERRORS = (RuntimeError, UnicodeDecodeError)  # What a native call raises. The second is a message in the code page.
CODE_PAGE = "mbcs" if sys.platform == "win32" else "utf-8"


def system_text(code: int) -> str:
    """What Windows calls an HRESULT, in the user's language."""
    if sys.platform == "win32":
        return ctypes.FormatError(ctypes.c_int32(code).value).strip()
    return ""


def read(error: Exception) -> tuple[Kind, str]:
    """What kind of failure a native error is, and its cause in words."""
    text = bytes(error.object).decode(CODE_PAGE, "replace") if isinstance(error, UnicodeDecodeError) else str(error)
    code = _code(text)
    if code is not None:
        kind, words = _MEANINGS.get(code, (Kind.OTHER, "Direct3D reported a failure"))
        return kind, f"{words}, 0x{code:08X}"
    kind = Kind.MEMORY if _OUT_OF_MEMORY.search(text) else Kind.REMOVED if _REMOVED.search(text) else Kind.OTHER
    return kind, text.strip().partition("\n")[0].strip() or "it gave no reason"


def _code(text: str) -> int | None:
    if found := _CODE.search(text):
        return int(found["hex"], 16) if found["hex"] else int(found["signed"]) & 0xFFFFFFFF
    plain = " ".join(text.split())
    return next((code for code in _MEANINGS if (known := " ".join(system_text(code).split())) and known in plain), None)
