"""Chooses an adapter's `Target` from what the system says of it."""

from keras_dml.d3d12.dxcore import Facts
from keras_dml.engines.base import Target


def of(facts: Facts) -> Target:
    return Target(max_buffer_bytes=(1 << 32) - 256)
