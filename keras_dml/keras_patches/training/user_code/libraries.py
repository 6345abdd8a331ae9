"""Which of Python's things can be left out of a replay. Whatever is not named here is taken to have effects."""

import functools
import re
import sys
import types
from typing import Any

import numpy as np

from keras_dml import torch_compat

# Their code is not followed, so a call into them must be harmless by these lists.
_LIBRARIES = {"keras", "keras_hub", "keras_dml", "torch", "torch_directml", "numpy", "optree", "ml_dtypes", "absl"}
_LIBRARIES |= {"typing_extensions", *sys.stdlib_module_names} - {"__main__"}
_HARMLESS = re.compile(
    r"(keras|keras_hub|keras_dml|torch|numpy|optree|builtins|math|cmath|_?operator|itertools|_?functools"
    r"|_?collections|contextlib|typing|copy|dataclasses|enum|_?abc|numbers|re|argparse|types|array"
    r"|typing_extensions|namedtuple_\w+)(\.|$)"
)
_BUT_NOT = re.compile(
    r"numpy\.(random|ctypeslib|testing)|keras_dml\.(activation|reporting|profiling|software|cuda|dispatch|runtime)"
    r"|torch\.(cuda|distributed|hub|jit|onnx|profiler|random|serialization|multiprocessing|backends|_dynamo)"
    r"|torch\.utils\.(?!checkpoint|_pytree|_contextlib)"
    r"|keras\.src\.(saving\.(?!keras_saveable)|callbacks|datasets|visualization|backend\.common\.global_state"
    r"|utils\.(io_|file_|rng_|image_|summary_|progbar|model_visualization))"
)
# Functions and methods of those that do input or output, or that know more than a guard does.
_NAMES = """print input open exec eval globals locals id hash breakpoint __import__ dir help exit quit
    load loadtxt genfromtxt fromfile fromregex memmap save savez savez_compressed savetxt tofile dump save_weights
    load_weights summary export compile fit evaluate predict predict_on_batch train_on_batch test_on_batch
    manual_seed data_ptr _version get_num_threads cache_clear cache_info __globals__ __closure__ __subclasses__"""
WITH_EFFECTS = frozenset(_NAMES.split())
# Their wrappers' closures hold caches, modules and weak references of their own, on which no result depends.
PRIVATE_CLOSURES = ("keras_dml", "keras_hub", "torch.optim")
HEAP_TYPE = 1 << 9  # In a class's flags: it was made at run time.
_CLASS_FACTORIES = ("types", "abc", "builtins", "dataclasses", "enum")
_NATIVE_FUNCTIONS = (
    *(types.BuiltinFunctionType, types.WrapperDescriptorType, types.MethodDescriptorType, np.ufunc, type(np.sum)),
    *(torch_compat.OpOverload, torch_compat.OpOverloadPacket),
)


@functools.cache
def is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES or str(module).startswith("namedtuple_")


@functools.cache
def is_harmless(module: Any) -> bool:
    """The user's own modules are, as their code is followed."""
    return not is_library(module) or bool(_HARMLESS.match(module) and not _BUT_NOT.match(module))


def is_library_class(kind: type) -> bool:
    """One that a program makes with `make_dataclass`, `ABCMeta` or `exec` claims to be the standard library's."""
    if (module := kind.__module__) in _CLASS_FACTORIES and kind.__flags__ & HEAP_TYPE:
        return vars(sys.modules[module]).get(kind.__name__) is kind
    return is_library(module)


def is_native_function(value: Any) -> bool:
    return issubclass(type(value), _NATIVE_FUNCTIONS)


def is_harmless_function(function: Any) -> bool:
    """For one that is not the user's Python."""
    name, owner = getattr(function, "__name__", ""), getattr(function, "__objclass__", type(function))
    module = getattr(function, "__module__", None) or owner.__module__
    sets = name.startswith(("set_", "use_", "disable_", "enable_")) and "grad" not in name and "mask" not in name
    is_seen_through = is_library(module) or isinstance(function, types.FunctionType)
    return is_seen_through and is_harmless(module) and name not in WITH_EFFECTS and not sets


def is_harmless_class(kind: type) -> bool:
    """For a library's."""
    return is_harmless(kind.__module__) and kind.__name__ not in WITH_EFFECTS
