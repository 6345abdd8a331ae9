"""Compiles DirectML's operators through its public API.

Lists and eager work each have a DirectML device. DirectML answers a misuse by removing its own, which leaves the other,
and the user's tensors, alone.
"""

import ctypes
import struct
from collections.abc import Callable, Iterable, Mapping
from ctypes import addressof, byref, c_size_t, c_void_p
from pathlib import Path

from keras_dml import weak
from keras_dml.d3d12 import api, com
from keras_dml.d3d12.commands import Commands, Dispatch, Regions
from keras_dml.d3d12.descriptions import Operator, Packed
from keras_dml.d3d12.queues import Memory, Queue
from keras_dml.d3d12.resources import Descriptors

_ALLOW_HALF_PRECISION_COMPUTATION = 1
_DISABLE_META_COMMANDS = 2
_DESCRIPTORS_VOLATILE = 4
TABLE_DESC = struct.Struct("@PQQI0Q")
BINDING_DESC = struct.Struct("@IP")
_BUFFER_BINDING = struct.Struct("@PQQ")


class Dispatchable:
    """A compiled operator, or an initializer, as a `commands.Kernel`."""

    def __init__(self, compiler: "Compiler", dispatchable: com.Object) -> None:
        needs = dispatchable.structure(api.GetBindingProperties, api.BindingProperties)
        self._compiler = compiler
        self.dispatchable = dispatchable
        self.descriptors = needs.descriptors or 1
        self.temporary = needs.temporary
        self.persistent: Memory | None = compiler.queue.allocate(needs.persistent) if needs.persistent else None
        self._held = self.persistent and compiler.queue.hold(self.persistent.region.resource)

    def rebind(self, place: Descriptors, dispatch: Dispatch) -> None:
        table = self._compiler.table
        table.reset(TABLE_DESC.pack(self.dispatchable.address, *place, self.descriptors))
        if dispatch.inputs:
            table.bind_inputs(len(dispatch.inputs), table.described(dispatch.inputs))
        table.bind_outputs(len(dispatch.outputs), table.described(dispatch.outputs))
        if dispatch.temporary:
            table.bind_temporary(table.described([dispatch.temporary]))
        if self.persistent:
            table.bind_persistent(table.described([self.persistent.region]))

    def record(self, commands: com.Object, place: Descriptors, dispatch: Dispatch) -> None:
        self.rebind(place, dispatch)
        self._compiler.record(commands.address, self.dispatchable.address, self._compiler.table.address)

    def check(self) -> None:
        com.check(self._compiler.removed_reason(), "GetDeviceRemovedReason")


class _Table:
    """A DirectML binding table. It only writes descriptors, so one serves every dispatch."""

    def __init__(self, dml: com.Object) -> None:
        self.address = dml.create(api.Dml.CreateBindingTable, None, api.IDMLBindingTable).address
        self.bind_inputs, self.bind_outputs, self.bind_temporary, self.bind_persistent, self.try_reset = (
            com.method(self.address, slot, count) for slot, count in zip(api.Table, (2, 2, 1, 1, 1), strict=True)
        )
        self._buffers = ctypes.create_string_buffer(0)

    def reset(self, desc: bytes) -> None:
        com.check(self.try_reset(desc), "resetting a binding table")

    def described(self, regions: Regions) -> bytes:
        """An array of DML_BINDING_DESC, which is valid until the next is made."""
        size = _BUFFER_BINDING.size
        descs = b""
        if len(self._buffers) < size * len(regions):
            self._buffers = ctypes.create_string_buffer(size * len(regions))
        for at, region in enumerate(regions):
            if region:
                _BUFFER_BINDING.pack_into(self._buffers, size * at, *region)
            descs += BINDING_DESC.pack(1, addressof(self._buffers) + size * at) if region else BINDING_DESC.pack(0, 0)
        return descs


class Compiler:
    """A DirectML device. An operator is shared by all that use it, and freed with the last."""

    def __init__(self, queue: Queue, path: Path) -> None:
        library = ctypes.CDLL(str(path))
        made = c_size_t()
        com.check(library.DMLCreateDevice(c_void_p(queue.d3d.address), 0, api.IDMLDevice, byref(made)), "DirectML")
        self.queue = queue
        self.dml = com.Object(made.value)
        self.table = _Table(self.dml)
        recorder = self.dml.create(api.Dml.CreateCommandRecorder, api.IDMLCommandRecorder)
        self.record = com.method(recorder.address, api.RecordDispatch, 3)
        self.removed_reason = com.method(self.dml.address, api.Dml.GetDeviceRemovedReason, 0)
        self._compiled: weak.ValueDictionary[Operator, Dispatchable] = weak.ValueDictionary()

    def is_removed(self) -> bool:
        return self.removed_reason() < 0

    def known(self, operator: Operator) -> Dispatchable | None:
        return self._compiled.get(operator)

    def compile(self, operators: Iterable[Operator]) -> dict[Operator, Dispatchable]:
        known = {each: self.known(each) for each in operators}
        new = self.adopt({each: self.compiling(each)() for each, kernel in known.items() if kernel is None})
        return {each: kernel or new[each] for each, kernel in known.items()}

    def compiling(self, operator: Operator) -> Callable[[], com.Object]:
        """The slow part of making a kernel, which any thread may run. Give its result to `adopt`."""
        create = self.queue.create
        flags = _DESCRIPTORS_VOLATILE * operator.rebindable | _DISABLE_META_COMMANDS * operator.is_generic
        flags |= _ALLOW_HALF_PRECISION_COMPUTATION * operator.allows_half
        created = create(self.dml, api.Dml.CreateOperator, Packed(operator), api.IDMLOperator)
        return lambda: create(self.dml, api.Dml.CompileOperator, created, flags, api.IDMLCompiledOperator, slow=True)

    def adopt(self, compiled: Mapping[Operator, com.Object]) -> dict[Operator, Dispatchable]:
        """Initialize compiled operators, and share them from now on."""
        new = {each: Dispatchable(self, x) for each, x in compiled.items()}
        if new:
            self._prepare(list(new.values()))
            self._compiled.update(new)
        return new

    def _prepare(self, kernels: list[Dispatchable]) -> None:
        listed = (c_void_p * len(kernels))(*(each.dispatchable.address for each in kernels))
        arguments = (len(kernels), listed, api.IDMLOperatorInitializer)
        initializer = Dispatchable(
            self, self.queue.create(self.dml, api.Dml.CreateOperatorInitializer, *arguments, slow=True)
        )
        self.initialize(initializer, [each.persistent.region if each.persistent else None for each in kernels])

    def initialize(self, initializer: Dispatchable, outputs: Regions) -> None:
        """Run an initializer, which fills its operators' persistent buffers."""
        temporary = self.queue.allocate(initializer.temporary) if initializer.temporary else None
        Commands(self.queue, [[[Dispatch(initializer, [], outputs, temporary.region if temporary else None)]]]).run()
