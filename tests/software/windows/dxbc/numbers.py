"""The instructions that compute each component from the same component of their sources."""

from collections.abc import Callable
from typing import NamedTuple

from keras_dml.software.compiler import arithmetic
from keras_dml.software.compiler.builder import Builder, type_of
from keras_dml.software.compiler.opcodes import DxilOp

Compute = Callable[..., "str | list[str]"]  # takes a Builder and the sources; gives one value for each destination
INTEGER, FLOAT, DOUBLE = "i32", "float", "double"


class Operation(NamedTuple):
    compute: Compute
    sources: tuple[str, ...]
    gives_double: bool = False


def _llvm(name: str) -> Compute:
    return lambda b, left, right: b.op(name, left, right)


def _dxil(op: DxilOp, result: str | None = None) -> Compute:
    return lambda b, *a: arithmetic.WRITERS[op](b, op, result or type_of(a[0]), list(a))


def _pair(op: DxilOp, second: str = INTEGER) -> Compute:
    def compute(b: Builder, *a: str) -> list[str]:
        pair = arithmetic.WRITERS[op](b, op, f"{{i32,{second}}}", list(a))
        carry = b.emit(second, f"extractvalue {pair}, 1")
        return [b.emit(INTEGER, f"extractvalue {pair}, 0"), b.cast("zext", carry, INTEGER)]

    return compute


def _cast(name: str, to: str) -> Compute:
    return lambda b, x: b.cast(name, x, to)


def _to_integer(name: str) -> Compute:
    return lambda b, x: arithmetic.to_integer(b, name, x, INTEGER)


def _shift(name: str) -> Compute:
    return lambda b, x, amount: b.op(name, x, b.op("and", amount, 31))


def _choose(b: Builder, condition: str, yes: str, no: str) -> str:
    return b.select(b.op("icmp ne", condition, 0), yes, no)


def _group(sources: tuple[str, ...], computes: dict[str, Compute], gives_double: bool = False) -> dict[str, Operation]:
    return {name: Operation(compute, sources, gives_double) for name, compute in computes.items()}


def _for_reals(prefix: str, type_: str) -> dict[str, Operation]:
    """What floats and doubles both have."""
    double = type_ == DOUBLE
    unary: dict[str, Compute] = {"mov": lambda b, x: x, "rcp": lambda b, x: b.op("fdiv", f"{type_} 1.0", x)}
    binary = {"add": _llvm("fadd"), "mul": _llvm("fmul"), "div": _llvm("fdiv") if double else arithmetic.quotient}
    extremes = {"max": _dxil(DxilOp.FMAX), "min": _dxil(DxilOp.FMIN)}
    tests = {"eq": _llvm("fcmp oeq"), "ne": _llvm("fcmp une"), "lt": _llvm("fcmp olt"), "ge": _llvm("fcmp oge")}
    operations = {
        **_group((type_,), unary, double),
        **_group((type_, type_), binary | extremes, double),
        **_group((type_, type_), tests),
        "movc": Operation(_choose, (INTEGER, type_, type_), double),
    }
    return {prefix + name: operation for name, operation in operations.items()}


