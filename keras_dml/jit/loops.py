"""A `while` loop whose round is recorded once, and replayed for every loop of the same code and shapes.

Its variables, and the tensors that KerasHub's closures hold, are copied to tensors that last. A round then has no
arguments, changes those in place, and gives one flag for the host to read.
"""

import functools
import sys
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keras_dml.jit import framework
from keras_dml.jit.policy import Mode, Policy
from keras_dml.jit.replayed import Replayed
from keras_dml.jit.signatures import Same
from keras_dml.jit.user_code import libraries
from keras_dml.patching import Function, patch
from keras_dml.runtime import native
from keras_dml.tensors import checks, dtypes, memory, wrappers
from keras_dml.torch_compat import pytree

_CONSTANTS = (type(None), bool, int, float, str, torch.Size, torch.dtype)
_MAX_LOOPS = 2  # Each holds a copy of its variables. These serve a full batch and a short last one.


class _Parts:
    """A loop's functions and variables, taken apart into tensors, other objects, and a description of the rest."""

    def __init__(self, loop: tuple[Function | None, Function, tuple]) -> None:
        self.tensors: list[Tensor] = []
        self.objects: list[object] = []
        self._entered: list[object] = []
        self.layout = self._describe(loop)

    def _describe(self, x: Any) -> tuple:
        kind = type(x)
        if kind in _CONSTANTS or isinstance(x, np.number):
            return kind, (x, repr(x))  # -0.0 equals 0.0.
        if kind is np.ndarray and x.dtype.kind in "biuf":
            return self._describe(framework.current.to_tensor(x))
        if _is_data(x):
            self.tensors.append(x)
            return Tensor, (x.shape, x.dtype)
        if kind in (tuple, list):
            return kind, tuple(map(self._describe, x))
        if kind is dict:
            return kind, tuple((name, self._describe(item)) for name, item in x.items())
        if kind is types.FunctionType and _is_hubs_closure(x) and x not in self._entered:
            self._entered.append(x)
            parts = libraries.closure_values(x), x.__defaults__, x.__kwdefaults__
            described = kind, (x.__code__, Same(x.__globals__), self._describe(parts))
            self._entered.pop()
            return described
        self.objects.append(x)
        return Same, Same(x)

    def rebuilt(self, tensors: Sequence[Tensor]) -> Any:
        """The same, on other tensors."""
        remaining = iter(tensors)

        def build(described: Any) -> Any:
            kind, content = described
            if kind is types.FunctionType:
                code, namespace, parts = content
                cells, defaults, keywords = build(parts)
                function = kind(code, namespace.value, None, defaults, tuple(map(types.CellType, cells)))
                function.__kwdefaults__ = keywords
                return function
            if kind in (tuple, list):
                return kind(map(build, content))
            if kind is dict:
                return {name: build(item) for name, item in content}
            return next(remaining) if kind is Tensor else content.value if kind is Same else content[0]

        return build(self.layout)


def _is_data(x: object) -> bool:
    if not isinstance(x, Tensor) or isinstance(x, torch.nn.Parameter):
        return False
    return x.device == framework.current.device() and x.dtype in dtypes.HELD and x.numel() > 0


def _is_hubs(namespace: dict[str, Any]) -> bool:
    return str(namespace.get("__name__")).startswith("keras_hub.")


def _is_hubs_closure(function: types.FunctionType) -> bool:
    """Whether a copy of it will do. One of the user's may change what it closes over."""
    is_whole = len(libraries.closure_values(function)) == len(function.__closure__ or ())
    return is_whole and _is_hubs(function.__globals__)


