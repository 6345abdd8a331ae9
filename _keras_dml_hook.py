"""Tells keras_dml when Keras and a few other libraries are imported. `keras_dml.pth` loads this in every process.

It imports only what the interpreter has already loaded, and leaves alone any program that works without it.
It lives outside the package because `keras.config.set_backend` forgets every module named `keras*`.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Both are set by `keras_dml.activation`.
package: "ModuleType | None" = None
device_is_chosen = False


def _has_device() -> bool:
    return device_is_chosen or bool(os.environ.get("KERAS_DML_DEVICE", "").strip("\"' \t\r\n"))


def _import_keras(module: "ModuleType", execute: "Callable[[], None]") -> None:
    """Put Keras on the device that `use_device` or the variable names, if either does."""
    if package is not None:
        _restore(package)
    if not _has_device():
        return execute()
    from keras_dml.activation import importing_keras

    with importing_keras():
        execute()


def _restore(module: "ModuleType") -> None:
    """Undo `set_backend` for keras_dml, whose operators register once. `keras_patches` is for the old Keras."""
    sys.modules.setdefault(module.__name__, module)
    for name, child in list(vars(module).items()):
        if isinstance(child, type(sys)) and child.__name__.rpartition(".")[0] == module.__name__:
            if child.__name__ != "keras_dml.keras_patches":
                _restore(child)
            elif child.__name__ not in sys.modules:
                delattr(module, name)


def _import_config(module: "ModuleType", execute: "Callable[[], None]") -> None:
    """Keras defaults to TensorFlow, and without it would fail before the program reached `use_device`."""
    if os.environ.get("KERAS_BACKEND") or _configured_backend() != "tensorflow" or _has_tensorflow():
        return execute()
    os.environ["KERAS_BACKEND"] = "torch"
    try:
        execute()
    finally:
        del os.environ["KERAS_BACKEND"]


def _configured_backend() -> str:
    import json

    home = os.environ.get("KERAS_HOME", os.path.join("~", ".keras"))
    try:
        with open(os.path.expanduser(os.path.join(home, "keras.json")), "rb") as file:
            return json.load(file)["backend"]
    except (OSError, ValueError, LookupError, TypeError):
        return "tensorflow"


def _has_tensorflow() -> bool:
    from importlib.util import find_spec

    return sys.modules.get("tensorflow") is not None or find_spec("tensorflow") is not None


def _import_torch_ops(module: "ModuleType", execute: "Callable[[], None]") -> None:
    """A Keras that has this module cannot be imported on torch-directml's torch without help."""
    from keras_dml.keras_patches.versions import provide_dtensor

    provide_dtensor()
    execute()


def _import_hub(module: "ModuleType", execute: "Callable[[], None]") -> None:
    """KerasHub 0.32 cannot be imported on Keras 3.16 without help."""
    from keras_dml.keras_patches.versions import provide_masking

    provide_masking()
    execute()


def _import_torch_user(module: "ModuleType", execute: "Callable[[], None]") -> None:
    """These libraries turn their use of torch off if they find it too old."""
    execute()
    if _has_device():
        from keras_dml.engines.old_torch import explain

        explain()


def _import_patched(module: "ModuleType", execute: "Callable[[], None]") -> None:
    """A part of transformers. If no adapter is open yet, it is patched when one is."""
    execute()
    if patches := sys.modules.get("keras_dml.torch_patches.hugging_face"):
        patches.install()


def _import_compiler(module: "ModuleType", execute: "Callable[[], None]") -> None:
    execute()
    patch_compiler()


def patch_compiler() -> None:
    """Patch it once both it and keras_dml are imported. A decorator may compile before any adapter is open."""
    if package is not None and "torch._dynamo" in sys.modules:
        from keras_dml import torch_compile

        torch_compile.install()


_WATCHED = {
    "keras": _import_keras,
    "keras.src.backend.config": _import_config,
    "keras.src.backend.torch.ops": _import_torch_ops,
    "keras_hub": _import_hub,
    "torch._dynamo": _import_compiler,
    "transformers": _import_torch_user,
    "transformers.generation.utils": _import_patched,
    "transformers.integrations.hub_kernels": _import_patched,
    "diffusers": _import_torch_user,
}


class _Loader:
    """Stands in for a watched module's loader until the module runs."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        _WATCHED[module.__spec__.name](module, lambda: self._loader.exec_module(module))


class _Finder:
    """Finds the watched modules wherever the other finders do."""

    def __init__(self) -> None:
        self._searching: set[str] = set()  # Another delegating finder may ask this one in turn.

    def find_spec(self, name: str, path: "Sequence[str] | None" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in _WATCHED or name in self._searching:
            return None
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec: Any = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)
        return spec


sys.meta_path.insert(0, _Finder())
