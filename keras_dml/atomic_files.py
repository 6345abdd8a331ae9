"""Writes files beside their destination and then renames them. An old file is never written to, so it stays whole."""

import contextlib
import errno
import math
import os
import shutil
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_PAUSES = (0.05, 0.15, 0.3, 0.5, *[1.0] * 14)  # Seconds between tries at a file that another program holds.
# Windows refuses a path of 260 characters. Beyond this length, a stage and the names that writers add may reach that.
_LONG = 180 if os.name == "nt" else math.inf
_UNLIMITED = "\\\\?\\"
_ADDED = len(f"{_UNLIMITED}/.saving-12345678/new")
_stages: set[Path] = set()


@contextlib.contextmanager
def staged_file(path: str | os.PathLike) -> Iterator[str]:
    """Where to write in the place of `path`, which may be a file or a folder."""
    destination = Path(os.path.abspath(path))
    is_special = destination.exists() and not (destination.is_file() or destination.is_dir())  # A pipe, or NUL.
    is_staged = not _stages.isdisjoint(destination.parents)
    if is_special or is_staged or not destination.name or not destination.parent.is_dir():  # The writer reports that.
        yield os.fspath(path)
    else:
        with staged_folder(destination.parent, destination.name) as stage:
            yield str(stage / destination.name)


@contextlib.contextmanager
def staged_folder(folder: Path, name: str = "") -> Iterator[Path]:
    """An empty folder. If the block succeeds, all in it, such as `name`, moves into `folder`, or else nothing does."""
    folder = _resolved(folder, name)
    root = _new_root(folder)
    scratch = {root}
    try:
        _stages.add(root)
        (root / "new").mkdir()
        yield root / "new"
        _publish(root, folder, scratch)
    except BaseException as error:
        if os.name == "nt":  # The writer's frames hold its files open, and Windows cannot delete those.
            traceback.clear_frames(error.__traceback__)
        raise
    finally:
        _stages.remove(root)
        for each in scratch:
            shutil.rmtree(each, ignore_errors=True)


def _resolved(path: Path, name: str = "") -> Path:
    """A path without links. If it is long, with `name` after it, it has the form that Windows allows at any length."""
    text = os.path.realpath(path)
    if len(text) + len(name) <= _LONG or text.startswith(_UNLIMITED):
        return Path(text)
    return Path(_UNLIMITED + (f"UNC{text[1:]}" if text.startswith("\\\\") else text))


def _new_root(folder: Path) -> Path:
    """Make a staging folder. A deep folder's is in the temporary one, since not every writer takes long paths."""
    root = folder / f".saving-{uuid.uuid4().hex[:8]}"
    if not str(folder).startswith(_UNLIMITED) or len(str(folder)) < len(tempfile.gettempdir()) + _ADDED:
        with contextlib.suppress(PermissionError):  # Its files may be links to elsewhere. If not, the work is kept.
            root.mkdir()  # Not mkdtemp: on Windows, files made there stay unreadable to other users.
            return root
    return Path(tempfile.mkdtemp(prefix=".saving-"))


def _publish(root: Path, folder: Path, scratch: set[Path]) -> None:
    """Move the staged files into the folder, and add to `scratch` the folders to delete afterwards."""
    new = root / "new"
    targets = {x: _resolved(folder / x.relative_to(new)) for x in sorted(new.rglob("*"))}
    files = [written for written in targets if not written.is_dir()]
    for written in files:
        if targets[written].exists() and not os.access(targets[written], os.W_OK):  # A rename would not mind.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(targets[written]))
        _prepare(written, targets[written])
    renames = []
    spares = []
    try:
        for number, (written, target) in enumerate(targets.items()):
            if written.is_dir():
                target.mkdir(exist_ok=True)
                continue
            source = written
            beside = root
            if target != root.parent / written.relative_to(new):  # It may be on a volume that no rename reaches.
                scratch.add(beside := target.parent / root.name)
                beside.mkdir(exist_ok=True)
                _prepare(source := shutil.copyfile(written, beside / str(number)), target)
            if target.is_file() and written != files[-1]:
                spares.append(beside / f"old-{number}-{target.name[-40:]}")
                renames.append((target, spares[-1]))
            renames.append((source, target))
        _rename_all(renames)
    except OSError as error:
        stranded = [spare for spare in spares if spare.exists()]
        scratch -= {root, *(spare.parent for spare in stranded)}
        raise OSError(
            error.errno,
            f"The save could not be moved into {folder} ({error}). Close any program that holds the file, such as a "
            "virus scanner, a sync client or a viewer, or save in a folder that can be written to. Nothing is lost: "
            f"the new save is kept as {' and '.join(map(str, new.iterdir())) or new}, and the previous one is whole"
            f"{''.join(f', with a part at {spare}' for spare in stranded)}.",
        ) from error


def _prepare(written: Path, target: Path) -> None:
    with contextlib.suppress(PermissionError), _patiently(open, written, "rb+") as file:  # The rename will tell.
        os.fsync(file.fileno())  # Or a power cut could leave the new name with no data.
    with contextlib.suppress(OSError):  # The target is new, or its file system has no modes.
        shutil.copymode(target, written)


def _rename_all(renames: list[tuple[Path, Path]]) -> None:
    """Make all the renames or none. Shards, or a model saved as a folder, are several files."""
    try:
        for source, target in renames:
            _patiently(os.replace, source, target)
    except BaseException:
        if renames[-1][0].exists():  # The last rename completes the save.
            for source, target in reversed(renames):
                if target.exists() and not source.exists():
                    _patiently(os.replace, target, source)
        raise


def _patiently(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function, and retry while Windows refuses a file that another program, such as a scanner, has open."""
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            return function(*args)
        time.sleep(pause)
    return function(*args)
