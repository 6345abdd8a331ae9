"""Chooses an adapter's `Target` from what the system says of it. docs/development/small-gpus.md has the reasons."""

from keras_dml.d3d12.dxcore import Facts
from keras_dml.engines.base import Target
from keras_dml.kernels.ir.tile import Tile

# DirectML counts a tensor's elements in 32 bits, and both engines a buffer's bytes.
LARGE = Target(max_buffer_bytes=(1 << 32) - 256)
_INTEL = "8086"
_MICROSOFT = "1414"  # Its adapter computes on the CPU.
# Its threads have 128 registers, of which the sums take half.
_INTEL_TILES = LARGE.tiles[0], Tile(128, 128, depth=8, unrolled=64)
_SMALL_CARD = 9 << 29  # In bytes: between 4 and 5 GiB.


def of(facts: Facts) -> Target:
    """The target for an adapter. One that does not name its maker is taken for a large GPU."""
    vendor = (facts.hardware_id or _MICROSOFT)[:4]
    if vendor == _MICROSOFT:
        return LARGE
    target = LARGE._replace(has_vendor=True)
    if vendor == _INTEL:  # It is twice as fast in float16 only with 16 threads to a wave, which halves their registers.
        target = target._replace(tiles=_INTEL_TILES, packed_tile=Tile(64, 64))
    if facts.is_integrated:
        return target._replace(threads=1 << 16, matmul_groups=96)
    if facts.total and facts.total < _SMALL_CARD:
        return target._replace(threads=1 << 17, matmul_groups=256)
    return target
