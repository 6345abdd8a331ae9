"""A matmul's sums in float16 arithmetic, of which a driver packs two operations into one instruction.

Only the terms of one slice are added in float16, and the slices in float32. The operands are scaled up, so that small
products keep their digits. If anything overflows for that, or is not finite, the group starts again in float32.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence

from keras_dml.kernels.codegen.slices import Slices
from keras_dml.kernels.dxil.bitcode import FLOAT, HALF, I32, Value
from keras_dml.kernels.dxil.builder import Scalar, Shader, Size
from keras_dml.kernels.ir.program import Matmul

_EXPONENT = 0x7F800000


def totals(shader: Shader, slices: Slices, matmul: Matmul) -> list[Scalar]:
    """One thread's sums, as floats."""
    assert matmul.packed
    zero = shader.thread().constant(0)
    factor = zero.constant(Size(matmul.packed.scale, "scale")).cast("sitofp", FLOAT)
    scale = factor.cast("fptrunc", HALF)

    def factors(depth: int) -> Iterable[tuple[Scalar, ...]]:
        """Those of two neighbouring terms, for each result. Both halves of a word then stay where they are."""
        both = (slices.pairs(slices.starts(zero.constant(depth + x))) for x in (0, 1))
        return itertools.chain.from_iterable(zip(*both, strict=True))

    def advance(turn: Scalar, *sums: Scalar) -> list[Scalar]:
        shares = slices.fetch(turn + 1)
        parts = [a * b for a, b in factors(0)]
        for depth in range(2, matmul.tile.depth, 2):  # Not all drivers pack what a loop carries.
            parts = [a.times_plus(b, x) for (a, b), x in zip(factors(depth), parts, strict=True)]
        found = [
            x + (even + odd).cast("fpext", FLOAT) for x, even, odd in zip(sums, parts[::2], parts[1::2], strict=True)
        ]
        shader.barrier()
        slices.stash(shares, scale)
        return found

    def again(turn: Scalar, *sums: Scalar) -> list[Scalar]:
        slices.stash(slices.fetch(turn))
        found = slices.add_singly(sums)
        shader.barrier()
        return found

    flag = shader.shared(I32, 1)
    with shader.when(shader.thread().op("eq", 0)):
        shader.write(flag, zero, zero)
    slices.stash(slices.fetch(zero), scale)
    scaled = shader.repeat(Size(slices.count, "slices"), advance, [shader.number(0, FLOAT)] * slices.results)
    repeats = _any_overflows(shader, flag, scaled) * Size(slices.count * matmul.packed.is_guarded, "repeats")
    is_kept = repeats.op("eq", 0)
    inverse = _inverse_square(factor)
    return shader.repeat(repeats, again, [(x * inverse).where(is_kept, 0) for x in scaled])


def _any_overflows(shader: Shader, flag: Value, sums: Sequence[Scalar]) -> Scalar:
    """1 if a sum of any thread in the group is not finite. `flag` is a word of shared memory that holds 0."""
    bits = functools.reduce(Scalar.__add__, sums).cast("bitcast", I32)
    with shader.when((bits & _EXPONENT).op("eq", _EXPONENT)):
        shader.write(flag, bits.constant(0), bits.constant(1))
    shader.barrier()
    return shader.read(flag, bits.constant(0))


def _inverse_square(power: Scalar) -> Scalar:
    """Of a power of two, by its bits: a driver's division need not be exact."""
    bits = (power * power).cast("bitcast", I32)
    return (bits.constant(254 << 23) - bits).cast("bitcast", FLOAT)
