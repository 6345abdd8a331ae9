"""Writes a graph as the lines of one Python function that calls the native kernels directly."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

from keras_dml import layout, torch_compat
from keras_dml.compiler.graph import Buffer, Graph, Instruction, Operand, Role, substitute
from keras_dml.compiler.passes import simplify
from keras_dml.runtime import pool
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers

Caller = Callable[[Any], Callable[..., Any]]  # Gives the function that runs a primitive.
_TOLD = 128 << 20  # The pool hears of this many bytes at a time.


def _is_packed(x: Operand, shape: layout.Shape) -> bool:
    return x.shape == shape and x.strides == layout.packed(shape)


class Source:
    """Whatever is the same in every replay is made now, and becomes a global in `scope`. The last line returns."""

    def __init__(self, graph: Graph, caller: Caller) -> None:
        self._caller = caller
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {}
        self._fixed: dict[Any, str] = {}
        self._views: dict[Buffer, dict[Operand, str]] = collections.defaultdict(dict)
        self._count = self._allocated = 0
        self.calls: dict[int, tuple[Any, Sequence[Any], dict[str, Any]]] = {}  # By line number, for errors.
        self.parameters, last = [self.local(operand) for operand in graph.inputs], graph.last_uses()
        for at, each in enumerate(graph.instructions):
            self.instruction(each)
            for buffer in each.buffers:
                if last[buffer] == at and buffer.role is Role.TEMPORARY:
                    self.lines.append(f"del {', '.join(self._views.pop(buffer).values())}")
                    self._tell_pool(buffer)
        self.lines.append(f"return {self.text(graph.outputs)}")

    def _tell_pool(self, freed: Buffer) -> None:
        self._allocated += freed.bytes
        if self._allocated > _TOLD:
            self.lines.append(f"{self._global(pool, lambda: pool.count)}{self.text((self._allocated, freed.device))}")
            self._allocated = 0

    def _global(self, key: Any, make: Callable[[], Any]) -> str:
        if key not in self._fixed:
            self._fixed[key] = f"g{len(self._fixed)}"
            self.scope[self._fixed[key]] = make()
        return self._fixed[key]

    def local(self, operand: Operand) -> str:
        self._count += 1
        self._views[operand.buffer][operand] = f"t{self._count}"
        return f"t{self._count}"

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        listed = [*map(self.text, args), *(f"{name}={self.text(value)}" for name, value in kwargs.items())]
        self.calls[len(self.lines) + 2] = (op, args, kwargs)
        return f"{self._global(op, lambda: self._caller(op))}({', '.join(listed)})"

    def text(self, value: Any) -> str:
        if isinstance(value, Operand):
            return self._view(value)
        if isinstance(value, (list, tuple)):
            return f"({''.join(f'{self.text(item)}, ' for item in value)})"
        if value is None or isinstance(value, int):
            return repr(value)
        return self._global((type(value), repr(value)), lambda: value)

    def _view(self, operand: Operand) -> str:
        buffer, views = operand.buffer, self._views[operand.buffer]
        if buffer.role is Role.SCRATCH:
            name = self._global(buffer, lambda: buffers.empty((buffer.size,), buffer.dtype, buffer.device))
            return self._global(operand, lambda: operand.of(self.scope[name]))
        if (tensor := buffer.tensor) is not None:
            return self._global(operand, lambda: operand.of(tensor))
        if not views:
            whole = operand if operand.is_whole() else buffer.flat
            options = {"dtype": buffer.dtype, "device": buffer.device}
            self.lines.append(f"{self.local(whole)} = {self.call(aten.empty_strided.default, whole[1:], options)}")
        if operand not in views:
            base = next(iter(views))
            if all(_is_packed(x, x.shape) for x in (base, operand)) and math.prod(base.shape) == math.prod(
                operand.shape
            ):
                view = self.call(aten.view.default, (base, operand.shape), {})
            else:
                view = self.call(aten._reshape_alias.default, (base, *operand[1:]), {})
            self.lines.append(f"{self.local(operand)} = {view}")
        return views[operand]

    def _in_known_shape(self, each: Instruction) -> Instruction:
        """An elementwise operator takes its operands in any shape, and a view takes time to make."""
        used, shape = (*each.reads, *each.writes), each.writes[0].shape
        if each.op not in simplify.ELEMENTWISE or math.prod(shape) == 1:
            return each
        if not all(_is_packed(x, shape) or not any(x.strides) for x in used):
            return each
        known = (view for x in used if any(x.strides) for view in self._views.get(x.buffer, ()))
        fitting = (x.shape for x in known if _is_packed(x, x.shape) and math.prod(x.shape) == math.prod(shape))
        other = next((other for other in fitting if 0 < len(other) <= layout.MAX_RANK), shape)

        def reshaped(x: Operand) -> Operand:
            return Operand(x.buffer, other, layout.packed(other)) if any(x.strides) else Operand(x.buffer, (), ())

        return each if other == shape else Instruction(each.op, *substitute(reshaped, (each.args, each.kwargs)))

    def instruction(self, each: Instruction) -> None:
        each = self._in_known_shape(each)
        call = self.call(each.op, each.args, each.kwargs)
        if len(torch_compat.schema(each.op).returns) == 1 and each.results and each.results[0]:
            call = f"{self.local(each.results[0])} = {call}"
        elif each.results:
            targets = "".join(f"{self.local(result) if result else '_'}, " for result in each.results)
            call = f"{targets}= [x for x in {call} if x is not None]"
        self.lines.append(call)
