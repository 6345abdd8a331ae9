"""DXIL's operations on numbers."""

from collections.abc import Callable

from .builder import BITS, FLOAT_SUFFIX, Builder, type_of
from .opcodes import DxilOp

# Takes the opcode, the result's type and the operands.
Writer = Callable[[Builder, DxilOp, str, list[str]], str]
WRITERS: dict[DxilOp, Writer] = {}

_INTRINSICS = {
    DxilOp.FABS: "fabs",
    DxilOp.SQRT: "sqrt",
    DxilOp.ROUND_NEAREST_EVEN: "rint",
    DxilOp.ROUND_DOWN: "floor",
    DxilOp.ROUND_UP: "ceil",
    DxilOp.ROUND_TO_ZERO: "trunc",
    DxilOp.REVERSE_BITS: "bitreverse",
    DxilOp.FMAX: "maxnum",
    DxilOp.FMIN: "minnum",
    DxilOp.IMAX: "smax",
    DxilOp.IMIN: "smin",
    DxilOp.UMAX: "umax",
    DxilOp.UMIN: "umin",
    DxilOp.FMAD: "fmuladd",
    DxilOp.FMA: "fma",
}
_LARGEST_ANGLE = "314.25"  # 100 pi, rounded up
_PTX_INSTRUCTIONS = {DxilOp.COS: "cos", DxilOp.SIN: "sin", DxilOp.EXP2: "ex2", DxilOp.LOG2: "lg2"}


def _writes(*ops: DxilOp) -> Callable[[Writer], Writer]:
    def register(writer: Writer) -> Writer:
        WRITERS.update(dict.fromkeys(ops, writer))
        return writer

    return register


def divide(b: Builder, name: str, left: str, right: str) -> str:
    """Division that cannot trap: by zero it gives all ones."""
    type_ = type_of(left)
    zero = b.op("icmp eq", right, 0)
    traps = zero
    if name.startswith("s"):
        overflow = b.op("and", b.op("icmp eq", right, -1), b.op("icmp eq", left, -(1 << BITS[type_] - 1)))
        traps = b.op("or", zero, overflow)
    return b.select(zero, f"{type_} -1", b.op(name, left, b.select(traps, f"{type_} 1", right)))


def divide_as_driver(b: Builder, name: str, left: str, right: str) -> str:
    """Integer division. If strict, a remainder ignores the sign, as on NVIDIA's driver: Vulkan leaves it undefined."""
    result = divide(b, name, left, right)
    return _if_strict(b, divide(b, "urem", left, right), result) if name == "srem" else result


def quotient(b: Builder, left: str, right: str) -> str:
    """The quotient of floats or halves. If strict, it is a product with the reciprocal, which has their type."""
    if b.ptx and type_of(left) == "float":  # As exact as Direct3D demands. No driver spends a subroutine on it.
        return b.call("float", "llvm.nvvm.div.full", left, right)
    reciprocal = b.op("fdiv", f"{type_of(right)} 1.0", right)
    return _if_strict(b, b.op("fmul", left, reciprocal), b.op("fdiv", left, right))


def _if_strict(b: Builder, value: str, otherwise: str) -> str:
    return b.select(b.call("i1", "is_strict", "%thread %t"), value, otherwise)


def to_integer(b: Builder, name: str, value: str, to: str) -> str:
    """`fptosi` or `fptoui`, clamped to the integer's range."""
    if type_of(value) == "half":
        value = b.cast("fpext", value, "float")
    return b.call(to, f"llvm.{name}.sat.{to}.{FLOAT_SUFFIX[type_of(value)]}", value)


def to_half(b: Builder, name: str, value: str) -> str:
    """`fptrunc`, `sitofp` or `uitofp`. Only conversions truncate: arithmetic on halves rounds to nearest."""
    return b.call("half", "cast_to_half", "%thread %t", b.cast(name, value, "float"))


def _to_i32(b: Builder, value: str) -> str:
    return b.cast("trunc" if BITS[type_of(value)] > 32 else "zext", value, "i32")


