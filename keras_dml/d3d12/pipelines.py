"""A compute shader of our own, as a `commands.Kernel`. Its root signature is a table of views, and constants."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import addressof, c_uint32

from keras_dml.d3d12 import api, com
from keras_dml.d3d12.commands import Dispatch
from keras_dml.d3d12.queues import Queue
from keras_dml.d3d12.resources import Descriptors

_PIPELINE_DESC = struct.Struct("@PPNIPNI0Q")
_VIEW_DESC = struct.Struct("@IIQIIQI0Q")
_FORMATS = {2: 57, 1: 62}  # By an element's bytes: R16_UINT and R8_UINT. A view of larger ones is structured.
_BUFFER = 1


def signature_part(views: int, constants: int) -> bytes:
    """The RTS0 part of a container, in version 1.0: a table with one range of UAVs, and the constants of b0."""
    header = struct.pack("<6I3I3I", 1, 2, 24, 0, 88, 0, 0, 0, 48, 1, 0, 76)
    return header + struct.pack("<2I5I3I", 1, 56, 1, views, 0, 0, 0, 0, 0, constants)


class Pipeline:
    """A compute shader that the driver has compiled. Any thread may make one."""

    def __init__(self, queue: Queue, code: bytes, signature: bytes) -> None:
        d3d = queue.d3d
        arguments = 0, signature, len(signature), api.ID3D12RootSignature
        self.signature = queue.create(d3d, api.Device.CreateRootSignature, *arguments)
        held = ctypes.create_string_buffer(code)
        desc = _PIPELINE_DESC.pack(self.signature.address, addressof(held), len(code), 0, 0, 0, 0)
        self.state = queue.create(d3d, api.Device.CreateComputePipelineState, desc, api.ID3D12PipelineState, slow=True)


class ShaderKernel:
    """A pipeline with the sizes of one kernel. `sizes` has the bytes of each view's elements."""

    temporary = 0

    def __init__(
        self, queue: Queue, pipeline: Pipeline, sizes: Sequence[int], constants: Sequence[int], grid: Sequence[int]
    ) -> None:
        self.descriptors = len(sizes)
        self.pipeline = pipeline
        self._sizes = sizes
        self._constants = (c_uint32 * len(constants))(*constants)
        self._grid = grid
        self._apart = queue.descriptor_size
        self._create_view = com.method(queue.d3d.address, api.Device.CreateUnorderedAccessView, 4, None)

    def rebind(self, place: Descriptors, dispatch: Dispatch) -> None:
        regions = filter(None, (*dispatch.inputs, *dispatch.outputs))
        for at, ((resource, offset, length), size) in enumerate(zip(regions, self._sizes, strict=True)):
            stride = 0 if size in _FORMATS else size
            desc = _VIEW_DESC.pack(_FORMATS.get(size, 0), _BUFFER, offset // size, length // size, stride, 0, 0)
            self._create_view(resource, None, desc, place.cpu + at * self._apart)

    def record(self, commands: com.Object, place: Descriptors, dispatch: Dispatch) -> None:
        self.rebind(place, dispatch)
        commands.call(api.List.SetComputeRootSignature, self.pipeline.signature)
        commands.call(api.List.SetPipelineState, self.pipeline.state)
        commands.call(api.List.SetComputeRootDescriptorTable, 0, place.gpu)
        commands.call(api.List.SetComputeRoot32BitConstants, 1, len(self._constants), self._constants, 0)
        commands.call(api.List.Dispatch, *self._grid, 1)

    def check(self) -> None:
        """Do nothing: a wrong dispatch shows when its list is closed."""
