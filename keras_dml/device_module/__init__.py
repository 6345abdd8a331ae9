"""Makes `torch.privateuseone` as complete as `torch.cuda`. Libraries find it by a device's type."""

from typing import Any

from keras_dml.device_module import devices, memory, streams
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.patching import replace

MEMBERS: dict[str, Any] = devices.MEMBERS | memory.MEMBERS | streams.MEMBERS

for _name in MEMBERS.keys() - {"device", "device_count", "manual_seed_all"}:  # The engine provides these.
    replace(f"torch.{DEVICE_TYPE}", _name, MEMBERS[_name], why="Libraries ask it what they would ask `torch.cuda`.")
