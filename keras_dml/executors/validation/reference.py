"""A primitive's result by the CPU, and whether the adapter's is the same apart from rounding."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keras_dml import layout
from keras_dml.dispatch import agreement, fallback
from keras_dml.runtime import errors, native
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers, constants, memory
from keras_dml.torch_compat import OpOverload

MATMULS = (aten.mm.out, aten.convolution_overrideable.default)
_TOLERANCE = 3e-3  # As in `agreement`. It admits tensor cores. float16 gets ten times as much.
_MAX_BYTES = 1 << 30
# What the CPU repeats of a matmul: about so many multiplications, on so many elements of its first argument.
_WORK = 1 << 27
_ELEMENTS = 1 << 19


def to_host(x: Any) -> Any:
    """A tensor on the CPU with the same strides, so that a broadcast takes no more than its own elements."""
    if not isinstance(x, Tensor):
        return x
    return memory.fetch(_flat(x)).as_strided(x.shape, x.stride())


def _flat(x: Tensor) -> Tensor:
    size = layout.span(x.shape, x.stride())
    return buffers.restride(x, (size,), (1,)) if native.is_dml(x) else x.as_strided((size,), (1,))


def on_host(op: OpOverload, args: tuple, kwargs: dict) -> list[Tensor]:
    """The CPU's results for arguments on the CPU, or on the meta device. Of `kwargs` only the layouts count.

    float16 is computed in float32, and a float result keeps the precision of the arguments.
    """
    args = fallback.each(lambda x: x.float() if isinstance(x, Tensor) and x.dtype is torch.float16 else x, args)
    first = fallback.tensors(args)[0]
    dtypes = {name: first.dtype if x.is_floating_point() else x.dtype for name, x in kwargs.items()}
    outs = {name: torch.empty(0, dtype=dtype, device=first.device) for name, dtype in dtypes.items()}
    twin = aten.convolution.default if op is aten.convolution_overrideable.default else op
    twin = aten.mm.default if op is aten.mm.out and not kwargs else twin
    results = fallback.tensors(twin(*args, **outs))
    return [x.reshape(out.shape) for x, out in zip(results, kwargs.values(), strict=True)] if kwargs else results[:1]


class _Sample:
    """The part of a large matmul that stands for all of it: some of its rows or images, or else of its groups."""

    def __init__(self, args: tuple) -> None:
        x, weight = args[:2]
        self._groups = args[8] if args[2:] and len(x) == 1 and not args[6] else 1
        parts = self._groups if self._groups > 1 else len(x)
        work = weight.numel() // self._groups * math.prod(x.shape[2:])  # For one, at most.
        count = max(min(_WORK // work, _ELEMENTS * parts // x.numel()), 2)
        apart = max((parts - 1) // (count - 1), 1)
        self._chosen = range((parts - 1) % apart, parts, apart)  # Evenly spaced, and ending with the last.

    def arguments(self, args: tuple) -> tuple:
        if self._groups == 1:
            return self.of(args[0]), *map(to_host, args[1:])
        weight, bias = (None if x is None else self._taken(x, 0) for x in args[1:3])
        return self.of(args[0]), weight, bias, *args[3:8], len(self._chosen)

    def of(self, x: Tensor) -> Tensor:
        """That part of the first argument, or of the result, on the host."""
        return self._taken(x, int(self._groups > 1))

    def _taken(self, x: Tensor, axis: int) -> Tensor:
        if self._chosen.step == 1:
            return to_host(x)
        each = x.shape[axis] // self._groups if self._groups > 1 else 1
        stride = x.stride(axis) * each
        shape = len(self._chosen), each, *x.shape[axis + 1 :]
        strides = stride * self._chosen.step, *x.stride()[axis:]
        found = memory.fetch(memory.read(x, shape, strides, stride * self._chosen.start))
        return found.reshape(*x.shape[:axis], -1, *shape[2:])


class Reference:
    """A call's arguments on the host, and the judge of its results."""

    def __init__(self, op: OpOverload, args: tuple, kwargs: dict) -> None:
        self._op = op
        self._given = args
        self._sample = _Sample(args) if op in MATMULS else None
        self._args = self._sample.arguments(args) if self._sample else fallback.each(to_host, args)
        self._kwargs = {} if self._sample else kwargs
        self.is_telling = False  # Whether the last comparison could have shown a fault.

    @classmethod
    def of(cls, op: OpOverload, args: tuple, kwargs: dict) -> "Reference | None":
        """A call's reference, or None if the call is too large."""
        with contextlib.suppress(torch.OutOfMemoryError, MemoryError):
            if sum(_flat(x).nbytes for x in fallback.tensors((args, kwargs))) <= _MAX_BYTES:
                return cls(op, args, kwargs)
        return None

    def arguments(self, device: torch.device) -> tuple:
        """The arguments on the adapter, as they were. Only a matmul is sure not to have written over them."""
        if self._op in MATMULS:
            return self._given
        return self._each(lambda x: buffers.restride(constants.send(_flat(x), device), x.shape, x.stride()))

    def _each(self, function: Callable[[Tensor], Tensor]) -> tuple:
        return fallback.each(lambda x: function(x) if isinstance(x, Tensor) else x, self._args)

    def difference(self, result: Any, is_strict: bool = False) -> str | None:
        """How a call's first result is wrong, if it is. Only the places where the CPU's is in range count.

        If it `is_strict`, float16 has no more tolerance than float32.
        """
        if self._op in MATMULS and not all(x.abs().max().item() < 1e18 for x in fallback.tensors(self._args)):
            return None  # A kernel may spread NaN to its neighbours, and a sum's order decides whether it overflows.
        try:
            found = (self._sample.of if self._sample else memory.fetch)(fallback.tensors(result)[0])
            expected = on_host(self._op, self._args, self._kwargs)[0]
            fault = self._difference(found.float() if is_strict else found, expected)
        except errors.DeviceRemovedError:
            raise
        except (RuntimeError, IndexError, MemoryError):  # The CPU does not take these arguments, or there is no room.
            return None
        self.is_telling = fault is not None or bool(expected.any())
        return fault

    def _difference(self, found: Tensor, expected: Tensor) -> str | None:
        if not found.is_floating_point():
            return agreement.difference(found, expected.to(found.dtype), 0)
        tolerance = _TOLERANCE * (10 if found.dtype is torch.float16 else 1)
        floor = tolerance * expected.abs().mean().item() + torch.finfo(found.dtype).tiny
        if floor < torch.inf and torch.allclose(found.to(expected.dtype), expected, tolerance, floor):
            return None
        return self._exact_difference(found, tolerance)

    def _exact_difference(self, found: Tensor, tolerance: float) -> str | None:
        """From float64's result, with the slack that terms which cancel need."""

        def exact(size: float) -> Tensor:
            def nudged(x: Tensor) -> Tensor:
                noise = torch.rand(x.shape, generator=generator, dtype=torch.float64, device="cpu")
                flushed = x.double() * (x.abs() >= torch.finfo(torch.float32).tiny)  # As a GPU does.
                return flushed * (1 + size * (2 * noise - 1))

            args = self._each(lambda x: nudged(x) if x.is_floating_point() else x)
            return on_host(self._op, args, self._kwargs)[0]

        generator = torch.Generator().manual_seed(0)
        expected = exact(0)
        counts = expected.abs() < torch.finfo(found.dtype).max * (1 - tolerance)
        found, expected, nearby = (x.where(counts, 0) for x in (found, expected.to(found.dtype), exact(tolerance)))
        return agreement.difference(found, expected, tolerance, [nearby])
