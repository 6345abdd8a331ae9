"""Sends the calls of what `torch.compile` returns to the JIT, if they compute on an adapter. Others go to torch's.

Every form of it, and a compiled module that is copied or unpickled, gets its function from the one method patched here.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from keras_dml import patching, torch_compat
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.patching import Function, patch


def _adapter_in(x: object, depth: int = 4) -> torch.device | None:
    """The adapter that a value names, or that its tensors are on."""
    if isinstance(x, torch.nn.Module):
        x = next(x.parameters(), next(x.buffers(), None))
    if isinstance(x, (Tensor, torch.device)):
        device = x.device if isinstance(x, Tensor) else x
        return device if device.type == DEVICE_TYPE else None
    if isinstance(x, dict):
        x = list(x.values())
    elif not isinstance(x, (list, tuple, type, types.ModuleType)) and type(x).__dictoffset__:
        x = list(getattr(x, "__dict__", {}).values())
    inner = x[:64] if depth and isinstance(x, (list, tuple)) else ()
    return next(filter(None, (_adapter_in(each, depth - 1) for each in inner)), None)


def _surroundings(function: Any) -> Iterator[object]:
    """What a function has at hand besides its arguments: its object, its closure and the globals that it names."""
    yield getattr(function, "__self__", function)
    if isinstance(function, functools.partial):
        yield from (function.args, function.keywords, *_surroundings(function.func))
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # It is empty.
            yield cell.cell_contents
    if isinstance(function, types.FunctionType):
        yield from map(function.__globals__.get, function.__code__.co_names)


def _adapter_of(function: Function, args: tuple, kwargs: dict[str, Any]) -> torch.device | None:
    """Where a call computes, if that is an adapter. Tensors that it is given tell, unless it may move them itself."""
    if found := _adapter_in((args, kwargs)):
        return found
    is_given = any(isinstance(x, Tensor) for x in (*args, *kwargs.values()))
    telling = (x for x in _surroundings(function) if not is_given or isinstance(x, (torch.nn.Module, torch.device)))
    return next(filter(None, (_adapter_in(x, 1) for x in telling)), None)


def _compile(original: Function, context: Any, function: Any) -> Any:
    theirs = original(context, function)
    if not isinstance(theirs, types.FunctionType) or torch_compat.is_for_export(context):
        return theirs  # A module or a class comes here again, with its method.
    function = torch_compat.without_frame(function)

    @functools.cache
    def ours() -> Function:
        from keras_dml.jit.compiled import Compiled

        return Compiled(function)

    @functools.wraps(theirs)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (device := _adapter_of(function, args, kwargs)) is None:
            return theirs(*args, **kwargs)
        return ours()(device, args, kwargs)

    torch_compat.mark_as_compiled(compiled)
    # For `libraries.compiled_from`.
    vars(compiled)["_keras_dml_compiled"] = cast(types.FunctionType, compiled).__code__, function
    return compiled


def install() -> None:
    """Patch torch's compiler, if it has been imported. The start-up hook calls this for a later import."""
    context = torch_compat.compile_context() if torch_compat.DYNAMO in sys.modules else None
    if context and not patching.declared(__name__):
        patch(context, "__call__", why="It cannot trace an adapter's tensors.", group=__name__)(_compile)
    patching.apply(__name__)
