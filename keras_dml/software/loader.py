"""Puts the adapter's two libraries into the process, where the engine finds them by name."""

import ctypes
import os
import sys
import threading

LIBRARY, DXCORE = ("d3d12.dll", "dxcore.dll") if sys.platform == "win32" else ("libd3d12.so", "libdxcore.so")
_MARK = "softdml_loaded_by_package"
_lock = threading.Lock()


def loaded_library() -> ctypes.CDLL | None:
    """The Direct3D library that is already in this process, whoever provided it."""
    if sys.platform == "win32":
        find = ctypes.WINFUNCTYPE(ctypes.c_void_p, ctypes.c_wchar_p)(("GetModuleHandleW", ctypes.windll.kernel32))
        return ctypes.CDLL(LIBRARY, handle=handle) if (handle := find(LIBRARY)) else None
    if sys.platform != "linux":
        return None
    try:
        return ctypes.CDLL(LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def is_loaded() -> bool:
    """Whether `load` has put the software adapter into this process."""
    # The library holds the answer, because Keras can make Python import this package a second time.
    library = loaded_library()
    return library is not None and hasattr(library, _MARK) and bool(ctypes.c_int.in_dll(library, _MARK).value)


def system_provides_directx() -> bool:
    """Whether Direct3D 12 is here without the software adapter, as on Windows and in WSL."""
    if sys.platform == "win32":
        return True
    with _lock:
        return not is_loaded() and _linker_finds_directx()


def load() -> None:
    """Builds the adapter if it is not cached, and loads it. Call this before the engine is loaded.

    Raises:
        RuntimeError: It cannot run here. The message names the remedy.
    """
    with _lock:
        if is_loaded():
            return
        from . import build

        build.check_platform()
        if _linker_finds_directx():
            raise RuntimeError(
                f"This system has its own {LIBRARY}, and the software adapter cannot be loaded beside it. "
                'Choose one of its adapters, or "cpu".'
            )
        adapter = build.prepare()
        os.environ.update(adapter.environment)  # read once, while the library loads
        try:
            ctypes.CDLL(str(adapter.folder / DXCORE))
            library = ctypes.CDLL(str(adapter.folder / LIBRARY))
        except OSError as error:
            raise RuntimeError(
                f"The software adapter cannot be loaded: {error}. Delete {adapter.folder} to have it built again, "
                "or set SOFTDML_CACHE to a folder that programs may run from."
            ) from error
        finally:
            for name in adapter.environment:
                del os.environ[name]
        ctypes.c_int.in_dll(library, _MARK).value = 1


def _linker_finds_directx() -> bool:
    try:
        ctypes.CDLL(LIBRARY)
    except OSError:
        return False
    return True
