"""Traces a step without running its kernels, so that they can run as a whole, from a list."""

import contextlib
import dataclasses
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keras_dml import layout, torch_compat
from keras_dml.compiler import evaluation
from keras_dml.compiler.executable import Executable
from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.record import border
from keras_dml.compiler.record.gradients import get_grad, set_grad
from keras_dml.compiler.record.tape import Tape
from keras_dml.d3d12 import Refused
from keras_dml.engines.base import LOCK
from keras_dml.operands import Buffer, Operand, Role
from keras_dml.primitives import movement, pointwise
from keras_dml.primitives.base import Primitive
from keras_dml.runtime import errors, native
from keras_dml.tensors import buffers, sharing, wrappers
from keras_dml.torch_compat import OpOverload

RunOnce = Callable[[Graph], Sequence[Tensor]]  # It is given a graph that has no inputs.
_Values = dict[Buffer, Tensor]
_NOT_RUN = "If your code keeps anything from its first batch, make the model anew: that may not have been computed."


class _Gradient(NamedTuple):
    """A gradient that has been taken off its tensor while the step runs."""

    tensor: Tensor
    operand: Operand
    references: list[weakref.ref[Tensor]]  # To the gradient, and to the plain tensor for which that may stand.

    def put_back(self, values: _Values) -> None:
        grad = next((x for each in self.references if (x := each()) is not None), None)
        if grad is None and (grad := values.get(self.operand.buffer)) is not None:
            is_same = (grad.shape, grad.stride()) == self.operand.layout[:2]
            grad = grad if is_same else evaluation.view(self.operand, wrappers.root(grad))
        set_grad(self.tensor, grad)


class _Collector:
    """Keeps the garbage collector from the tensors of pending steps.

    One that only a cycle and torch's C++ refer to would lose its weak references and live on, never to be computed.
    """

    def __init__(self) -> None:
        self._was_enabled = False
        self._held: list[object] = []

    def stop(self) -> None:
        if self not in gc.callbacks:
            self._was_enabled = gc.isenabled()
            gc.callbacks.append(self)
            gc.disable()

    def resume(self) -> None:
        if self._was_enabled:
            gc.enable()
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self)
        self._held = []

    def __call__(self, phase: str, _: object) -> None:
        """Hold them during a collection that is asked for."""
        self._held = [x.living() for x in list(native.lazy) if isinstance(x, LazyTape)] if phase == "start" else []


_collector = _Collector()


