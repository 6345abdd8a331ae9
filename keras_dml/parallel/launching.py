"""Runs a function once for each worker of one machine. torchrun's manager could not end them without a console."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch.multiprocessing

from keras_dml import environment, parallel
from keras_dml.engines.base import DeviceError
from keras_dml.parallel import job


def store_folder() -> tempfile.TemporaryDirectory[str]:
    """A temporary folder for torch's FileStore, which on Windows can open only a path in ASCII."""
    usual = tempfile.gettempdir()
    if usual.isascii() or sys.platform != "win32":
        return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    for parent in map(environment.read, ("PROGRAMDATA", "PUBLIC")):
        if parent and parent.isascii():
            with contextlib.suppress(OSError):
                return tempfile.TemporaryDirectory(prefix="keras-dml-", dir=parent, ignore_cleanup_errors=True)
    raise DeviceError(
        f"The workers meet through a file, and torch cannot open one in {usual}, whose path is not ASCII. Set TEMP and "
        "TMP to a folder such as C:\\Temp."
    )


def launch(count: int, work: Callable[[], int]) -> int:
    """Run `work` in so many processes, and return the exit status. If one fails, all are ended."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // count, 1)))
    with store_folder() as folder:
        try:
            torch.multiprocessing.spawn(_work, (count, Path(folder, "store"), work), count)
        except torch.multiprocessing.ProcessExitedException as error:
            ending = f"worker {error.error_index} ended with status {error.exit_code}, so the job has ended"
            print(f"keras-dml: {ending}.", file=sys.stderr)
            return 1
    return 0


def _work(rank: int, count: int, store: Path, work: Callable[[], int]) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    multiprocessing.set_start_method(None, force=True)  # The script's own processes start as they would without us.
    if rank:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.stdout = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
    job.local_store = store
    parallel.install()
    job.listen_on("127.0.0.1")
    sys.exit(work())
