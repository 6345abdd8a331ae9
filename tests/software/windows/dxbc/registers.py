"""Reads and writes operands."""

from keras_dml.software.compiler import threads
from keras_dml.software.compiler.builder import Builder
from keras_dml.software.compiler.opcodes import DxilOp

from .tokens import Kind, Operand

_CONSTANT_ROWS = 16


class Registers:
    """A shader's registers. Its declarations fill in the attributes."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self.group_size = [1, 1, 1]
        self.array_rows: dict[int, int] = {}
        self.immediate_rows = 0
        self.slots: dict[str, str] = {}  # the type of each stack slot
        # Since the last branch, the word in each temporary and each word's float. One value then has one name.
        self.known: dict[str, str] = {}

    def allocations(self) -> list[str]:
        """The function's first instructions. Zeroes keep LLVM from assuming anything of a word never written."""
        return [
            line
            for name, type_ in self.slots.items()
            for line in (f"{name} = alloca {type_}", f"store {type_} zeroinitializer, ptr {name}")
        ]

    def read(self, operand: Operand, position: int = 0, type_: str = "i32") -> str:
        """A double is the two words from `position` on."""
        b = self.b
        value = self._word(operand, position)
        if type_ == "double":
            low, high = (b.cast("zext", word, "i64") for word in (value, self._word(operand, position + 1)))
            value = b.op("or", low, b.op("shl", high, 32))
        cast = b.cast("bitcast", value, type_)
        value = self.known.setdefault(value, cast) if type_ == "float" else cast
        if operand.absolute:
            value = b.intrinsic("abs", value, "i1 false") if type_ == "i32" else b.intrinsic("fabs", value)
        if operand.negated:
            value = b.op("sub", "i32 0", value) if type_ == "i32" else b.emit(type_, f"fneg {value}")
        return value

    def write(self, operand: Operand, component: int, value: str) -> None:
        """A double takes two components, and true is all ones."""
        b = self.b
        if value.startswith("double"):
            wide = b.cast("bitcast", value, "i64")
            words = [b.cast("trunc", part, "i32") for part in (wide, b.op("lshr", wide, 32))]
        else:
            words = [b.cast("sext" if value.startswith("i1 ") else "bitcast", value, "i32")]
        for k, word in enumerate(words):
            b.emit("void", f"store {word}, {(address := self._address(operand, component + k))}")
            self.known[address] = word

    def index(self, operand: Operand, which: int) -> str:
        number, register = operand.indices[which]
        return self.b.op("add", self.read(register), number) if register else f"i32 {number}"

    def _word(self, operand: Operand, position: int) -> str:
        component = operand.swizzle[position]
        if operand.words:
            return f"i32 {operand.words[component]}"
        if operand.kind.name in DxilOp.__members__:
            return threads.write(self.b, DxilOp[operand.kind.name], "i32", [f"i32 {component}"], "i32", self.group_size)
        promise = ", !invariant.load !{}" if operand.kind == Kind.CONSTANT else ""
        address = self._address(operand, component)
        if address not in self.known:
            self.known[address] = self.b.emit("i32", f"load i32, {address}{promise}")
        return self.known[address]

    def _address(self, operand: Operand, component: int) -> str:
        b = self.b
        if operand.kind == Kind.TEMPORARY:
            return self._slot(f"%r{operand.number}.{component}", "i32")
        if operand.kind == Kind.ARRAY:
            rows = self.array_rows[operand.number]
            base = self._slot(f"%x{operand.number}", f"[{4 * rows} x i32]")
        elif operand.kind == Kind.CONSTANT:
            rows, base = _CONSTANT_ROWS, b.emit("ptr", "extractvalue %thread %t, 0")
        else:
            rows, base = self.immediate_rows, "ptr @immediates"
        row = b.intrinsic("umin", self.index(operand, -1), f"i32 {rows - 1}")
        return b.emit("ptr", f"getelementptr [4 x i32], {base}, {row}, i32 {component}")

    def _slot(self, name: str, type_: str) -> str:
        self.slots[name] = type_
        return f"ptr {name}"
