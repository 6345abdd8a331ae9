"""DirectML's descriptions of operators: hashable values, and the C structures that they stand for."""

import ctypes
import struct
from typing import Any, NamedTuple

import torch

DATA_TYPES = {
    **{torch.float32: 1, torch.float16: 2, torch.uint32: 3, torch.uint8: 5, torch.bool: 5},
    **{torch.int32: 6, torch.int16: 7, torch.int8: 8, torch.float64: 9, torch.int64: 11},
}
_BUFFER_TENSOR = 1


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    bytes: int


class Operator(NamedTuple):
    """A DirectML operator. `fields` are those of its DML_..._OPERATOR_DESC, in order.

    An int is a UINT or an enum, a float a FLOAT, None a null pointer, a tuple an array, and bytes a DML_SCALAR_UNION.
    """

    kind: int
    fields: tuple
    rebindable: bool = False  # Whether a dispatch can be given other buffers after it has been recorded.
    is_generic: bool = False  # Whether it must be a shader of DirectML's, and no meta-command of the driver's.
    allows_half: bool = False  # Whether it may compute in float16, as tensor cores and packed arithmetic do.


class Packed:
    """An operator as a DML_OPERATOR_DESC, which is valid for as long as this lives."""

    def __init__(self, operator: Operator) -> None:
        self._kept: list[Any] = []
        self._as_parameter_ = self._structure([("I", operator.kind), self._fields(*operator.fields)])[1]

    def _structure(self, members: list[tuple[str, Any]]) -> tuple[str, int]:
        codes, values = zip(*members, strict=True)
        self._kept.append(ctypes.create_string_buffer(struct.pack(f"@{''.join(codes)}0Q", *values)))
        return "P", ctypes.addressof(self._kept[-1])

    def _fields(self, *fields: Any) -> tuple[str, int]:
        return self._structure([self._field(each) for each in fields])

    def _field(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, Layout):
            value = (value,)
        if isinstance(value, tuple) and isinstance(value[0], Layout):
            return self._structure([part for x in value for part in (("I", _BUFFER_TENSOR), self._tensor(x))])
        if isinstance(value, tuple):
            return self._fields(*value)
        if isinstance(value, bytes):
            return "Q", int.from_bytes(value, "little")
        return ("P", 0) if value is None else ("f" if isinstance(value, float) else "I", value)

    def _tensor(self, x: Layout) -> tuple[str, int]:
        return self._fields(DATA_TYPES[x.dtype], 0, len(x.shape), x.shape, x.strides, x.bytes.to_bytes(8, "little"), 0)
