"""The instructions on buffers and on a group's shared memory, which is given a view like a buffer's."""

from keras_dml.software.compiler.buffers import Access
from keras_dml.software.compiler.builder import Builder
from keras_dml.software.compiler.metadata import ShaderBuffer
from keras_dml.software.compiler.opcodes import BufferKind
from keras_dml.software.compiler.threads import Traits

from .registers import Registers
from .tokens import Instruction, Kind, Operand

_ATOMICS = {"iadd": "add", "imax": "max", "imin": "min", "exch": "xchg"}  # the others have LLVM's names


class Memory:
    """Has a method `on_NAME` for each instruction but the atomic ones."""

    def __init__(self, b: Builder, registers: Registers, traits: Traits) -> None:
        self.b, self.registers, self.traits = b, registers, traits
        self.declared: dict[tuple[Kind, int], range] = {}  # the registers of each buffer
        self.buffers: dict[tuple[Kind, int], ShaderBuffer] = {}
        self.shared_sizes: dict[int, int] = {}

    def on_dcl_uav_typed(self, instruction: Instruction) -> None:
        self._declare(instruction, BufferKind.TYPED)

    def on_dcl_uav_raw(self, instruction: Instruction) -> None:
        self._declare(instruction, BufferKind.RAW)

    def on_dcl_uav_structured(self, instruction: Instruction) -> None:
        self._declare(instruction, BufferKind.STRUCTURED, stride=instruction.words[0])

    def on_dcl_tgsm_raw(self, instruction: Instruction) -> None:
        self.on_dcl_uav_raw(instruction)
        self._share(instruction, instruction.words[0])

    def on_dcl_tgsm_structured(self, instruction: Instruction) -> None:
        self.on_dcl_uav_structured(instruction)
        self._share(instruction, instruction.words[0] * instruction.words[1])

    def on_ld_raw(self, instruction: Instruction) -> None:
        target, *address, buffer = instruction.operands
        access, place = self._access(buffer, reads=True), self._place(address)
        values = {k: access.load(*place, buffer.swizzle[k]) for k in target.mask}
        for k, value in values.items():
            self.registers.write(target, k, value)

    def on_store_raw(self, instruction: Instruction) -> None:
        buffer, *address, source = instruction.operands
        access, place = self._access(buffer, writes=True), self._place(address)
        for k in buffer.mask:
            access.store(*place, k, self.registers.read(source, k))

    on_ld_uav_typed = on_ld_structured = on_ld_raw
    on_store_uav_typed = on_store_structured = on_store_raw

    def on_bufinfo(self, instruction: Instruction) -> None:
        target, buffer = instruction.operands
        length = self._access(buffer).length()
        for k in target.mask:
            self.registers.write(target, k, length)

    def atomic(self, instruction: Instruction) -> None:
        """Those named `imm_` also give the old value."""
        b, read, operands = self.b, self.registers.read, instruction.operands
        buffer, address, *sources = operands[1:] if instruction.name.startswith("imm_") else operands
        pointer = self._access(buffer, writes=True).address(read(address, 0), read(address, 1), 0, "sink")
        values = ", ".join(map(read, sources))
        if len(sources) == 2:
            pair = b.emit("{i32,i1}", f"cmpxchg {pointer}, {values} monotonic monotonic")
            old = b.emit("i32", f"extractvalue {pair}, 0")
        else:
            name = instruction.name.rpartition("_")[2]
            old = b.emit("i32", f"atomicrmw {_ATOMICS.get(name, name)} {pointer}, {values} monotonic")
        if buffer is not operands[0]:
            for k in operands[0].mask:
                self.registers.write(operands[0], k, old)

    def _declare(self, instruction: Instruction, kind: BufferKind, stride: int = 0) -> None:
        (operand,) = instruction.operands
        self.buffers[operand.kind, operand.number] = ShaderBuffer(kind, stride, signed=False)
        bounds = [number for number, _ in operand.indices[-2:]]
        self.declared[operand.kind, operand.number] = range(bounds[0], bounds[-1] + 1)

    def _share(self, instruction: Instruction, size: int) -> None:
        """Visible outside the module, so that LLVM expects a barrier to change it."""
        number = instruction.operands[0].number
        self.shared_sizes[number] = size
        self.b.declarations[f"g{number}"] = f"@g{number} = hidden global [{size} x i8] zeroinitializer, align 16"

    def _place(self, address: list[Operand]) -> tuple[str, str]:
        """The index, and the offset within a structure."""
        index, *offset = map(self.registers.read, address)
        return index, offset[0] if offset else "i32 0"

    def _access(self, operand: Operand, *, reads: bool = False, writes: bool = False) -> Access:
        b = self.b
        if operand.kind == Kind.GROUP_MEMORY:
            view = b.pack("%view", [f"ptr @g{operand.number}", f"i32 {self.shared_sizes[operand.number]}"])
        else:  # The last index is the register. From model 5.1 on, the first names its declaration.
            number, computed = operand.indices[-1]
            registers = self.declared[operand.kind, operand.number] if computed else range(number, number + 1)
            self.traits.note(registers, reads=reads, writes=writes)
            handle = b.pack("%dx.types.Handle", [b.cast("inttoptr", self.registers.index(operand, -1), "ptr")])
            view = b.call("%view", "view", "%thread %t", handle)
        return Access(b, view, "i32", self.buffers[operand.kind, operand.number])
