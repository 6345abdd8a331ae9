"""The cheapest way to call each native kernel from Python, for replays.

torch's own bindings take a third less time than `_op_dk`, but go through the dispatcher. They reach the native kernel
only while BackendSelect, where our entry for a primitive stands, is switched off. Factories need that key, so a kernel
that is not known to do without them gets it back while it runs.
"""

from collections.abc import Callable
from typing import Any

import torch

from keras_dml import torch_compat
from keras_dml.runtime import native
from keras_dml.runtime.native import DML, Key, aten
from keras_dml.torch_compat import OpOverload

_BINDINGS: dict[OpOverload, Callable[..., Any]] = {
    **{
        getattr(aten, name).out: getattr(torch, name)
        for name in ("add", "mul", "div", "neg", "exp", "sqrt", "sigmoid", "tanh", "erf", "maximum", "minimum")
    },
    **{getattr(aten, name).Tensor_out: getattr(torch, name) for name in ("eq", "lt", "le", "gt", "ge")},
    aten.index_select.out: torch.index_select,
    aten.gather.out: torch.gather,
    aten.sum.IntList_out: torch.sum,
    aten.mean.out: torch.mean,
    aten.prod.int_out: torch.prod,
    aten.where.self: torch.where,
    aten.view.default: torch.Tensor.view,
    aten._copy_from.default: torch._copy_from,
    aten.native_batch_norm.default: torch.native_batch_norm,
}
_WITHOUT_FACTORIES = (aten.empty_strided.default, aten._reshape_alias.default)
_SKIPPED = torch_compat.DispatchKeySet(Key.BackendSelect).add(torch_compat.parse_key("AutocastPrivateUse1"))
_exclude = torch._C._dispatch_tls_set_dispatch_key_excluded


def bypassing() -> Any:
    """The context in which to call what `caller` returns."""
    return torch._C._ExcludeDispatchKeyGuard(_SKIPPED)


def caller(op: OpOverload) -> Callable[..., Any]:
    if op in native.watched:
        return through(native.execute, op)
    if op in _BINDINGS:
        return _BINDINGS[op]
    return torch_compat.kernel_at(op, DML) if op in _WITHOUT_FACTORIES else through(_directly, op)


def _directly(op: OpOverload, args: tuple, kwargs: dict) -> Any:
    return torch_compat.kernel_at(op, DML)(*args, **kwargs)


def through(run: native.Runner, op: OpOverload) -> Callable[..., Any]:
    """A caller that gives torch's factories back to `run`."""

    def with_factories(*args: Any, **kwargs: Any) -> Any:
        _exclude(Key.BackendSelect, False)
        result = run(op, args, kwargs)
        _exclude(Key.BackendSelect, True)
        return result

    return with_factories