@_writes(*_INTRINSICS)
def _intrinsic(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    if b.ptx and op == DxilOp.SQRT and result == "float":
        return b.call(result, "llvm.nvvm.sqrt.approx.f", *a)
    return b.intrinsic(_INTRINSICS[op], *a)


@_writes(
    DxilOp.COS,
    DxilOp.SIN,
    DxilOp.TAN,
    DxilOp.ACOS,
    DxilOp.ASIN,
    DxilOp.ATAN,
    DxilOp.COSH,
    DxilOp.SINH,
    DxilOp.TANH,
    DxilOp.EXP2,
    DxilOp.LOG2,
)
def _transcendental(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    """A call of the libm function that has the opcode's name."""
    name = f"{op.name.lower()}f"
    x = b.cast("fpext", a[0], "float")
    if b.ptx:
        name = f"llvm.nvvm.{_PTX_INSTRUCTIONS[op]}.approx.f" if op in _PTX_INSTRUCTIONS else f"__nv_{name}"
    elif op == DxilOp.LOG2:  # libm looks at the bits, and misreads a denormal that the processor takes for zero
        x = b.select(b.op("fcmp oeq", x, "0.0"), "float 0.0", x)
    if op in (
        DxilOp.COS,
        DxilOp.SIN,
        DxilOp.TAN,
    ):  # if strict, an angle for which Direct3D promises nothing counts as zero
        is_large = b.op("fcmp ogt", b.intrinsic("fabs", x), _LARGEST_ANGLE)
        x = _if_strict(b, b.select(is_large, b.op("fmul", x, "0.0"), x), x)
    return b.cast("fptrunc", b.call("float", name, x), result)


@_writes(DxilOp.SATURATE)
def _saturate(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    return b.intrinsic("minnum", b.intrinsic("maxnum", a[0], f"{result} 0.0"), f"{result} 1.0")


@_writes(DxilOp.IS_NAN)
def _is_nan(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    return b.op("fcmp uno", a[0], a[0])


@_writes(DxilOp.IS_INF, DxilOp.IS_FINITE)
def _compare_with_infinity(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    return b.op("fcmp oeq" if op == DxilOp.IS_INF else "fcmp one", b.intrinsic("fabs", a[0]), "0x7FF0000000000000")


@_writes(DxilOp.FRACTION)
def _fraction(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    return b.op("fsub", a[0], b.intrinsic("floor", a[0]))


@_writes(DxilOp.RSQRT)
def _rsqrt(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    return b.op("fdiv", f"{result} 1.0", b.intrinsic("sqrt", a[0]))


@_writes(DxilOp.DOT2, DxilOp.DOT3, DxilOp.DOT4)
def _dot(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    first, *rest = zip(a[: len(a) // 2], a[len(a) // 2 :], strict=True)
    total = b.op("fmul", *first)
    for x, y in rest:
        total = b.intrinsic("fmuladd", x, y, total)
    return total


@_writes(DxilOp.COUNT_BITS)
def _count_bits(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    return _to_i32(b, b.intrinsic("ctpop", a[0]))


@_writes(DxilOp.FIRST_BIT_LOW, DxilOp.FIRST_BIT_HIGH, DxilOp.FIRST_BIT_SIGNED_HIGH)
def _first_bit(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    x = a[0]
    if op == DxilOp.FIRST_BIT_SIGNED_HIGH:
        x = b.op("xor", x, b.op("ashr", x, BITS[type_of(x)] - 1))
    count = b.intrinsic("cttz" if op == DxilOp.FIRST_BIT_LOW else "ctlz", x, "i1 false")
    return b.select(b.op("icmp eq", x, 0), "i32 -1", _to_i32(b, count))


@_writes(DxilOp.IMUL, DxilOp.UMUL)
def _wide_product(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    """A product of twice the width, as the high word and then the low one."""
    left, right = (b.cast("sext" if op == DxilOp.IMUL else "zext", x, "i64") for x in a)
    wide = b.op("mul", left, right)
    return b.pack(result, [_to_i32(b, x) for x in (b.op("lshr", wide, 32), wide)])


@_writes(DxilOp.UDIV)
def _quotient_and_remainder(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    return b.pack(result, [divide(b, name, a[0], a[1]) for name in ("udiv", "urem")])


@_writes(DxilOp.UADD_CARRY)
def _add_with_carry(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    total = b.op("add", a[0], a[1])
    return b.pack(result, [total, b.op("icmp ult", total, a[0])])


@_writes(DxilOp.USUB_BORROW)
def _subtract_with_borrow(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    return b.pack(result, [b.op("sub", a[0], a[1]), b.op("icmp ult", a[0], a[1])])


@_writes(DxilOp.IMAD, DxilOp.UMAD)
def _multiply_add(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    return b.op("add", b.op("mul", a[0], a[1]), a[2])


@_writes(DxilOp.EXTRACT_SIGNED_BITS, DxilOp.EXTRACT_BITS, DxilOp.INSERT_BITS)
def _bit_field(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    width, offset = (b.op("and", x, 31) for x in a[:2])
    mask = b.op("sub", b.op("shl", "i32 1", width), 1)
    if op == DxilOp.INSERT_BITS:
        mask = b.op("shl", mask, offset)
        return b.op("or", b.op("and", b.op("shl", a[2], offset), mask), b.op("and", a[3], b.op("xor", mask, -1)))
    if op == DxilOp.EXTRACT_BITS:
        return b.op("and", b.op("lshr", a[2], offset), mask)
    field = b.op("and", b.op("ashr", a[2], offset), mask)
    sign = b.op("xor", mask, b.op("lshr", mask, 1))
    return b.op("sub", b.op("xor", field, sign), sign)


@_writes(DxilOp.MAKE_DOUBLE)
def _make_double(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    low, high = (b.cast("zext", x, "i64") for x in a)
    return b.cast("bitcast", b.op("or", low, b.op("shl", high, 32)), "double")


@_writes(DxilOp.SPLIT_DOUBLE)
def _split_double(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    wide = b.cast("bitcast", a[0], "i64")
    return b.pack(result, [_to_i32(b, x) for x in (wide, b.op("lshr", wide, 32))])


@_writes(*(op for op in DxilOp if op.name.startswith("BITCAST_")))
def _bitcast(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    return b.cast("bitcast", a[0], result)


@_writes(DxilOp.F32_TO_F16)
def _to_half_bits(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    return _to_i32(b, b.cast("bitcast", b.call("half", "to_half", "%thread %t", a[0]), "i16"))


@_writes(DxilOp.F16_TO_F32)
def _from_half_bits(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    return b.cast("fpext", b.cast("bitcast", b.cast("trunc", a[0], "i16"), "half"), "float")


@_writes(DxilOp.DOUBLE_TO_FLOAT)
def _double_to_float(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    return b.cast("fptrunc", a[0], "float")


@_writes(DxilOp.DOUBLE_TO_SINT32, DxilOp.DOUBLE_TO_UINT32)
def _double_to_integer(b: Builder, op: DxilOp, result: str, a: list[str]) -> str:
    return to_integer(b, "fptosi" if op == DxilOp.DOUBLE_TO_SINT32 else "fptoui", a[0], "i32")
