"""The calls about devices and seeds. Parameters have `torch.cuda`'s names, since callers use them as keywords."""

import dataclasses
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from keras_dml.device_module import memory, naming
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.patching import nothing
from keras_dml.runtime import adapters, usage


def device_count() -> int:
    return 1 if naming.on_cpu() else adapters.device_count()


def current_device() -> int:
    return naming.current().index or 0


def _names_none(device: Any) -> bool:
    return isinstance(device, int) and device < 0


def set_device(device: Any) -> None:
    """Choose this thread's adapter. On the main thread it is `use_device`, so that Keras follows, as with CUDA."""
    if _names_none(device):
        return
    found = naming.checked(device)
    if threading.current_thread() is threading.main_thread() and naming.thread.index is None:
        naming.choose(found)
    else:
        naming.thread.index = found.index


class device:
    """Changes this thread's current adapter inside a `with` block."""

    def __init__(self, device: Any) -> None:
        self.idx = -1 if _names_none(device) else naming.checked(device).index or 0
        self._outer: list[int | None] = []

    def __enter__(self) -> None:
        self._outer.append(naming.thread.index)
        if self.idx >= 0:
            naming.thread.index = self.idx

    def __exit__(self, *_: object) -> None:
        naming.thread.index = self._outer.pop()


class device_of(device):
    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == DEVICE_TYPE else -1)


@dataclasses.dataclass(frozen=True)
class Properties:
    """An adapter's properties. Compute capability 0.0 steers a script away from what needs a recent NVIDIA GPU."""

    name: str
    total_memory: float
    major: int = 0
    minor: int = 0
    multi_processor_count: None = None


def get_device_name(device: Any = None) -> str:
    index = naming.checked(device).index
    return "CPU" if index is None else adapters.names()[index]


def get_device_properties(device: Any = None) -> Properties:
    return Properties(get_device_name(device), memory.figure("total", device))


def get_device_capability(device: Any = None) -> tuple[int, int]:
    naming.checked(device)
    return Properties.major, Properties.minor


def synchronize(device: Any = None) -> None:
    usage.synchronize(naming.checked(device))


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))


def seed() -> None:
    torch.default_generator.seed()


def get_rng_state(device: Any = "cuda") -> Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: Tensor, device: Any = "cuda") -> None:
    """Restore the CPU's generator. A state from CUDA's, which ends with a seed and an offset, only seeds it."""
    state = new_state.cpu()
    if state.shape == torch.get_rng_state().shape:
        torch.set_rng_state(state)
    else:
        manual_seed(sum(state[-16:].clone().view(torch.int64).tolist()) % 2**63)


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for state in new_states:
        set_rng_state(state)


MEMBERS: dict[str, Any] = {
    **{x.__name__: x for x in (device_count, current_device, set_device, device, device_of, synchronize)},
    **{x.__name__: x for x in (get_device_name, get_device_properties, get_device_capability)},
    "init": nothing,
    "is_bf16_supported": lambda including_emulation=True: False,
    "can_device_access_peer": lambda device, peer_device: False,
    # torch draws an adapter's random numbers from the CPU's generator.
    **{x.__name__: x for x in (manual_seed, seed, get_rng_state, set_rng_state, set_rng_state_all)},
    "manual_seed_all": manual_seed,
    "seed_all": seed,
    "initial_seed": torch.initial_seed,
    "get_rng_state_all": lambda: [get_rng_state() for _ in range(device_count())],
}
