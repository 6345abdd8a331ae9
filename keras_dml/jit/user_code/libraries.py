"""Which of Python's things can be left out of a replay. Whatever is not named here is taken to have effects."""

import functools
import re
import sys
import types

import numpy as np
import torch

from keras_dml import engines, torch_compat

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")  # Of a torch module.
GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in HOOKS]
_KERAS = ("keras", "keras_hub", "keras_dml")
_STATELESS = (*_KERAS, "torch", "contextlib", "functools")
# Their code is not followed, so a call into them must be harmless by these lists.
_LIBRARIES = {*_KERAS, "torch", *engines.LIBRARIES, "numpy", "optree", "ml_dtypes", "absl"}
_LIBRARIES |= {"typing_extensions", *sys.stdlib_module_names} - {"__main__"}
_LIBRARIES |= {"transformers", "huggingface_hub", "packaging"}  # The first calls the other two.
_LIBRARIES |= {"platformdirs"}  # The check of a driver calls it, inside the first steps.
_HUB_KERNELS = "kernels._internals."  # It wraps transformers's layers. A user's module may have the first name.
_HARMLESS = re.compile(
    r"(keras|keras_hub|keras_dml|torch|numpy|optree|builtins|math|cmath|_?operator|itertools|_?functools"
    r"|_?collections|contextlib|typing|copy|dataclasses|enum|_?abc|numbers|re|argparse|types|array"
    r"|transformers|kernels|typing_extensions|namedtuple_\w+)(\.|$)"
)
_BUT_NOT = re.compile(
    r"numpy\.(random|ctypeslib|testing)"
    r"|keras_dml\.(activation|reporting|profiling|software|cuda|device_module|dispatch|runtime)"
    r"|torch\.(accelerator|xpu|mps|mtia|numa|export|monitor)"
    r"|torch\.(cuda|distributed|hub|jit|onnx|profiler|random|serialization|multiprocessing|backends|_dynamo(?!\.eval_f))"
    r"|transformers\.(trainer|training_args|pipelines|data|commands|cli|hf_argparser|generation\.streamers"
    r"|integrations\.integration_utils|utils\.(logging|notebook)|(.*\.)?(\w*processing|tokenization|feature_extraction))"
    r"|torch\.utils\.(?!checkpoint|_pytree|_contextlib)"
    r"|keras\.src\.(saving\.(?!keras_saveable)|callbacks|datasets|visualization|backend\.common\.global_state"
    r"|utils\.(io_|file_|rng_|image_|summary_|progbar|model_visualization))"
)
# Functions and methods of those that do input or output, or that know more than a guard does.
_NAMES = """print input open exec eval globals locals id hash breakpoint __import__ dir help exit quit
    load loadtxt genfromtxt fromfile fromregex memmap save savez savez_compressed savetxt tofile dump save_weights
    load_weights summary export compile fit evaluate predict predict_on_batch train_on_batch test_on_batch
    manual_seed data_ptr const_data_ptr _version get_num_threads elapsed_time
    from_pretrained save_pretrained push_to_hub to_json_file from_json_file cached_file
    cache_clear cache_info __globals__ __closure__ __subclasses__"""
WITH_EFFECTS = frozenset(_NAMES.split())
# Models call these of torch's everywhere. Two say no wherever a step is replayed, and one notes only its first call.
_INERT = ("is_tracing", "is_scripting", "_log_api_usage_once")
# Their wrappers' closures hold caches, modules and weak references of their own, on which no result depends.
PRIVATE_CLOSURES = ("keras_dml", "keras_hub", "torch.optim")
HEAP_TYPE = 1 << 9  # In a class's flags: it was made at run time.
_CLASS_FACTORIES = ("types", "abc", "builtins", "dataclasses", "enum")
_NATIVE_FUNCTIONS = (
    *(types.BuiltinFunctionType, types.WrapperDescriptorType, types.MethodDescriptorType, np.ufunc, type(np.sum)),
    *(torch_compat.OpOverload, torch_compat.OpOverloadPacket),
)


@functools.cache
def is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES or str(module).startswith(("namedtuple_", _HUB_KERNELS))


@functools.cache
def is_harmless(module: str) -> bool:
    """Whether a replay may leave out the calls into a module. The user's own count, as their code is followed."""
    return not is_library(module) or bool(_HARMLESS.match(module) and not _BUT_NOT.match(module))


def is_library_class(kind: type) -> bool:
    """Whether a library defines it. One made by `make_dataclass`, `ABCMeta` or `exec` only claims that."""
    if (module := kind.__module__) in _CLASS_FACTORIES and kind.__flags__ & HEAP_TYPE:
        return vars(sys.modules[module]).get(kind.__name__) is kind
    return is_library(module)


def is_keras(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _KERAS


def closure_values(function: types.FunctionType) -> list[object]:
    return [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]


def foreign_code(function: object) -> types.FunctionType | None:
    """The user's function that this is, or wraps, if any. Its globals tell: `functools.wraps` copies `__module__`."""
    waiting = [function]
    for each in waiting:
        if isinstance(each, types.FunctionType):
            if str(each.__globals__.get("__name__")).partition(".")[0] not in _STATELESS:
                return each
            inner = closure_values(each)
        elif isinstance(each, functools.partial):
            inner = [each.func, *each.args, *each.keywords.values()]
        else:
            inner = [getattr(each, name) for name in ("__func__", "fget") if hasattr(type(each), name)]
        waiting += [x for x in inner if callable(x) and not any(x is known for known in waiting)]
    return None


def compiled_from(function: types.FunctionType) -> object:
    """What `torch.compile` was given, if it made this. `functools.wraps` copies the note to other wrappers."""
    code, original = vars(function).get("_keras_dml_compiled", (None, None))
    return original if code is function.__code__ else None


def is_native_function(value: object) -> bool:
    return issubclass(type(value), _NATIVE_FUNCTIONS)


def is_inert(function: object) -> bool:
    """Whether a library's function is harmless, whatever its module and its owner are."""
    return getattr(function, "__name__", "") in _INERT and str(function.__module__).startswith("torch.")


def is_harmless_function(function: object) -> bool:
    """Whether a replay may leave out a function that is not the user's Python."""
    if is_inert(function):
        return True
    name = getattr(function, "__name__", "")
    owner = getattr(function, "__objclass__", type(function))
    module = getattr(function, "__module__", None) or owner.__module__
    sets = name.startswith(("set_", "use_", "disable_", "enable_")) and "grad" not in name and "mask" not in name
    is_seen_through = is_library(module) or isinstance(function, types.FunctionType)
    return is_seen_through and is_harmless(module) and name not in WITH_EFFECTS and not sets


def is_harmless_class(kind: type) -> bool:
    """Whether a replay may leave out the use of a library's class."""
    return is_harmless(kind.__module__) and kind.__name__ not in WITH_EFFECTS
