"""Remembers what a driver was asked to do when a process died or the GPU was reset, so that it is not asked again.

A mark lies on disk during a first attempt, under a lock that the system drops with the process. A process that was
killed leaves one too, so a death counts for a day. A second one at the same work, or a reset, counts until the driver
or keras-dml changes.
"""

import contextlib
import hashlib
import json
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import torch

from keras_dml import caches
from keras_dml.compiler.executors.validation.verdicts import device_key
from keras_dml.runtime import errors, recovery

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_DAY = 24 * 3600


def _folder(device: torch.device) -> Path:
    return caches.path("crashes", device_key(device))


@contextlib.contextmanager
def attempt(device: torch.device, suspect: str, work: str, during: str) -> Iterator[None]:
    """A block that is `suspect`'s fault if the process or the adapter does not survive it, or the work that it queues.

    `work` tells one attempt from another, and `during` names it in an error.
    """
    mark = _folder(device) / f"{uuid.uuid4().hex[:12]}.json"
    facts = {"suspect": suspect, "work": hashlib.sha256(work.encode()).hexdigest()}
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(_holding(mark))
            stack.callback(_remove, mark)
            mark.write_text(json.dumps(facts), "utf-8")
        try:
            try:
                yield
            except Exception:  # A reset may show as any failure.
                recovery.require_present(device, during)
                raise
            recovery.require_present(device, during)
        except errors.DeviceRemovedError:
            with contextlib.suppress(OSError):
                mark.with_stem(f"{mark.stem}-reset").write_text(json.dumps({**facts, "is_reset": True}), "utf-8")
            raise


def reason_to_avoid(device: torch.device, suspect: str) -> str | None:
    """Why a suspect must not be tried, in words that follow "because", or None."""
    found = [facts for facts in _left(device) if facts["suspect"] == suspect]
    if any(x.get("is_reset") for x in found):
        reason = "the GPU was reset while an earlier run tried them"
    elif len({x["work"] for x in found}) < len(found):
        reason = "two earlier runs ended while they tried them"
    elif any(time.time() < x["noticed"] + _DAY for x in found):
        reason = "an earlier run ended while it tried them, so they are left alone for a day"
    else:
        return None
    return f"{reason} (to try anew, update the driver or delete {_folder(device)})"


def _left(device: torch.device) -> Iterator[dict]:
    """The marks that no process holds. Each gets the time at which it was first seen."""
    for mark in _folder(device).glob("*.json"):
        try:
            with _holding(mark):
                facts = json.loads(mark.read_text("utf-8"))
                if "noticed" not in facts:
                    mark.write_text(json.dumps(facts := {**facts, "noticed": time.time()}), "utf-8")
        except (OSError, ValueError):  # It is held, gone or damaged.
            continue
        yield facts


@contextlib.contextmanager
def _holding(mark: Path) -> Iterator[None]:
    """A block that holds a mark's lock, or raises `OSError` if another does.

    It may run inside a recorded step, where the code of a library such as filelock would count as the user's.
    """
    mark.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as afterwards, open(path := mark.with_suffix(".lock"), "ab") as file:
        if sys.platform == "win32":
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        afterwards.callback(_remove, path)
        yield


def _remove(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()
