"""Asks an instruction's primitive how a shader could compute it."""

from keras_dml.compiler.graph import Instruction
from keras_dml.kernels.ir.program import MAX_VIEW, Matmul
from keras_dml.operands import Role
from keras_dml.primitives.lowering import FUSABLE, Lowering


def _suits_a_shader(each: Instruction) -> bool:
    """Narrow elements are read as words, and written one by one."""
    fits = all(x.dtype in FUSABLE and x.bytes <= 4 * MAX_VIEW for x in each.buffers)
    return fits and len(each.writes) == 1 and each.writes[0].buffer.size <= MAX_VIEW


def as_expressions(each: Instruction) -> Lowering | None:
    """An instruction's fused lowering, or None to leave it to DirectML."""
    if not (each.primitive and each.primitive.fused and _suits_a_shader(each)):
        return None
    (out,) = each.writes
    # Fusion may find that it cannot change narrow elements in place, and by then it is too late to expand.
    if each.expansion and out.dtype.itemsize < 4 and not (out.is_whole() and out.buffer.role is Role.TEMPORARY):
        return None
    return each.primitive.fused(*each.args, out)


def as_matmul(each: Instruction) -> Matmul | None:
    """An instruction as a batch of matmuls, if it is one."""
    if not (each.primitive and each.primitive.matmul and _suits_a_shader(each)):
        return None
    return each.primitive.matmul(*each.args, *each.writes)
