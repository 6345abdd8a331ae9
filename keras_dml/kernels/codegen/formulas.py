"""Each scalar operation in DXIL, with the results that DirectML's operator has for NaN, infinity and zero.

The eager kernels rely on those: a maximum passes over NaN, for one. Conditions are integers, and true unless 0.
"""

import functools
import math
from collections.abc import Callable

from keras_dml.kernels.dxil.bitcode import FLOAT, I32
from keras_dml.kernels.dxil.builder import Scalar
from keras_dml.kernels.ir.nodes import Op

LARGE_DIVISOR = 2.0**126  # The reciprocal of a larger one is subnormal, and so may be zero.
# Their sum is 2 pi. The first three are so short that their products with up to 500,000 turns are exact.
TURN = (*(_parts := (25 / 4, 33 / 1024, 31 / 32768)), math.tau - sum(_parts))
_SIGN = -1 << 31
_INFINITY = 0x7F800000


def _flag(condition: Scalar) -> Scalar:
    return condition.cast("zext", I32)


def _magnitude(x: Scalar) -> Scalar:
    return x.cast("bitcast", I32) & ~_SIGN


def _is_nan(x: Scalar) -> Scalar:
    return _magnitude(x).op("gt", _INFINITY)


def _with_sign(magnitude: Scalar, x: Scalar) -> Scalar:
    return (magnitude.cast("bitcast", I32) | x.cast("bitcast", I32) & _SIGN).cast("bitcast", FLOAT)


def _exp(x: Scalar) -> Scalar:
    return (x * math.log2(math.e)).op("exp2")


def _polynomial(x: Scalar, *coefficients: float) -> Scalar:
    return functools.reduce(lambda total, each: total * x + each, coefficients[1:], x.constant(coefficients[0]))


