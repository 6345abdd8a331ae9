"""Turns nested `if`, `loop` and `switch` into basic blocks."""

from dataclasses import dataclass

from keras_dml.software.compiler.builder import Builder

from .registers import Registers
from .tokens import Instruction

_IF_NONZERO = 18  # among an instruction's flags


@dataclass
class _Construct:
    kind: str
    label: str  # what the names of its blocks start with
    line: int  # a switch's own, which gains each case
    has_default: bool = False  # or an `else`


class Flow:
    """Has a method `on_NAME` for each instruction."""

    def __init__(self, b: Builder, registers: Registers) -> None:
        self.b, self.registers = b, registers
        self.open: list[_Construct] = []

    def on_if(self, instruction: Instruction) -> None:
        condition = self._condition(instruction)
        label = self._begin("if").label
        self.b.lines += [f"br {condition}, label %{label}.then, label %{label}.default", f"{label}.then:"]

    def on_else(self, instruction: Instruction) -> None:
        self._jump(f"{self.open[-1].label}.end")
        self.on_default(instruction)

    def on_loop(self, instruction: Instruction) -> None:
        self._enter(f"{self._begin('loop').label}.start")

    def on_endloop(self, instruction: Instruction) -> None:
        label = self.open.pop().label
        self.b.lines += [f"br label %{label}.start", f"{label}.end:"]

    def on_switch(self, instruction: Instruction) -> None:
        value = self.registers.read(instruction.operands[0])
        label = self._begin("switch").label
        self.b.lines += [f"switch {value}, label %{label}.default [ ]", f"{label}.never:"]

    def on_case(self, instruction: Instruction) -> None:
        switch, value = self.open[-1], instruction.operands[0].words[0]
        label = f"{switch.label}.{value}"
        self.b.lines[switch.line] = f"{self.b.lines[switch.line][:-1]}i32 {value}, label %{label} ]"
        self._enter(label)

    def on_default(self, instruction: Instruction) -> None:
        self.open[-1].has_default = True
        self._enter(f"{self.open[-1].label}.default")

    def on_endif(self, instruction: Instruction) -> None:
        if not self.open[-1].has_default:
            self.on_default(instruction)
        self._enter(f"{self.open.pop().label}.end")

    def on_break(self, instruction: Instruction) -> None:
        self._jump(f"{self._innermost('loop', 'switch')}.end", instruction)

    def on_continue(self, instruction: Instruction) -> None:
        self._jump(f"{self._innermost('loop')}.start", instruction)

    def on_ret(self, instruction: Instruction) -> None:
        self._jump("return", instruction)

    on_endswitch, on_breakc, on_continuec, on_retc = on_endif, on_break, on_continue, on_ret

    def finish(self) -> None:
        self._enter("return")
        self.b.lines.append("ret void")

    def _begin(self, kind: str) -> _Construct:
        line = len(self.b.lines)
        self.open.append(_Construct(kind, f"{kind}{line}", line))
        return self.open[-1]

    def _innermost(self, *kinds: str) -> str:
        return next(construct.label for construct in reversed(self.open) if construct.kind in kinds)

    def _condition(self, instruction: Instruction) -> str:
        test = "icmp ne" if instruction.has_flag(_IF_NONZERO) else "icmp eq"
        return self.b.op(test, self.registers.read(instruction.operands[0]), 0)

    def _enter(self, label: str) -> None:
        self.b.lines += [f"br label %{label}", f"{label}:"]

    def _jump(self, label: str, instruction: Instruction | None = None) -> None:
        """If the instruction has no condition, always."""
        condition = self._condition(instruction) if instruction and instruction.operands else "i1 true"
        after = f"after{len(self.b.lines)}"
        self.b.lines += [f"br {condition}, label %{label}, label %{after}", f"{after}:"]