_OF_A_FLOAT: dict[str, Compute] = {
    "exp": _dxil(DxilOp.EXP2),
    "log": _dxil(DxilOp.LOG2),
    "frc": _dxil(DxilOp.FRACTION),
    "sqrt": _dxil(DxilOp.SQRT),
    "rsq": _dxil(DxilOp.RSQRT),
    "round_ne": _dxil(DxilOp.ROUND_NEAREST_EVEN),
    "round_ni": _dxil(DxilOp.ROUND_DOWN),
    "round_pi": _dxil(DxilOp.ROUND_UP),
    "round_z": _dxil(DxilOp.ROUND_TO_ZERO),
    "sincos": lambda b, x: [_dxil(op)(b, x) for op in (DxilOp.SIN, DxilOp.COS)],  # type: ignore[misc]
    "ftoi": _to_integer("fptosi"),
    "ftou": _to_integer("fptoui"),
    "f32tof16": _dxil(DxilOp.F32_TO_F16),
}
_OF_AN_INTEGER: dict[str, Compute] = {
    "ineg": lambda b, x: b.op("sub", "i32 0", x),
    "not": lambda b, x: b.op("xor", x, -1),
    "itof": _cast("sitofp", FLOAT),
    "utof": _cast("uitofp", FLOAT),
    "f16tof32": _dxil(DxilOp.F16_TO_F32),
    "countbits": _dxil(DxilOp.COUNT_BITS),
    "firstbit_hi": _dxil(DxilOp.FIRST_BIT_HIGH),
    "firstbit_lo": _dxil(DxilOp.FIRST_BIT_LOW),
    "firstbit_shi": _dxil(DxilOp.FIRST_BIT_SIGNED_HIGH),
    "bfrev": _dxil(DxilOp.REVERSE_BITS),
}
_OF_TWO_INTEGERS: dict[str, Compute] = {
    "iadd": _llvm("add"),
    "and": _llvm("and"),
    "or": _llvm("or"),
    "xor": _llvm("xor"),
    "ieq": _llvm("icmp eq"),
    "ine": _llvm("icmp ne"),
    "ilt": _llvm("icmp slt"),
    "ige": _llvm("icmp sge"),
    "ult": _llvm("icmp ult"),
    "uge": _llvm("icmp uge"),
    "ishl": _shift("shl"),
    "ishr": _shift("ashr"),
    "ushr": _shift("lshr"),
    "imax": _dxil(DxilOp.IMAX),
    "imin": _dxil(DxilOp.IMIN),
    "umax": _dxil(DxilOp.UMAX),
    "umin": _dxil(DxilOp.UMIN),
    "imul": _pair(DxilOp.IMUL),
    "umul": _pair(DxilOp.UMUL),
    "udiv": _pair(DxilOp.UDIV),
    "uaddc": _pair(DxilOp.UADD_CARRY, "i1"),
    "usubb": _pair(DxilOp.USUB_BORROW, "i1"),
}
_OF_THREE_INTEGERS: dict[str, Compute] = {
    "imad": _dxil(DxilOp.IMAD),
    "umad": _dxil(DxilOp.UMAD),
    "ubfe": _dxil(DxilOp.EXTRACT_BITS),
    "ibfe": _dxil(DxilOp.EXTRACT_SIGNED_BITS),
    "swapc": lambda b, condition, x, y: [_choose(b, condition, y, x), _choose(b, condition, x, y)],
}
_OF_A_DOUBLE = {"dtof": _cast("fptrunc", FLOAT), "dtoi": _to_integer("fptosi"), "dtou": _to_integer("fptoui")}

OPERATIONS = {
    **_for_reals("", FLOAT),
    **_for_reals("d", DOUBLE),
    **_group((FLOAT,), _OF_A_FLOAT),
    **_group((INTEGER,), _OF_AN_INTEGER),
    **_group((INTEGER,) * 2, _OF_TWO_INTEGERS),
    **_group((INTEGER,) * 3, _OF_THREE_INTEGERS),
    **_group((DOUBLE,), _OF_A_DOUBLE),
    **_group((INTEGER,), {"itod": _cast("sitofp", DOUBLE), "utod": _cast("uitofp", DOUBLE)}, gives_double=True),
    "ftod": Operation(_cast("fpext", DOUBLE), (FLOAT,), gives_double=True),
    "mad": Operation(_dxil(DxilOp.FMAD), (FLOAT,) * 3),
    "dfma": Operation(_dxil(DxilOp.FMA), (DOUBLE,) * 3, gives_double=True),
    "bfi": Operation(_dxil(DxilOp.INSERT_BITS), (INTEGER,) * 4),
}
