"""The GPUs that are modelled, by their nominal figures."""

from typing import NamedTuple

from keras_dml.d3d12.dxcore import Facts


class Gpu(NamedTuple):
    """A GPU as the model sees it."""

    chip: str  # Its name in Mesa's shim for AMD, or Intel's PCI id.
    facts: Facts  # What DXCore would say of it.
    units: int  # Compute units or subslices.
    lanes: int  # The multiply-adds of one unit in a cycle.
    ghz: float
    bandwidth: float  # In GB/s.
    shared: int  # The bytes that one unit gets from shared memory in a cycle.
    cache: float  # The last level, in MB.
    wave: int = 0  # The size that its driver is asked for, if any.

    @property
    def is_intel(self) -> bool:
        return self.chip.startswith("0x")

    @property
    def rate(self) -> float:
        """Multiply-adds in a second."""
        return self.units * self.lanes * self.ghz * 1e9


def _facts(hardware_id: str, is_integrated: bool = False) -> Facts:
    return Facts(hardware_id, total=8 << 30, is_integrated=is_integrated)


GPUS = {  # The integrated ones have two channels of DDR4-2400, or LPDDR4X-4266 for Xe.
    "rx580": Gpu("polaris10", _facts("1002:67DF"), 36, 64, 1.34, 256, 128, 2),
    "vega8": Gpu("raven", _facts("1002:15DD", True), 8, 64, 1.1, 38.4, 128, 1),
    "rx5700xt": Gpu("navi10", _facts("1002:731F"), 40, 64, 1.75, 448, 128, 4, 32),
    "rx6600": Gpu("navi21", _facts("1002:73FF"), 28, 64, 2.04, 224, 128, 32, 32),
    "uhd620": Gpu("0x5917", _facts("8086:5917", True), 3, 64, 1.1, 38.4, 64, 4),
    "xe": Gpu("0x9a49", _facts("8086:9A49", True), 6, 128, 1.3, 68.3, 128, 3.8),
}
