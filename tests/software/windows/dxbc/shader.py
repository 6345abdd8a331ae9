"""Translates a whole shader, an instruction at a time."""

from keras_dml.software.compiler import arithmetic, limits, rewrites, threads
from keras_dml.software.compiler.builder import Builder, type_of
from keras_dml.software.compiler.opcodes import SYNC_THREAD_GROUP, DxilOp
from keras_dml.software.compiler.translate import prelude

from .flow import Flow
from .memory import Memory
from .numbers import DOUBLE, FLOAT, OPERATIONS, Operation
from .registers import Registers
from .tokens import Instruction, Kind, decode

_SATURATE, _WAITS_FOR_GROUP, _PRECISE = 13, 11, 19  # among an instruction's flags; the last is the first of four
_CONVERSIONS = ("f32tof16", "f16tof32")
_IMMEDIATE_CONSTANTS = 3  # among the classes of custom data


def translate(code: bytes) -> str:
    """A module that exports `kernel` for the CPU engine, from the body of a container's SHEX part."""
    shader = _Shader()
    for instruction in decode(code):
        shader.add(instruction)
    return shader.module()


class _Shader:
    def __init__(self) -> None:
        self.b = Builder(False, dict(rewrites.DECLARATIONS))
        self.registers = Registers(self.b)
        self.traits = threads.Traits()
        self.flow, self.memory = Flow(self.b, self.registers), Memory(self.b, self.registers, self.traits)

    def add(self, instruction: Instruction) -> None:
        name = f"on_{instruction.name}"
        if instruction.name in OPERATIONS:
            self._compute(instruction, OPERATIONS[instruction.name])
        elif "atomic_" in name:
            self.memory.atomic(instruction)
        else:
            owner = next((part for part in (self.flow, self.memory) if hasattr(part, name)), self)
            getattr(owner, name)(instruction)
            if owner is self.flow:
                self.registers.known.clear()

    def module(self) -> str:
        views = [each for (kind, _), each in self.memory.declared.items() if kind == Kind.BUFFER]
        limits.require(sum(self.memory.shared_sizes.values()), views)
        self.flow.finish()
        body = rewrites.rewrite("\n  ".join([*self.registers.allocations(), *self.b.lines]))
        entry = threads.entry_point(Builder(False, self.b.declarations), self.registers.group_size, self.traits, body)
        function = f"define internal void @shader(%thread %t) alwaysinline {{\n  {body}\n}}"
        handle = "%dx.types.Handle = type { ptr }"
        return "\n".join([handle, prelude(ptx=False), function, *self.b.declarations.values(), entry])

    def on_nop(self, instruction: Instruction) -> None:
        pass

    on_dcl_global_flags = on_dcl_constant_buffer = on_dcl_input = on_dcl_temps = on_nop

    def on_dcl_thread_group(self, instruction: Instruction) -> None:
        self.registers.group_size = instruction.words

    def on_dcl_indexable_temp(self, instruction: Instruction) -> None:
        number, rows, _ = instruction.words
        self.registers.array_rows[number] = rows

    def on_customdata(self, instruction: Instruction) -> None:
        if instruction.token >> 11 == _IMMEDIATE_CONSTANTS:
            words = [f"i32 {word}" for word in instruction.words[1:]]
            self.registers.immediate_rows = len(words) // 4
            table = f"[{len(words)} x i32] [{', '.join(words)}]"
            self.b.declarations["immediates"] = f"@immediates = internal constant {table}"

    def on_sync(self, instruction: Instruction) -> None:
        if instruction.has_flag(_WAITS_FOR_GROUP):
            self.traits.has_barriers = True
            threads.write(
                self.b, DxilOp.BARRIER, "void", [f"i32 {SYNC_THREAD_GROUP}"], "void", self.registers.group_size
            )

    def on_dp2(self, instruction: Instruction) -> None:
        op, (target, *sources) = DxilOp[f"DOT{instruction.name[-1]}"], instruction.operands
        values = [self.registers.read(x, k, FLOAT) for x in sources for k in range(int(instruction.name[-1]))]
        total = self._saturate(instruction, arithmetic.WRITERS[op](self.b, op, FLOAT, values))
        for k in target.mask:
            self.registers.write(target, k, total)

    on_dp3 = on_dp4 = on_dp2

    def _compute(self, instruction: Instruction, operation: Operation) -> None:
        """Every source is read before any destination is written, since they may be one register."""
        count = len(operation.sources)
        targets, sources = instruction.operands[:-count], instruction.operands[-count:]
        components = sorted({k for target in targets for k in target.mask})[:: 2 if operation.gives_double else 1]
        results = {}
        for order, k in enumerate(components):
            values = [
                self.registers.read(source, _position(type_ == DOUBLE, operation.gives_double, order, k), type_)
                for source, type_ in zip(sources, operation.sources, strict=True)
            ]
            result = operation.compute(self.b, *values)
            if instruction.name in _CONVERSIONS and instruction.has_flag(_PRECISE + k):
                self.b.lines[-1] += ", !dx.precise !{}"
            results[k] = [result] if isinstance(result, str) else result
        for k, values in results.items():
            for target, value in zip(targets, values, strict=True):
                if k in target.mask:
                    self.registers.write(target, k, self._saturate(instruction, value))

    def _saturate(self, instruction: Instruction, value: str) -> str:
        if not instruction.has_flag(_SATURATE):
            return value
        return arithmetic.WRITERS[DxilOp.SATURATE](self.b, DxilOp.SATURATE, type_of(value), [value])


def _position(reads_double: bool, gives_double: bool, order: int, component: int) -> int:
    """Where a source is read for a result. Between widths, the first result comes from the first value."""
    if reads_double == gives_double:
        return component
    return 2 * order if reads_double else order
