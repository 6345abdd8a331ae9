"""From a tensor to its Direct3D buffer and queue. Only this file knows anything of torch-directml's private layout."""

import functools
import hashlib
from ctypes import addressof, c_uint64
from pathlib import Path

from torch import Tensor

from keras_dml import torch_compat
from keras_dml.d3d12 import Refused, Region, api, com

# How the SHA-256 of torch_directml_native starts in the wheels of 0.2.5.dev240914, for Python 3.10, 3.11 and 3.12.
_KNOWN_BUILDS = {
    *("9073c285828820f7", "442b77b0cf46f556", "f2e5d6ebeb33d9d5"),  # Linux
    *("6a3cb6115326644b", "06177649690fe13e", "b77ea6af79493551"),  # Windows
}
# Offsets of pointers: in a TensorImpl to a COM object, in that to the adapter's backend, and in that to the queue.
_CORE = 0xB8
_BACKEND = 0x10
_QUEUE = 0x10
_GET_BUFFER = 19  # That object's method for the resource that shaders use, with an offset and a size.


@functools.cache
def build() -> str:
    """The start of the digest of torch-directml's binary."""
    import torch_directml_native

    return hashlib.sha256(Path(torch_directml_native.__file__).read_bytes()).hexdigest()[:16]


def require_known_build() -> None:
    if build() not in _KNOWN_BUILDS:
        raise Refused("this build of torch-directml is not the released 0.2.5.dev240914")


def _core(x: Tensor) -> int:
    require_known_build()
    return com.pointer_at(torch_compat.impl_address(x) + _CORE)


def region(x: Tensor) -> Region:
    at = addressof(found := (c_uint64 * 3)())
    com.check(com.method(_core(x), _GET_BUFFER, 3)(at, at + 8, at + 16), "finding a tensor's buffer")
    com.release(found[0])
    return Region(*found)


def queue(x: Tensor) -> com.Object:
    """The one command queue of a plain tensor's adapter."""
    backend = com.pointer_at(_core(x) + _BACKEND)
    return com.Object(com.pointer_at(backend + _QUEUE)).create(com.QUERY_INTERFACE, api.ID3D12CommandQueue)
