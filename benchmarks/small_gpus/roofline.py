"""Models the time of a kernel from its machine code. It assumes that no wait shows, so a real GPU is slower."""

import math

from gpus import Gpu
from machine_code import compiled

from keras_dml import layout
from keras_dml.compiler.graph import Instruction
from keras_dml.kernels.ir.nodes import loads, reductions, walk
from keras_dml.kernels.ir.program import THREADS, FusedKernel, Loop, Matmul, Program, nodes_of
from keras_dml.kernels.ir.vectorize import loads_halves

# Both are guesses.
DISPATCH = 5e-6  # In seconds.
_BANDWIDTH = 0.8  # The share of the nominal one that a kernel gets.
_REQUESTS = 16  # The threads whose load or store a unit takes in a cycle.


def matmul_of(each: Instruction) -> Matmul | None:
    first = each.op.program.loops[0] if isinstance(each.op, FusedKernel) else None
    return first if isinstance(first, Matmul) else None


def needs(each: Instruction) -> tuple[int, int]:
    """A kernel's multiplications in matmuls, and the bytes that it must move."""
    if not isinstance(kernel := each.op, FusedKernel):
        call = each.primitive.directml(*each.args, *each.writes)
        operands = [*filter(None, call.inputs), *call.outputs]
        return call.multiplications, sum(layout.span(x.shape, x.strides) * x.dtype.itemsize for x in operands)
    read_too = {x.buffer for x in each.args[1]}
    written = zip(each.writes, kernel.spans[len(each.args[0]) :], strict=True)
    size = sum(size for _, size in kernel.spans) + sum(size for x, (_, size) in written if x.buffer in read_too)
    return kernel.multiplications, size if matmul_of(each) else min(size, _reach(kernel.program))


def _reach(program: Program) -> int:
    """The bytes that a program's loops touch. A lookup or a slice touches less than its view."""
    sizes = [4] * len(program.inputs) + [x.itemsize for x in program.outputs]
    counts: dict[tuple[bool, int], int] = {}
    ends: dict[tuple[bool, int], int] = {}
    for loop in program.loops:
        assert isinstance(loop, Loop)
        for_terms = loop.term_stores
        terms = {*walk(reductions(loop.nodes)), *nodes_of(for_terms)}
        uses = [((False, x.view), x.args[0], x in terms) for x in loads(loop.nodes)]
        for key, index, is_term in [*uses, *(((True, x.view), x.address, x in for_terms) for x in loop.stores)]:
            counts[key] = counts.get(key, 0) + loop.size * (loop.plan.extent if is_term else 1)
            ends[key] = max(ends.get(key, 0), index.max_value + 1)
    return sum(min(count, ends[key]) * sizes[key[1]] for key, count in counts.items())


def _moving(size: float, gpu: Gpu) -> float:
    return size / (gpu.bandwidth * 1e9 * _BANDWIDTH)


def roof(multiplications: int, size: int, gpu: Gpu) -> float:
    """The least seconds that any kernel could take for so much work."""
    return max(multiplications / gpu.rate, _moving(size, gpu))


def _reread(matmul: Matmul, gpu: Gpu, resident: float) -> float:
    """If groups go down the rows first, a left operand that outgrows the cache is fetched for each set of columns.

    If they go across, the same holds for the right operand and the rows.
    """
    b, m, n, k = matmul.sizes
    fast, slow = matmul.blocks[::-1] if matmul.goes_across else matmul.blocks
    itemsize = 2 if loads_halves(matmul.operands[matmul.goes_across]) else 4
    operand = itemsize * k * (n if matmul.goes_across else m)
    return b * operand * (math.ceil(slow / max(resident / fast, 1)) - 1) * (operand > gpu.cache * 1e6)


def limits(each: Instruction, gpu: Gpu) -> dict[str, float]:
    """The seconds for which a kernel of ours keeps each part of the GPU busy. It takes the longest of them."""
    program = each.op.program
    made = compiled(program, gpu)
    counts = made.counts
    size: float = needs(each)[1]
    if matmul := matmul_of(each):
        size += _reread(matmul, gpu, made.groups * gpu.units)
    groups = sum(x.groups for x in program.loops)
    cycles = math.ceil(groups / gpu.units) * THREADS / (gpu.ghz * 1e9)  # Of the busiest unit, for one count.
    return {
        "arithmetic": cycles * counts["slots"] / gpu.lanes,
        "shared memory": cycles * counts["shared"] / gpu.shared,
        "requests": cycles * (counts["loads"] + counts["stores"] + counts["spills"]) / _REQUESTS,
        "memory": _moving(size, gpu),
    }
