"""Writes LLVM assembly. A value is a string, `type name`."""

from collections.abc import Sequence

BITS = {"i1": 1, "i8": 8, "i16": 16, "half": 16, "i32": 32, "float": 32, "i64": 64, "double": 64}
FLOAT_SUFFIX = {"half": "f16", "float": "f32", "double": "f64"}
# Defined or declared by prelude.ll.
_IN_PRELUDE = {
    *("is_strict", "to_half", "cast_to_half", "view", "locate", "element", "load_typed", "store_typed"),
    *("llvm.fabs.f32", "llvm.umin.i32", "llvm.smin.i32", "llvm.smax.i32"),
}


def type_of(value: str) -> str:
    return value.rsplit(" ", 1)[0]


def buffer_pointer(ptx: bool) -> str:
    """The type of an address in a buffer."""
    return "ptr addrspace(1)" if ptx else "ptr"


class Builder:
    """Collects the instructions of one function, and adds what it calls to `declarations`."""

    def __init__(self, ptx: bool, declarations: dict[str, str]) -> None:
        self.ptx = ptx
        self.declarations = declarations
        self.lines: list[str] = []

    def emit(self, type_: str, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(instruction if type_ == "void" else f"{name} = {instruction}")
        return f"{type_} {name}"

    def op(self, name: str, left: str, right: str | int) -> str:
        type_ = "i1" if "cmp" in name else type_of(left)
        return self.emit(type_, f"{name} {left}, {str(right).split()[-1]}")

    def cast(self, name: str, value: str, to: str) -> str:
        return value if type_of(value) == to else self.emit(to, f"{name} {value} to {to}")

    def select(self, condition: str, yes: str, no: str) -> str:
        return self.emit(type_of(yes), f"select {condition}, {yes}, {no}")

    def call(self, type_: str, name: str, *values: str) -> str:
        if name not in _IN_PRELUDE:
            pure = "" if name.startswith("llvm.") else " readnone nounwind willreturn"
            self.declarations[name] = f"declare {type_} @{name}({', '.join(map(type_of, values))}){pure}"
        return self.emit(type_, f"call {type_} @{name}({', '.join(values)})")

    def intrinsic(self, name: str, *values: str) -> str:
        type_ = type_of(values[0])
        return self.call(type_, f"llvm.{name}.{FLOAT_SUFFIX.get(type_, type_)}", *values)

    def pack(self, type_: str, values: Sequence[str]) -> str:
        """A struct or array that starts with `values`, and is zero after them."""
        result = f"{type_} zeroinitializer"
        for index, value in enumerate(values):
            result = self.emit(type_, f"insertvalue {result}, {value}, {index}")
        return result