@patch(Tensor, "__getitem__", why="It reads back a position that is a tensor, as in x[:, i].", group="recording")
def _get_item(original: Function, x: Tensor, index: Any) -> Tensor:
    """A lookup, in place of a view. So it is not for the user's code, which might write to that."""
    *before, last = index if type(index) is tuple and index else (index,)
    is_position = native.is_dml(last) and not last.dim() and last.dtype in (torch.int32, torch.int64)
    is_recorded = is_position and native.thread.tracer and native.is_dml(x) and _is_hubs(sys._getframe(2).f_globals)
    if is_recorded and all(type(each) is slice and each == slice(None) for each in before):
        return original(x, (*before, last[None])).squeeze(len(before))
    return original(x, index)


class _Loop:
    """A loop on tensors of its own."""

    def __init__(self, parts: _Parts, name: str, mode: Callable[[], Mode]) -> None:
        self.lock = threading.Lock()
        self._tensors = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in parts.tensors]
        condition, body, self._variables = loop = parts.rebuilt(self._tensors)
        step = functools.partial(_round, condition, body, self._variables)
        self._round = Replayed((*parts.objects, *loop), name, step, mode, Policy(is_call=True))

    def run(self, tensors: Sequence[Tensor], rounds: int) -> tuple[tuple, int]:
        """The variables after at most so many rounds, and how many are left to do if they have changed their form."""
        device = tensors[0].device
        _assign(self._tensors, tensors)
        repeat = self._round.repeating(((), {}))
        with checks.deferring():
            for done in range(1, rounds + 1):
                goes_on, changed = repeat()
                if changed is not None:
                    return _copied(changed), rounds - done
                if goes_on is not None:
                    with native.raw_mode():
                        if not memory.fetch(wrappers.plain(goes_on)):
                            break
                    checks.settle(device, has_passed=True)
        return _copied(self._variables), 0


def _copied(variables: tuple) -> tuple:
    return pytree.tree_map_only(Tensor, torch.clone, variables)


def _assign(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Write to a loop's own tensors. A failed check need not stop that, as each loop fills them anew."""
    checks.ungated(lambda: [target.copy_(source) for target, source in zip(targets, sources, strict=True)])


def _round(condition: Function | None, body: Function, variables: tuple) -> tuple[Tensor | None, tuple | None]:
    """Run the body once. Gives whether to go on and no check has failed, and the variables if their form is new."""
    old, structure = pytree.tree_flatten(variables)
    changed = tuple(body(*variables))
    new, new_structure = pytree.tree_flatten(changed)
    if new_structure != structure or not all(
        x is y or (_is_data(x) and _is_data(y) and (x.shape, x.dtype) == (y.shape, y.dtype))
        for x, y in zip(old, new, strict=True)
    ):
        return None, changed
    pairs = [(x, y.clone()) for x, y in zip(old, new, strict=True) if x is not y]  # One may be a view of another.
    _assign([x for x, _ in pairs], [y for _, y in pairs])
    if condition is None:
        return None, None
    device = framework.current.device()
    goes_on = torch.as_tensor(condition(*variables), device=device).bool().reshape(())
    has_passed = checks.gate(device)
    return goes_on.clone() if has_passed is None else goes_on & has_passed, None


class Loops:
    """The recorded loops of one model."""

    def __init__(self, name: str, mode: Callable[[], Mode]) -> None:
        self._name = name
        self._mode = mode
        self._loops: dict[Hashable, _Loop] = {}  # The most recently used are last.

    def run(self, condition: Function | None, body: Function, variables: tuple, rounds: int) -> tuple[tuple, int]:
        """Run a loop whose condition, if any, holds at first. Gives its variables, and any rounds that are left."""
        parts = _Parts((condition, body, variables))
        if not parts.tensors:
            return variables, rounds
        key = parts.layout, framework.current.device()
        if (loop := self._loops.pop(key, None)) is None:
            for oldest in list(self._loops)[: 1 - _MAX_LOOPS]:
                self._loops.pop(oldest, None)
            loop = _Loop(parts, self._name, self._mode)
        self._loops[key] = loop
        with loop.lock:
            return loop.run(parts.tensors, rounds)
