"""Files that only save time. One that is missing, damaged or cannot be written is made again."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

import platformdirs

from keras_dml import environment
from keras_dml.version import __version__

VARIABLE = "KERAS_DML_CACHE"
_DIGEST = hashlib.sha256().digest_size


def folder() -> Path:
    chosen = environment.read(VARIABLE)
    return Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("keras-dml", appauthor=False)


def path(kind: str, key: object) -> Path:
    return folder() / kind / hashlib.sha256(repr((__version__, key)).encode()).hexdigest()[:32]


def read(kind: str, key: object) -> bytes | None:
    try:
        stored = path(kind, key).read_bytes()
    except OSError:
        return None
    return stored[_DIGEST:] if hashlib.sha256(stored[_DIGEST:]).digest() == stored[:_DIGEST] else None


def write(kind: str, key: object, data: bytes) -> None:
    """Store data under a key. Other processes see the old file or the new one, and never part of one."""
    file = path(kind, key)
    partial = file.with_suffix(f".{uuid.uuid4().hex[:8]}")
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(hashlib.sha256(data).digest() + data)
            os.replace(partial, file)
        finally:
            partial.unlink(missing_ok=True)
