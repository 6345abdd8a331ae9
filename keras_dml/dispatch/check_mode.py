"""The check mode: runs each operator on the CPU too, from the same inputs, and compares."""

import atexit
import collections
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from keras_dml import environment, torch_compat
from keras_dml.dispatch import agreement, fallback, forcing, registry
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.runtime import native
from keras_dml.runtime.native import aten
from keras_dml.tensors import checks, dtypes, transfer
from keras_dml.torch_compat import OpOverload

_VARIABLE = "KERAS_DML_CHECK"
TOLERANCE = 1e-3
# They compute nothing, or leave their results undefined.
_UNCHECKED = {
    *(aten.empty, aten.empty_strided, aten.resize_, aten.set_),
    *(aten._local_scalar_dense, aten._copy_from_and_resize),
    *(aten.is_set_to, aten._has_same_storage_numel, aten._new_zeros_with_same_feature_meta),
}


class MismatchError(RuntimeError):
    """An operator's result on the adapter is not the CPU's."""


class Check:
    """The state of a check. `compared` counts the calls of each operator that were compared with the CPU."""

    def __init__(self, tolerance: float = TOLERANCE) -> None:
        if not 0 <= tolerance < 1:
            raise ValueError(f"The tolerance is a relative error, from 0 to below 1, not {tolerance!r}.")
        self.tolerance = tolerance
        self.compared: collections.Counter[str] = collections.Counter()
        self.first: str | None = None

    def __repr__(self) -> str:
        return self.first or f"{self.compared.total():,} calls of {len(self.compared)} operators match the CPU."

    def __call__(self, op: OpOverload, run: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        layer = fallback.current_layer()  # Asked even of a view, so that the backward pass knows it.
        if not _is_comparable(op):
            return run(*args, **kwargs)
        inputs = _on_host(op, (args, kwargs))
        result = run(*args, **kwargs)
        outputs = _outputs(op, args, kwargs, result)
        device = next((x.device for x in fallback.tensors((outputs, args)) if native.is_dml(x)), None)
        if device is None or any(isinstance(x, Tensor) and x.is_meta for x in outputs):
            return result
        checks.settle(device)  # So an index out of range raises at its own line.
        if (expected := _reference(op, inputs, device)) is None:
            return result
        self.compared[op.name()] += 1
        if found := self._difference(op, inputs, _on_host(op, outputs), expected, device):
            operands = ", ".join(map(agreement.describe, fallback.tensors((args, kwargs))))
            self.differs(op, layer, f"for {operands or 'these arguments'}, {found}")
        return result

    def _difference(
        self, op: OpOverload, inputs: tuple, actual: list, expected: list, device: torch.device
    ) -> str | None:
        halves = any(x.dtype is torch.float16 for x in fallback.tensors((inputs, actual)))
        tolerance = self.tolerance * (10 if halves else 1)
        for place, (mine, theirs) in enumerate(zip(actual, expected, strict=True)):
            if mine is None or theirs is None or not agreement.difference(mine, theirs, tolerance):
                continue
            # The CPU's own float16 kernels often round more than the adapter's.
            exact = _reference(op, fallback.each(_widened, inputs, Tensor), device) if halves else None
            if exact and (wide := exact[place]) is not None and mine.dtype is theirs.dtype:
                theirs = wide.to(mine.dtype)
            others = (_reference(op, _nudged(inputs, tolerance, seed), device) for seed in range(3))
            nearby = fallback.tensors([each[place] for each in others if each])
            if found := agreement.difference(mine, theirs, tolerance, nearby):
                return found
        return None

    def differs(self, op: OpOverload, layer: str | None, detail: str) -> None:
        stage = "the gradient of " if torch_compat.current_autograd_node() else ""
        where = f" in {stage}layer {layer}" if layer else " in a gradient" if stage else ""
        name = forcing.name_of(op)
        remedy = (
            f"To run it on the CPU, set {forcing.VARIABLE}={name} or call keras_dml.force_cpu({name!r})."
            if name
            else "It cannot be sent to the CPU: update the GPU's driver, or use another adapter."
        )
        message = f"{op.name()}{where} differs from the CPU: {detail}. {remedy}"
        self.first = self.first or message
        raise MismatchError(message)


def _is_comparable(op: OpOverload) -> bool:
    unchecked = op.overloadpacket in _UNCHECKED or torch.Tag.nondeterministic_seeded in op.tags
    return not (unchecked or op.is_view or op in registry.forced)


def _on_host(op: OpOverload, values: Any) -> Any:
    def down(x: Any) -> Any:
        if isinstance(x, torch.device) and x.type == DEVICE_TYPE:
            return torch.device("cpu")
        return fallback.arranged(op, x, transfer.download(x)) if native.is_dml(x) else x

    return fallback.each(down, values)


def _outputs(op: OpOverload, args: tuple, kwargs: dict, result: Any) -> list[Tensor | None]:
    """The tensors that a call returns or writes to."""
    if op.overloadpacket is aten.topk or (op.overloadpacket is aten.sort and not kwargs.get("stable")):
        return [result[0]]  # The CPU gives the places of tied values in no fixed order.
    returned = result if isinstance(result, (list, tuple)) else [result]
    found = [torch.tensor(x, device="cpu") if isinstance(x, (bool, int, float)) else x for x in returned]
    return found + [x for x in fallback.written(op, args, kwargs) if x is not result]


def _reference(op: OpOverload, inputs: tuple, device: torch.device) -> list[Tensor | None] | None:
    """The CPU's outputs, in the dtypes that the adapter stores. None if the CPU cannot run this call."""

    def prepared(x: Any) -> Any:
        return x.clone() if isinstance(x, Tensor) else dtypes.stored(x, device) if isinstance(x, torch.dtype) else x

    args, kwargs = fallback.each(prepared, inputs)
    try:
        outputs = _outputs(op, args, kwargs, fallback.call_on_host(op, args, kwargs))
    except RuntimeError:
        return None
    return [x if x is None else x.to(dtypes.stored(x.dtype, device)) for x in outputs]


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype is torch.float16 else x


def _nudged(inputs: tuple, size: float, seed: int) -> tuple:
    """The same inputs, with each float off by a relative error of up to `size`."""
    generator = torch.Generator().manual_seed(seed)

    def nudge(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        return (x * (1 + size * (2 * torch.rand(x.shape, generator=generator, device="cpu") - 1))).to(x.dtype)

    return fallback.each(nudge, inputs, Tensor)


@contextlib.contextmanager
def observing(state: Check) -> Iterator[Check]:
    previous = registry.observer
    registry.observer = state
    try:
        yield state
    finally:
        registry.observer = previous


@contextlib.contextmanager
def check(tolerance: float = TOLERANCE) -> Iterator[Check]:
    """Compare every operator that runs on an adapter inside a `with` block, on any thread, with the CPU.

    Args:
        tolerance: The relative error allowed to one float32 operator. float16 is allowed ten times as much.

    Raises:
        MismatchError: At the first operator that differs. It names the operator, its layer and the remedy.

    Steps are not replayed meanwhile, and every tensor is read back, so give it a few batches only.
    """
    with observing(Check(tolerance)) as state:
        yield state
    if state.first:  # Keras swallows exceptions in places, such as when it builds a model.
        raise MismatchError(state.first)


def requested() -> bool:
    return bool(environment.flag(_VARIABLE))


def install() -> None:
    if requested():
        state = registry.observer = Check()
        atexit.register(lambda: print(f"{_VARIABLE}: {state}", file=sys.stderr))
