"""That the other checks do run on vkd3d, and that the software adapter's tests speak true Direct3D."""

import re
import sys
import time

import pytest

from keras_dml import software
from keras_dml.d3d12 import dxcore
from keras_dml.executors.validation import conditions
from keras_dml.runtime import adapters
from tests.software.direct3d import Device, Queue


def test_this_is_not_the_software_adapter():
    assert software.counters() is None


@pytest.mark.skipif(sys.platform == "win32", reason="under Wine, the list of adapters is the software adapter's")
def test_cached_verdicts_hold_for_one_driver_and_one_vkd3d(device):
    name = adapters.names()[device.index]
    assert re.search(r"vkd3d \d+\.\d+ on Vulkan driver \w", name)
    assert all(each in str(conditions.tuning_key(device)) for each in (name, dxcore.facts(name).driver))


def test_timestamps():
    queue, start = Queue(Device()), time.perf_counter()
    seconds = queue.time_copies([1 << 24, 1 << 24])
    assert min(seconds) > 0 and sum(seconds) < time.perf_counter() - start
