"""The primitives that replace one slice of a tensor, at a place that is known only on the device."""

from keras_dml.kernels.ir import expressions
from keras_dml.kernels.ir.expressions import apply
from keras_dml.kernels.ir.nodes import Node, Op
from keras_dml.operands import Operand
from keras_dml.primitives.base import Primitive
from keras_dml.primitives.lowering import At, Lowering, Output, Read, address, each_element, load

UPDATE = "update_slice"  # The one that gives a new tensor. `ops.scattering` declares it.


def update_fused(x: Operand, dim: int, index: Operand, source: Operand, places: Operand, out: Operand) -> Lowering:
    """`places` counts along the axis."""

    def value(read: Read, at: At) -> Node:
        is_chosen = apply(Op.EQ, read(places, at[dim : dim + 1]), read(index, at[:1]))
        return apply(Op.WHERE, is_chosen, read(source, at), read(x, at))

    return each_element(out, value, 4)


def _store_fused(source: Operand, dim: int, index: Operand, gate: Operand | None, out: Operand) -> Lowering:
    def place(read: Read, at: At) -> Node:
        return address(out, [*at[:dim], expressions.position(read(index, at[:1]), out.shape[dim]), *at[dim + 1 :]])

    def value(read: Read, at: At) -> Node:
        new = read(source, at)
        return apply(Op.WHERE, read(gate, at[:1]), new, load(out.buffer, place(read, at))) if gate else new

    visits = [source.elements, None, *[None] * bool(gate)]  # Those two are read before any thread writes.
    return Lowering([Output(out._replace(shape=source.shape), value, place)], visits)


# The one that works in place, if a gate is open. Only a pass makes it, and it is always fused.
store = Primitive("store_slice", fused=_store_fused)