class LazyTape(Tape):
    """A tape whose kernels wait until the step is over, or until something needs their results.

    In that case they run, and the step goes on as on any tape. Python runs once either way.
    """

    def __init__(
        self, run_once: RunOnce, is_gated: bool = False, makes_state: bool = False, has_user_code: bool = False
    ) -> None:
        """A step that `makes_state`, as a first one does, may keep any tensor that it writes in place."""
        super().__init__(is_gated)
        self.is_pending = True
        self._run_once = run_once
        self._makes_state = makes_state
        self._has_user_code = has_user_code
        self._new_state: set[Buffer] = set()
        self._inputs: dict[Buffer, Tensor] = {}
        self._regions: dict[Buffer, tuple[int, int]] = {}  # Where the state and the inputs are.
        self._placeholders = self.views.placeholders(_calling(weakref.WeakMethod(self.run_pending)))

    def begin(self) -> None:
        """Start to watch what else the process does. `finish`, `run_by` or `abandon` must follow."""
        with LOCK:
            if not native.lazy:
                _collector.stop()
            native.lazy.append(self)

    def _new(self, tensor: Tensor, role: Role, held: Tensor | None = None) -> Operand:
        kept = self.views.keep(tensor) if role is Role.INPUT and self.is_pending else None
        operand = super()._new(tensor, role, held)
        if kept is not None:
            self._inputs[operand.buffer] = kept
        return operand

    def run(self, op: OpOverload, args: tuple, kwargs: dict) -> Any:
        with LOCK:  # Another thread may need its results at any time.
            return super().run(op, args, kwargs)

    def run_expansion(self, name: str, args: tuple, kwargs: dict) -> Tensor:
        with LOCK:
            return super().run_expansion(name, args, kwargs)

    def _execute(self, primitive: Primitive, args: tuple, kwargs: dict) -> Any:
        if not self.is_pending:
            return super()._execute(primitive, args, kwargs)
        with native.unrecorded(), torch_compat.no_dispatch_modes():
            if primitive is movement.restride:
                return native.run_kernel(native.aten._reshape_alias.default, args, kwargs)
            if primitive is movement.empty:
                return self._placeholders.make(*args, **kwargs)
        if not primitive.result:
            outs = [kwargs[name] for name in primitive.out_names] or args[1:2]
            return tuple(outs) if len(outs) > 1 else outs[0]
        shape, dtype = primitive.result(*self._operands(args))
        buffers.require_fit(shape, dtype, args[0].device)
        result = self._execute(
            movement.empty, (shape, layout.packed(shape)), {"dtype": dtype, "device": args[0].device}
        )
        return (result, None, None) if primitive is pointwise.batch_norm else result

    def will_gate(self, tensor: Tensor) -> bool:
        if not self.is_pending or not self._is_gated or isinstance(tensor, wrappers.HostTensor):
            return False
        if self._makes_state:
            self._new_state.add(self.buffer_of(wrappers.root(self.views.unwrapped(tensor))))
        return True

    def _is_state(self, x: Tensor) -> bool:
        return super()._is_state(x) or self.buffer_of(x) in self._new_state

    def refuse(self, reason: str) -> None:
        """It may lose track of the step from here on, so the kernels must run."""
        super().refuse(reason)
        self.run_pending()

    def concerns(self, x: Tensor) -> bool:
        """Whether its kernels use a tensor's memory. Another name for the state is told by where that is."""
        for each in (x, torch_compat.base_of(x)):
            if found := self._buffers.get(id(self.tracking.owner(each))):
                return not found[1].is_constant
        try:
            lasting = {buffer: buffer.tensor for buffer in list(self._owners)} | self._inputs
            for buffer in lasting.keys() - self._regions.keys():
                self._regions[buffer] = sharing.region(lasting[buffer])[:2]  # type: ignore[arg-type]
            return sharing.has_buffer(x) and sharing.region(x)[:2] in list(self._regions.values())
        except Refused:  # It cannot be told.
            return True

    def living(self) -> dict[Buffer, list[object]]:
        """The owners of the temporaries that something still refers to."""
        found: dict[Buffer, list[object]] = {}
        for reference, buffer in list(self._buffers.values()):
            if buffer.role is Role.TEMPORARY and (owner := reference()) is not None:
                found.setdefault(buffer, []).append(owner)
        return found

    def run_pending(self) -> None:
        """Run the kernels so far, if they have not run."""
        self._settle(functools.partial(self._run, self.instructions))

    def finish(self) -> None:
        """The same, once the step has ended."""
        self._settle(functools.partial(self._run, self.instructions), is_over=True)

    def run_by(self, executable: Executable, graph: Graph) -> bool:
        """Run the whole step by what has been made of its graph. Gives false if that lacks something which lives on."""
        self._gates.clear()

        def run(*_: object) -> _Values:
            outputs = executable([self._inputs[x.buffer] for x in graph.inputs])
            return {x.buffer: tensor for x, tensor in zip(graph.outputs, outputs, strict=True)}

        with LOCK:
            kept = self.living().keys() & self._written
            fits = self.is_pending and kept <= {x.buffer for x in graph.outputs}
            if fits:
                self._settle(run, is_over=True)
            return fits

    def abandon(self) -> None:
        """Drop the step's kernels, except those that `_salvaged` has."""
        self._settle(lambda living, _: self._salvaged(living), is_over=True)

    def _settle(self, run: Callable[[Sequence[Buffer], Sequence[Operand]], _Values], is_over: bool = False) -> None:
        """Give values to the tensors that live on. `run` is given their buffers, and the gradients apart from those."""
        with LOCK:
            if not self.is_pending:
                return
            following = sys.gettrace()
            try:
                sys.settrace(None)  # The compiler is not the user's code.
                self.is_pending = False
                with native.raw_mode(), torch_compat.no_torch_function():
                    gradients = self._take_gradients() if is_over else []
                    self._placeholders.claim(living := self.living())
                    self._stop_watching()
                    alone = [x.operand for x in gradients if x.operand.buffer not in living]
                    values = self._fill(living, run([x for x in living if x in self._written], alone))
                    for each in gradients:
                        each.put_back(values)
            except BaseException as error:
                living = self.living()
                self._stop_watching()
                with contextlib.suppress(Exception), native.raw_mode(), torch_compat.no_torch_function():
                    values = self._after_failure(error, [x for x in living if x in self._written])
                    self._placeholders.claim({x: living[x] for x in living if x in values or x not in self._written})
                    self._fill(living, values)
                raise
            finally:
                self._inputs = {}
                sys.settrace(following)

    def _stop_watching(self) -> None:
        if self in native.lazy:
            native.lazy[:] = [each for each in native.lazy if each is not self]
            if not native.lazy:
                _collector.resume()

    def _take_gradients(self) -> list[_Gradient]:
        """Take the new gradients off their tensors. Those that nothing else holds can then stay in the arena."""
        taken = []
        for x in self.gradients.tensors():
            grad = self.views.released(found := get_grad(x))
            if grad is None or grad.requires_grad or wrappers.is_offset(grad) or not border.is_plain(grad):
                continue
            operand = self.operand(grad) if self.has_touched(grad) else None
            if operand and operand.buffer.role is Role.TEMPORARY and operand.buffer in self._written:
                taken.append(_Gradient(x, operand, [weakref.ref(found), weakref.ref(grad)]))
                set_grad(x, None)
        return taken

    def _fill(self, living: dict[Buffer, list[object]], values: _Values) -> _Values:
        for buffer, owners in living.items():
            if buffer in values:
                values[buffer] = self._placeholders.fill(owners, values[buffer], buffer.size)
            elif buffer not in self._written:
                self._placeholders.fill(owners, buffers.empty((buffer.size,), buffer.dtype, buffer.device), buffer.size)
        return values

    def _run(
        self, instructions: Sequence[Instruction], wanted: Sequence[Buffer], gradients: Sequence[Operand] = ()
    ) -> _Values:
        names = {x: dataclasses.replace(x, role=Role.STATE, tensor=tensor) for x, tensor in self._inputs.items()}
        outputs = [*(x.flat for x in wanted), *gradients]
        graph = Graph([], [each.renamed(names) for each in instructions], outputs, len(gradients))
        return {x.buffer: tensor for x, tensor in zip(outputs, self._run_once(graph), strict=True)}

    def _after_failure(self, error: BaseException, living: Sequence[Buffer]) -> _Values:
        """If the step was too large to start, its forward pass runs, since the user's code may count on that."""
        if self._has_user_code and isinstance(error, torch.OutOfMemoryError):
            if errors.is_before_step(error):  # Or it might make some changes twice.
                with contextlib.suppress(torch.OutOfMemoryError):
                    return self._salvaged(living, len(self.instructions[: self.gradients.forward_length]))
            error.args = (f"{error} {_NOT_RUN}",)
        return self._salvaged(living)

    def _salvaged(self, living: Sequence[Buffer], first: int = 0) -> _Values:
        """Run the `first` instructions, and later ones that depend on no argument, as a new variable's do."""
        spoilt = set(self._inputs)
        sound: set[Buffer] = set()
        made: set[Buffer] = set()
        kept = []
        for at, each in enumerate(self.instructions):
            results = {x.buffer for x in each.writes if x.buffer.role is Role.TEMPORARY}
            if is_sound := spoilt.isdisjoint(each.buffers) and len(results) == len(each.writes):
                sound |= results
            else:
                spoilt |= results - sound  # One that has been made keeps its first values.
            if is_sound or at < first:
                kept.append(each)
                made |= results
        return self._run(kept, [x for x in living if x in made])


def _calling(method: weakref.WeakMethod) -> Callable[[], None]:
    return lambda: (method() or (lambda: None))()
