"""Runs a graph as Python source. A line that ran out of memory is tried again, and any other failure is explained."""

import functools
from collections.abc import Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from keras_dml.compiler.executors.python_source import Caller, Source
from keras_dml.compiler.graph import Graph, operands, substitute
from keras_dml.compiler.passes import memory_plan
from keras_dml.compiler.verifier import verify
from keras_dml.runtime import bindings, errors, native, recovery
from keras_dml.runtime.adapters import LOCK

Call = tuple[Any, Sequence[Any], dict[str, Any]]
_FILE, _FIRST_LINE = "<recorded step>", 2


class PythonReplay:
    """An executor that makes one Python call for each instruction."""

    name = "python"

    def __init__(self, graph: Graph, caller: Caller | None = None) -> None:
        with native.below_autograd():
            source = Source(verify(memory_plan.plan_memory(graph)), caller or bindings.caller)
        self.costs = len(graph.instructions), int(memory_plan.live_bytes(graph, graph.last_uses()).max())
        header = f"def step({', '.join(source.parameters)}):"
        exec(compile("\n    ".join([header, *source.lines]), _FILE, "exec"), source.scope)
        self._function, self._scope, self._calls = source.scope.pop("step"), source.scope, source.calls
        self._rest = functools.lru_cache(8)(functools.partial(_rest, source.lines))

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if recovery.lost:
            recovery.refuse_if_lost(map(_device, self._calls.values()), "a recorded step", inputs)
        with LOCK, native.below_autograd():
            return self._run(inputs)

    def _run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        values: dict[str, Any] = {}
        line = tries = 0
        while True:
            try:
                with bindings.bypassing():
                    if not line:
                        return self._function(*inputs)
                    exec(self._rest(line), self._scope, values)
                return values["results"]
            except recovery.NATIVE_ERRORS as error:
                trace: Any = error.__traceback__.tb_next  # type: ignore[union-attr]
                if not line:  # The step's tensors move out of its frame, so that its later lines can free them.
                    values = dict(trace.tb_frame.f_locals)
                    trace.tb_frame.f_locals.clear()
                    trace.tb_frame.clear()
                line, tries = trace.tb_lineno, tries + 1 if trace.tb_lineno == line else 1
                del trace
                op, *arguments = call = self._calls[line]
                args, kwargs = substitute(
                    lambda x: torch.empty(x.shape, dtype=x.buffer.dtype, device="meta"), arguments
                )
                recovery.prepare_retry(error, tries, op, args, kwargs, _device(call))


def _device(call: Call) -> torch.device | None:
    _, args, kwargs = call
    return next((operand.buffer.device for operand in operands((args, kwargs))), errors.adapter_of(args, kwargs))


def _rest(lines: list[str], start: int) -> CodeType:
    """The step from one line on, with the same line numbers."""
    body = [*lines[start - _FIRST_LINE : -1], lines[-1].replace("return", "results =", 1)]
    return compile("\n" * (start - 1) + "\n".join(body), _FILE, "exec")
