"""Makes an operator's in-place and `out=` overloads from its functional kernel."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.runtime import native
from keras_dml.runtime.errors import Unsupported
from keras_dml.tensors import transfer
from keras_dml.torch_compat import OpOverload


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in torch_compat.schema(op).arguments if not each.is_out]


def _overloads(name: str, like: OpOverload) -> list[OpOverload]:
    """The overloads of a name that have the same inputs as another operator, and are not composite."""
    packet = getattr(native.aten, name, None)
    ops = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    alike = [op for op in ops if torch_compat.has_any_kernel(op.name()) and _inputs(op) == _inputs(like)]
    return [op for op in alike if not native.has_kernel(op, native.Key.CompositeImplicitAutograd)]


def derive(op: OpOverload, function: Callable[..., Any]) -> Iterator[tuple[OpOverload, Callable[..., Any]]]:
    """Each in-place or `out=` overload of a functional operator, with its kernel."""
    takes_tensors = any(kind == "Tensor" or "[Tensor]" in kind for _, kind in _inputs(op))
    if torch_compat.schema(op).is_mutable or op.is_view or not takes_tensors:
        return
    name = op.overloadpacket.__name__
    for other in _overloads(name, op):
        if outs := [each.name for each in torch_compat.schema(other).arguments if each.is_out]:
            yield other, _with_out(function, outs)
    for other in _overloads(name + "_", op):
        yield other, _in_place(function)


def _store(target: Tensor, result: Tensor) -> Tensor:
    if not native.is_dml(target):
        raise Unsupported("its destination is not on the adapter")
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
    transfer.assign(target, result.to(target.dtype))
    return target


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    def in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = function(x, *args, **kwargs)
        if result.shape != x.shape:
            raise RuntimeError(f"output with shape {list(x.shape)} doesn't match the shape {list(result.shape)}")
        return _store(x, result)

    return in_place


def _with_out(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    def with_out(*args: Any, **kwargs: Any) -> Any:
        outs = [kwargs.pop(name) for name in names]
        results = function(*args, **kwargs)
        pairs = list(zip(outs, [results] if len(outs) == 1 else results, strict=True))
        # Some operators compute in the dtype of `out`, and some refuse it.
        if any(result is not None and result.dtype != out.dtype for out, result in pairs):
            raise Unsupported("`out` has another dtype than the result")
        stored = tuple(out if result is None else _store(out, result) for out, result in pairs)
        return stored[0] if len(outs) == 1 else stored

    return with_out
