"""Joins the other workers, and agrees with them on small things. A failure says who was waiting for what."""

import contextlib
import ctypes
import datetime
import inspect
import ipaddress
import math
import multiprocessing
import os
import pickle
import socket
import sys
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from keras_dml import environment, torch_compat
from keras_dml.patching import Function, apply, nothing, patch, replace
from keras_dml.runtime.errors import WorkerError

Value = TypeVar("Value")
VARIABLE = "KERAS_DML_TIMEOUT"
_PATIENCE = 600  # In seconds. One worker may compile for minutes while another has its cache.
_Gloo: Any = dist.ProcessGroupGloo
local_store: Path | None = None  # Where the workers of `run --workers` meet.


def timeout() -> datetime.timedelta:
    text = environment.read(VARIABLE) or str(_PATIENCE)
    with contextlib.suppress(ValueError, OverflowError):
        if 0 < float(text) < math.inf:
            return datetime.timedelta(seconds=float(text))
    raise ValueError(f"{VARIABLE} must be a number of seconds, such as {_PATIENCE}, and not {text!r}.")


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(environment.read("WORLD_SIZE") or 1)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(environment.read("RANK") or 0)


def join() -> None:
    """Join the job's other workers, if any. A process that loads data imports the script too, but does not join."""
    is_importing = getattr(multiprocessing.current_process(), "_inheriting", False)
    if size() > 1 and not dist.is_initialized() and not is_importing:
        for name in {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"} & set(os.environ):
            os.environ[name] = environment.read(name)
        if not local_store and (address := _address_facing(environment.read("MASTER_ADDR"))):
            listen_on(address)
        with waiting("start"):
            dist.init_process_group("gloo", timeout=timeout())


def _address_facing(first: str) -> str | None:
    """This machine's address on the route to an IP address. None leaves the choice to gloo, which goes by names."""
    if environment.read("GLOO_SOCKET_IFNAME"):
        return None
    try:
        family = socket.AF_INET if ipaddress.ip_address(first).version == 4 else socket.AF_INET6
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect((first, 1))  # It sends nothing.
            return route.getsockname()[0]
    except (ValueError, OSError):
        return None


def listen_on(address: str) -> None:
    """Make gloo use one address of this machine."""
    _OnOneAddress.address = address
    apply("one address")


@contextlib.contextmanager
def waiting(purpose: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dist.group.WORLD))  # At exit it would wait for its work to end.
        raise WorkerError(
            f"Worker {rank()} waited in vain for the others to {purpose}: {error}\nA worker that has ended has its own "
            f"error. One that is only slow needs a {VARIABLE} of more than {timeout().total_seconds():g} seconds. "
            "Saved files are whole, and with keras.callbacks.BackupAndRestore a restart resumes the job."
        ) from None


def finish(work: Any) -> None:
    """Wait for a collective, with a time limit. On Windows, gloo's own does not end every wait."""
    work.wait(timeout())


def _from_all(own: torch.Tensor) -> list[torch.Tensor]:
    finish(dist.all_gather(found := [torch.empty_like(own) for _ in range(size())], own, async_op=True))
    return found


def _padded(message: bytes, length: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(message.ljust(length)), dtype=torch.uint8)


def gather(purpose: str, value: Value) -> list[Value]:
    """Every worker's value. gloo would mix up, or abort on, the messages of workers that are at different points."""
    message = pickle.dumps((purpose, value))
    with waiting(purpose), torch.device("cpu"):
        longest = int(max(_from_all(torch.tensor([len(message)]))))
        found = [pickle.loads(x.numpy().tobytes()) for x in _from_all(_padded(message, longest))]
    if any(theirs != purpose for theirs, _ in found):
        places = "; ".join(f"worker {number} is about to {theirs}" for number, (theirs, _) in enumerate(found))
        raise WorkerError(
            f"The workers are out of step: {places}. All must make the same calls to fit, evaluate and apply, on the "
            "same model. Only predict and direct calls may differ."
        )
    return [value for _, value in found]


def scatter(purpose: str, values: Sequence[Value]) -> Value:
    """Worker 0's value for this worker."""
    messages = [pickle.dumps(value) for value in values] if rank() == 0 else [b""]
    longest = gather(purpose, max(map(len, messages)))[0]
    with waiting(purpose), torch.device("cpu"):
        own = torch.empty(longest, dtype=torch.uint8)
        finish(dist.scatter(own, None if rank() else [_padded(each, longest) for each in messages], async_op=True))
    return pickle.loads(own.numpy().data)


@patch(dist, "init_process_group", why="It needs gloo, no libuv on Windows, and a file under `run --workers`.")
def _init_process_group(original: Function, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    given["backend"] = given.get("backend") or "gloo"
    if given["backend"] == "gloo":
        given.pop("device_id", None)  # torch would look for a backend of the adapter's own.
    if sys.platform == "win32" and torch.__version__ < "2.10":  # Later ones know what their wheels have.
        os.environ.setdefault("USE_LIBUV", "0")
    if local_store and dist.is_initialized():  # Keras was first.
        return
    if local_store and not given.get("store"):
        store = dist.FileStore(str(local_store), -1)
        given = {"timeout": timeout(), **given, "init_method": None, "store": store}
        given |= {"rank": rank(), "world_size": size()}
    original(**given)


@patch(dist.ProcessGroup, "_register_backend", why="Freeing a group holds the GIL, and joins threads that need it.")
def _register_backend(original: Function, group: Any, *args: Any, **kwargs: Any) -> None:
    """Keep the backend until its group is gone. Freed on its own, it releases the GIL while its threads end."""
    original(group, *args, **kwargs)
    weakref.finalize(group, nothing, args, kwargs)


class _OnOneAddress(_Gloo):
    address = ""

    def __init__(self, store: Any, rank: int, size: int, timeout: datetime.timedelta, **settings: Any) -> None:
        options = torch_compat.gloo_options(self.address, timeout)
        for name, value in settings.items():
            setattr(options, name, value)
        super().__init__(store, rank, size, options)


_WHY = "It listens on the first address of the machine's name, which may be exposed or out of reach."
replace(dist.distributed_c10d, "ProcessGroupGloo", _OnOneAddress, _WHY, group="one address")
