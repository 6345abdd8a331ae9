"""Parts a primitive whose elements share some work, such as a row's sum, into steps that have definitions."""

import math
from collections.abc import Hashable
from typing import Any

import torch

from keras_dml import layout
from keras_dml.compiler.graph import Buffer, Graph, Instruction, Operand, Role
from keras_dml.compiler.passes.fusion import recognizing, windows
from keras_dml.compiler.passes.fusion.definitions import define
from keras_dml.compiler.passes.simplify import drop_dead
from keras_dml.runtime.native import aten


def decompose(graph: Graph) -> Graph:
    kept: list[Instruction] = []
    narrowed: dict[Buffer, Buffer] = {}
    known: dict[Buffer, dict[Hashable, Operand]] = {}  # The places of a buffer's maxima, until it changes.
    sources: dict[Buffer, Buffer] = {}  # For a buffer of pooling keys, the one whose elements are in the same order.
    for each in recognizing.recognize(graph).instructions:
        each, steps = each.renamed(narrowed), _Steps(known, sources)
        if each.op in _RULES:
            _RULES[each.op](steps, *each.given, *each.writes)
        if steps.made and all(map(define, steps.made)):
            kept += steps.made
            narrowed |= steps.narrowed
            for buffer, key, places in steps.found:
                known.setdefault(buffer, {})[key] = places
        else:
            kept.append(each)
        for x in each.writes:
            known.pop(x.buffer, None)
            sources = {keys: source for keys, source in sources.items() if x.buffer not in (keys, source)}
        sources |= _kept_order(each)
    return drop_dead(graph._replace(instructions=kept))


def _kept_order(each: Instruction) -> dict[Buffer, Buffer]:
    """The eager kernel pools a leaky ReLU of its input, which our own search for maxima can do without."""
    if each.op is not aten.leaky_relu.out:
        return {}
    x, slope = each.given
    (out,) = each.writes
    is_whole = x[1:] == out[1:] and out.elements == out.buffer.size and x.buffer is not out.buffer
    return {out.buffer: x.buffer} if is_whole and slope > 0 else {}


class _Steps:
    """Those that may take one instruction's place."""

    def __init__(self, known: dict[Buffer, dict[Hashable, Operand]], sources: dict[Buffer, Buffer]) -> None:
        self._known = known
        self._sources = sources
        self.made: list[Instruction] = []
        self.found: list[tuple[Buffer, Hashable, Operand]] = []
        self.narrowed: dict[Buffer, Buffer] = {}

    def add(self, op: Any, *args: Any, out: Operand | None = None) -> Operand:
        out = out or _new(args[0], args[0].shape)
        self.made.append(Instruction(op, args, {"out": out}))
        return out

    def places(self, x: Operand, pooled: Operand, *window: Any) -> Operand:
        x = x._replace(buffer=self._sources.get(x.buffer, x.buffer))
        key = repr((x[1:], window))
        if not (places := self._known.get(x.buffer, {}).get(key)):
            places = self.add(windows.PLACES, x, *window, out=_new(x, pooled.shape, torch.int32))
            self.found.append((x.buffer, key, places))
        return places


def _new(like: Operand, shape: layout.Shape, dtype: torch.dtype | None = None) -> Operand:
    buffer = Buffer(Role.TEMPORARY, dtype or like.buffer.dtype, like.buffer.device, math.prod(shape))
    return Operand(buffer, shape, layout.packed(shape))


def _softmax_parts(steps: _Steps, rows: Operand) -> tuple[Operand, Operand, Operand]:
    """The rows less their maxima, the exponentials of those, and their sums."""
    column = (rows.shape[0], 1)
    largest = steps.add(aten.amax.out, rows, [1], True, out=_new(rows, column))
    shifted = steps.add(aten.add.out, rows, steps.add(aten.neg.out, largest))
    powers = steps.add(aten.exp.out, shifted)
    return shifted, powers, steps.add(aten.sum.IntList_out, powers, [1], True, out=_new(rows, column))


def _softmax(steps: _Steps, rows: Operand, dim: int, half_to_float: bool, out: Operand) -> None:
    steps.add(aten.div.out, *_softmax_parts(steps, rows)[1:], out=out)


def _log_softmax(steps: _Steps, rows: Operand, dim: int, half_to_float: bool, out: Operand) -> None:
    shifted, _, totals = _softmax_parts(steps, rows)
    steps.add(aten.add.out, shifted, steps.add(aten.neg.out, steps.add(aten.log.out, totals)), out=out)


def _max_pool(steps: _Steps, x: Operand, size: Any, stride: Any, padding: Any, *rest: Any) -> None:
    """The eager kernel only narrows the indices, so they can be narrow from the start."""
    *_, values, wide = rest
    places = steps.places(x, values, size, stride, padding)
    steps.narrowed[wide.buffer] = places.buffer
    flat = [each._replace(shape=(each.elements,), strides=(1,)) for each in (x, places, values)]
    steps.add(aten.index_select.out, flat[0], 0, flat[1], out=flat[2])


def _max_pool_gradient(steps: _Steps, grad: Operand, x: Operand, *rest: Any) -> None:
    window, out = rest[:3], rest[-1]
    steps.add(windows.ROUTED, grad, steps.places(x, grad, *window), *window, out=out)


_RULES: dict[Any, Any] = {
    aten._softmax.out: _softmax,
    aten._log_softmax.out: _log_softmax,
    aten.max_pool2d_with_indices.out: _max_pool,
    aten.max_pool2d_with_indices_backward.grad_input: _max_pool_gradient,
}