def _erf(x: Scalar) -> Scalar:
    """Formula 7.1.26 of Abramowitz and Stegun. Near zero, where that cancels, it is the Taylor series."""
    size = x.op("abs")
    square = x * x
    t = x.constant(1) / (size * 0.3275911 + 1)
    tail = _polynomial(t, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592) * t * _exp(square * -1)
    series = [(-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(5, -1, -1)]
    return (x * _polynomial(square, *series)).where(size.op("lt", 0.5), _with_sign(x.constant(1) - tail, x))


def _tanh(x: Scalar) -> Scalar:
    """tanh. A driver's may divide two exponentials, which overflow, and cancel near zero."""
    size = x.op("abs")
    return _with_sign(x.constant(1), x).where(size.op("gt", 10), x.where(size.op("lt", 2**-12), x.op("tanh")))


def _minus_one(like: Scalar) -> Scalar:
    """-1 in a form that a driver cannot see through. It might make 0 of x - x, even for NaN."""
    return (like.shader.group(2) | 0xBF800000).cast("bitcast", FLOAT) if like.is_float else like.constant(-1)


def _round_to_half(x: Scalar) -> Scalar:
    """The nearest float16, or infinity past 65504. A driver may truncate a conversion, or drop a round trip."""
    exponent = (x.cast("bitcast", I32) & _INFINITY).op("max", 127 - 14 << 23).op("min", 127 + 16 << 23)
    large = (exponent + (13 << 23)).cast("bitcast", FLOAT)  # Its last bit is worth as much as the result's.
    return _with_sign((x.op("abs") + large - large) * 2.0**112 * 2.0**-112, x)


def _quotient(a: Scalar, b: Scalar) -> Scalar:
    whole = (rough := a / b).op("round")
    return whole.where((whole * b).op("eq", a), rough)


def _any_quotient(a: Scalar, b: Scalar) -> Scalar:
    scale = b.constant(0.25).where(b.op("abs").op("gt", LARGE_DIVISOR), 1)
    return _quotient(a * scale, b * scale)


def _angle(x: Scalar) -> Scalar:
    turns = (x * (1 / math.tau)).op("round")
    return x.where(turns.op("eq", 0), functools.reduce(lambda rest, part: rest - turns * part, TURN, x))


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    """a % b as in Python. Dividing by 0 or -1 may trap, and Vulkan has no remainder of a negative number."""
    divisor = b.constant(1).where((b + 1).op("below", 2), b)
    rest = a - a / divisor * divisor
    return (rest + b).where(rest.op("ne", 0) & rest.op("xor", b).op("lt", 0), rest)


def _signed_field(bits: int) -> Callable[..., Scalar]:
    return lambda word, part: word.op("shl", part.constant(32 - bits) - part * bits).op("ashr", 32 - bits)


def _plain(name: str) -> Callable[..., Scalar]:
    return lambda x, *others: x.op(name, *others)


def _comparison(name: str) -> Callable[..., Scalar]:
    return lambda a, b: _flag(a.op(name, b))


def _logical(name: str) -> Callable[..., Scalar]:
    return lambda a, b: _flag(a.op("ne", 0)).op(name, _flag(b.op("ne", 0)))


FORMULAS: dict[Op, Callable[..., Scalar]] = {
    **{Op(name): _plain(name) for name in ("add", "mul", "div", "sqrt", "sin", "cos", "round", "floor", "ceil")},
    **{Op(name): _comparison(name) for name in ("eq", "gt", "ge", "lt", "le")},
    **{Op(f"logical_{name}"): _logical(name) for name in ("and", "or", "xor")},
    **{Op(f"bitwise_{name}"): _plain(name) for name in ("and", "or")},
    Op.LOGICAL_NOT: lambda x: _flag(x.op("eq", 0)),
    Op.BITWISE_NOT: lambda x: x.op("xor", -1),
    Op.MAXIMUM: _plain("max"),
    Op.MINIMUM: _plain("min"),
    Op.ABS: _plain("abs"),
    Op.SUB: lambda a, b: a + b * _minus_one(b),
    Op.PRODUCT: _plain("mul"),
    Op.MULTIPLY_ADD: Scalar.times_plus,
    Op.REMAINDER: _remainder,
    Op.WHERE: lambda condition, a, b: a.where(condition.op("ne", 0), b),
    Op.ISNAN: lambda x: _flag(_is_nan(x)),
    Op.ISINF: lambda x: _flag(_magnitude(x).op("eq", _INFINITY)),
    Op.SIGNBIT: lambda x: x.cast("bitcast", I32).op("lshr", 31),
    Op.NEG: lambda x: x * _minus_one(x) + 0,  # As the primitive, it is 0 - x. The kernel for -x is a product.
    Op.SGN: lambda x: (_flag(x.op("gt", 0)) - _flag(x.op("lt", 0))).cast("sitofp", FLOAT),
    Op.EXP: _exp,
    Op.LOG: lambda x: x.op("log2") * math.log(2),
    Op.TANH: _tanh,
    Op.SIGMOID: lambda x: x.constant(1) / (_exp(x * -1) + 1),
    Op.ERF: _erf,
    Op.GELU: lambda x: x * 0.5 * (_erf(x * math.sqrt(0.5)) + 1),
    Op.TO_FLOAT: lambda x: x.cast("sitofp", FLOAT),
    Op.TO_INTEGER: lambda x: x.cast("fptosi", I32),
    Op.ROUND_TO_HALF: _round_to_half,
    Op.OVERFLOWING: lambda x: _with_sign(x.constant(math.inf), x).where(x.op("abs").op("eq", 65504), x),
    Op.QUOTIENT: _quotient,
    Op.ANY_QUOTIENT: _any_quotient,
    Op.ANGLE: _angle,
    Op.BYTE_OF: lambda word, part: word.op("lshr", part * 8) & 0xFF,
    Op.SIGNED_BYTE_OF: _signed_field(8),
    Op.NIBBLE_OF: lambda word, part: word.op("lshr", part * 4) & 0xF,
    Op.SIGNED_NIBBLE_OF: _signed_field(4),
    Op.HALF_OF: lambda word, part: (word.op("lshr", part * 16) & 0xFFFF).from_half_bits(),
    Op.HALVES_TO_WORD: lambda low, max_value: low.to_half_bits() | max_value.to_half_bits() * (1 << 16),
}
