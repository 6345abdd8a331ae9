"""The private parts of torch that keras-dml calls, under names of its own. A new torch should break only this file.

A private function that is patched is named at its patch instead, where `keras-dml doctor --patches` lists it.
"""

import datetime
import functools
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, _weights_only_unpickler
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.autograd import forward_ad
from torch.jit import _builtins
from torch.utils import _device, _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data._utils import worker

_C: Any = torch._C
_Tensor: Any = Tensor
pytree = _pytree
_INCREMENTS_LISTS = torch.__version__ >= "2.5"
# Modules that are too slow to import here.
DYNAMO = "torch._dynamo"
DISTRIBUTED_TENSOR = "torch.distributed._tensor"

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
# A function that runs an operator's kernel at the key that it is given first. It is quicker to get than `kernel_at`.
kernel_caller: Callable[[OpOverload], Callable[..., Any]] = operator.attrgetter("_op_dk")
destroy_library = torch.library.Library._destroy
operators_at: Callable[[str], list[str]] = _C._dispatch_get_registrations_for_dispatch_key


def lasting_library(namespace: str, kind: str, key: str = "") -> torch.library.Library:
    """A library that outlasts the exit handlers. torch would remove its kernels while threads still use them."""
    library = torch.library.Library(namespace, kind, key)
    for reference in weakref.getweakrefs(library):
        reference.__callback__.atexit = False
    return library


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


def _keys_of_observers() -> Any:
    none = DispatchKeySet(DispatchKey.Undefined)
    with _C._ForceDispatchKeyGuard(none, none), below_autograd(), no_dispatch_modes():
        return _C._dispatch_tls_local_exclude_set()


unobserved = functools.partial(_C._ExcludeDispatchKeyGuard, _keys_of_observers())  # No autograd, and no modes.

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
next_node_number = torch.autograd._get_sequence_nr
node_number: Callable[[torch.autograd.graph.Node], int] = operator.methodcaller("_sequence_nr")
call_after_backward = torch.autograd.Variable._execution_engine.queue_callback
gradient_hooks: Callable[[Tensor], dict | None] = operator.attrgetter("_backward_hooks")
accumulation_hooks: Callable[[Tensor], dict | None] = operator.attrgetter("_post_accumulate_grad_hooks")
allows_saved_tensor_hooks = _C._autograd._saved_tensors_hooks_is_enabled


def base_of(x: Tensor) -> Tensor:
    """The tensor of which autograd takes x to be a view, or else x."""
    return x if x._base is None else x._base


def is_freed(node: torch.autograd.graph.Node) -> bool:
    """Whether a backward pass has freed what a node had saved. torch tells only by refusing to give it."""
    names = [name.replace("_raw", "", 1) for name in dir(node) if name.startswith("_raw_saved_")]
    try:
        for name in names:
            getattr(node, name if hasattr(type(node), name) else name[1:])
    except RuntimeError as error:
        return "second time" in str(error)
    return False


def is_in_backward() -> bool:
    return _C._current_graph_task_id() >= 0


def increment_versions(tensors: list[Tensor]) -> None:
    """Tell autograd that they have been changed in place."""
    for each in [tensors] if _INCREMENTS_LISTS else tensors:
        _C._increment_version(each)


def version_of(x: Tensor) -> int:
    """How many writes to a tensor autograd has counted. It counts none for an inference tensor."""
    return 0 if x.is_inference() else x._version


def reattach_gradient_hooks(x: Tensor) -> None:
    """Install a tensor's hooks on its present data. torch's setter does that."""
    x._backward_hooks = x._backward_hooks


def reattach_accumulation_hooks(x: Tensor) -> None:
    x._post_accumulate_grad_hooks = x._post_accumulate_grad_hooks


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
data_property: Any = vars(TensorBase)["data"]  # torch's own, which is patched on `Tensor`.
disabled_torch_function = _C._disabled_torch_function_impl
make_wrapper_subclass = _Tensor._make_wrapper_subclass
set_conj = _C._set_conj
swap_impl = _C._swap_tensor_impl
impl_address: Callable[[Tensor], int] = operator.attrgetter("_cdata")
is_zero_tensor = _Tensor._is_zerotensor


def make_subclass(cls: type[Tensor], data: Tensor, requires_grad: bool) -> Tensor:
    """A leaf of another class on the same data. The method is looked up each time, since it may be patched."""
    return Tensor._make_subclass(cls, data, requires_grad)


# Storages, and a device that is defined in Python. torch has these from 2.10.
StorageBase = _C.StorageBase
storage_at = _C._construct_storage_from_data_pointer
python_device: Any = getattr(_C, "_acc", None)
can_swap_storages = hasattr(StorageBase, "_swap_data_ptr_")
register_device_module = torch._register_device_module


def swap_storages(a: Any, b: Any) -> None:
    """Exchange the addresses and sizes of two storages. torch swaps unequal ones only by way of an empty one."""
    spare = storage_at(0, a.device, 0)
    for one, other in ((a, spare), (a, b), (b, spare)):
        one._swap_data_ptr_(other)


# Modules and TorchScript.
own_parameters: Callable[[torch.nn.Module], dict[str, Tensor | None]] = operator.attrgetter("_parameters")
own_buffers: Callable[[torch.nn.Module], dict[str, Tensor | None]] = operator.attrgetter("_buffers")
BatchNorm = torch.nn.modules.batchnorm._BatchNorm
find_script_builtin = _builtins._find_builtin
register_script_builtin = _builtins._register_builtin
cache_device_constructors = _device._device_constructors


def convert_tensors(module: torch.nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool) -> torch.nn.Module:
    """What `Module.to` does, whatever a subclass has made of it. It is looked up each time, since it is patched."""
    return torch.nn.Module._apply(module, convert, recurse)


# torch's compiler.
is_for_export: Callable[[Any], bool] = operator.attrgetter("export")  # Of a context.


def compile_context() -> type | None:
    """The class whose instances `torch.compile` calls on a function, once torch has defined it."""
    return getattr(sys.modules.get(f"{DYNAMO}.eval_frame"), "OptimizeContext", None)


def without_frame(function: Any) -> Any:
    """What the user has compiled. torch puts a function around its own modules, so as to have a frame to trace."""
    is_wrapper = getattr(function, "__globals__", {}).get("__name__") == f"{DYNAMO}.external_utils"
    return (
        getattr(function, "__wrapped__", function) if is_wrapper and function.__code__.co_name == "inner" else function
    )


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """Whether its `compile` has been called."""
    return module._compiled_call_impl is not None


def mark_as_compiled(wrapper: Callable[..., Any]) -> None:
    """Let torch take off a wrapper of a compiled function, as it does its own, when that is compiled again."""
    vars(wrapper)["_torchdynamo_wrapper_id"] = id(wrapper)


# Files and data loading.
restricted_pickle = _weights_only_unpickler
rebuild_parameter = torch._utils._rebuild_parameter
rebuild_with_state = torch._tensor._rebuild_from_type_v2
untyped_storage: Callable[[torch.TypedStorage], torch.UntypedStorage] = operator.attrgetter("_untyped_storage")
data_worker_loop = worker._worker_loop


def reduce_as_plain(x: Tensor, protocol: object) -> Any:
    """What pickle is given for a tensor, without its class and attributes."""
    return x._reduce_ex_internal(protocol)


def gloo_options(address: str, timeout: datetime.timedelta) -> object:
    """The options for a gloo process group that listens on one address."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = timeout
    return options


def decomposition(op: OpOverload) -> Callable[..., Any]:
    """torch's own formula for an operator, in Python and in terms of other operators."""
    return torch._decomp.decomposition_table[op]
