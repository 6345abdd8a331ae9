"""Other processes: our own children, the workers that load data on the CPU, and forks, which cannot use the adapter."""

import atexit
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from keras_dml.engines.base import DeviceError

_MESSAGE = (
    "A DirectML adapter cannot be used in a process that was forked after it was opened. Start the process with "
    "multiprocessing's 'spawn' method (DataLoader: multiprocessing_context='spawn'), or keep its tensors and layers "
    "on the CPU."
)
_children: set[subprocess.Popen[bytes]] = set()
is_worker = False
on_becoming_worker: list[Callable[[], None]] = []  # `activation` chooses the CPU there.


def run_python(
    code: str, arguments: Sequence[str], variables: Mapping[str, str | None], timeout: float, python: str = ""
) -> subprocess.CompletedProcess[str]:
    """Run code in a child Python, with no input or window, and collect its output. In `variables`, None unsets one.

    Raises:
        subprocess.TimeoutExpired: It took longer than `timeout` seconds, and has been ended.
        OSError: It could not start.
    """
    merged = {**os.environ, "PYTHONIOENCODING": "utf-8", **variables}
    with (
        _output_file() as output,
        _output_file() as errors,
        subprocess.Popen(
            [python or sys.executable, "-c", code, *arguments],
            env={name: value for name, value in merged.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            start_new_session=True,  # A Ctrl-C that the program survives must not end it.
        ) as child,
    ):
        try:
            _children.add(child)
            child.wait(timeout)
            if child not in _children:
                raise OSError("the program is ending")
        finally:
            _children.discard(child)
            child.kill()
        output.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(child.args, child.returncode, output.read(), errors.read())


def _output_file() -> IO[str]:
    """A file for a child's output. A pipe would stay open for as long as any process that the child has started."""
    return tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace")


@atexit.register
def _end_children() -> None:
    """End those that other threads wait for."""
    while _children:
        _children.pop().kill()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_children.clear)


def calling_main(module: str) -> str:
    """Code that gives its arguments to a module's `main`. Our folder is searched last, for a Python that lacks us."""
    root = str(Path(__file__).absolute().parents[2])
    return f"import sys; sys.path.append({root!a}); from {module} import main; main(*sys.argv[1:])"


def keep_script_out_of_fork_server() -> None:
    """Make the workers of multiprocessing's fork server import the script themselves, as spawned ones do.

    The server, which is Linux's default from Python 3.14, would import it once for all. It would do so before any
    worker's set-up, and a script that opened an adapter there would leave every worker unable to use it.
    """
    if "forkserver" in multiprocessing.get_all_start_methods():
        multiprocessing.set_forkserver_preload([])


class ForkedProcessError(DeviceError):
    """A forked process tried to use the adapter."""

    def __init__(self, message: str = _MESSAGE) -> None:
        super().__init__(message)


class PickledCall:
    """A call of a function, which is made when this is unpickled."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Callable[..., object], tuple]:
        return self._call


class OnCpu(PickledCall):
    """A worker process's first function, before which the CPU is chosen.

    A spawned worker unpickles it ahead of its dataset, so the dataset's tensors and layers arrive on the CPU too.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(_become_worker, function)

    def __call__(self, *args: Any) -> Any:
        return _become_worker(*self._call[1])(*args)


def _become_worker(function: Any) -> Any:
    global is_worker
    is_worker = True
    for callback in on_becoming_worker:
        callback()
    return function
