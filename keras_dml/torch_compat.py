"""The private parts of torch that keras-dml calls, under names of its own. A new torch should break only this file.

A private function that is patched is named at its patch instead, where `keras-dml doctor --patches` lists it.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_C: Any = torch._C
_Tensor: Any = Tensor
pytree = _pytree

# The dispatcher.
DispatchKey = torch._C.DispatchKey
DispatchKeySet = _C.DispatchKeySet
parse_key = _C._dispatch_key_parse
key_for_device = _C._dispatch_key_for_device
keys_of = _C._dispatch_keys
operator_names = _C._dispatch_get_all_op_names
has_any_kernel = _C._dispatch_has_kernel
has_kernel_at = _C._dispatch_has_kernel_for_dispatch_key
allows_numbers_as_tensors = _C._should_allow_numbers_as_tensors
set_key_included = _C._dispatch_tls_set_dispatch_key_included
schema: Callable[[OpOverload], torch.FunctionSchema] = operator.attrgetter("_schema")
overload_name: Callable[[OpOverload], str] = operator.attrgetter("_overloadname")


def kernel_at(op: OpOverload, key: DispatchKey | None) -> Callable[..., Any]:
    """The kernel that an operator has at a dispatch key. Calling it passes over the dispatcher."""
    return functools.partial(op._op_dk, key)


# Context managers for a thread's dispatch state.
excluding_key = _C._SetExcludeDispatchKeyGuard
below_autograd = _C._AutoDispatchBelowADInplaceOrView
inference_mode = _C._InferenceMode
no_autocast = _C._DisableAutocast
no_dispatch_modes = _C._DisableTorchDispatch
no_torch_function = _C.DisableTorchFunction

# Modes and transforms.
is_autocasting = _C._is_any_autocast_enabled
dispatch_mode_count = _C._len_torch_dispatch_stack
function_mode_count = _C._len_torch_function_stack
push_dispatch_mode = _C._push_on_torch_dispatch_stack
pop_dispatch_mode = functools.partial(_C._pop_torch_dispatch_stack, None)
is_transform_wrapper = _C._functorch.is_functorch_wrapped_tensor


def is_transforming() -> bool:
    """Whether a transform of `torch.func`, or forward-mode differentiation, is on."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(x: Tensor) -> bool:
    """Whether a tensor has a hidden batch axis, as under `vmap`."""
    return _C._functorch.is_legacy_batchedtensor(x) or _C._functorch.is_batchedtensor(x)


# Autograd.
current_autograd_node = _C._current_autograd_node
increment_version = _C._increment_version
allows_saved_tensor_hooks = _C._autograd._saved_tensors_hooks_is_enabled


def base_of(x: Tensor) -> Tensor:
    """The tensor of which autograd takes x to be a view, or else x."""
    return x if x._base is None else x._base


def is_in_backward() -> bool:
    return _C._current_graph_task_id() >= 0


def version_of(x: Tensor) -> int:
    """How many writes to a tensor autograd has counted. It counts none for an inference tensor."""
    return 0 if x.is_inference() else x._version


def has_saved_tensor_hooks() -> bool:
    """Whether hooks on saved tensors are in force. torch tells only by refusing to forbid them."""
    try:
        _C._autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        _C._autograd._saved_tensors_hooks_enable()
    return False


# Tensors.
TensorBase = _C.TensorBase
disabled_torch_function = _C._disabled_torch_function_impl
make_wrapper_subclass = _Tensor._make_wrapper_subclass
set_conj = _C._set_conj
swap_impl = _C._swap_tensor_impl
impl_address: Callable[[Tensor], int] = operator.attrgetter("_cdata")


def decomposition(op: OpOverload) -> Callable[..., Any]:
    """torch's own formula for an operator, in Python and in terms of other operators."""
    return torch._decomp.decomposition_table[op]
